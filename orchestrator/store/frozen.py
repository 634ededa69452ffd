"""Frozen weights, which a run stores once, in its model. A checkpoint has only their checksums."""

from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from torch import Tensor, nn

from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.shards import as_integers, is_sharded, shard_of
from orchestrator.storage.paths import StoragePath
from orchestrator.store.formats import DamagedFile
from orchestrator.store.packing import is_plain
from orchestrator.store.weights import (
    Checksums,
    StoredWeights,
    Weights,
    distinct_weights,
    open_weights,
    put_weights,
    read_for,
)

AddUp = Callable[[Tensor], Tensor]
"""Sums a tensor over all ranks."""

MIN_BYTES = 1 << 15
"""Fewer frozen bytes than this are saved like any others."""

_PIECE = 1 << 20  # numbers cast to int64 at a time


def frozen_keys(model: nn.Module, trained_later: Iterable[Tensor] = ()) -> list[str]:
    """The keys of the weights that do not train, if there are enough of them to matter."""
    later, state = set(trained_later), model.state_dict(keep_vars=True)
    tensors = {key: state[key] for key in distinct_weights(model) if isinstance(state[key], nn.Parameter)}
    frozen = {key: one for key, one in tensors.items() if is_plain(one) and not (one.requires_grad or one in later)}
    return list(frozen) if sum(one.numel() * one.itemsize for one in frozen.values()) >= MIN_BYTES else []


def checksums_of(tensors: Mapping[str, Tensor], add_up: AddUp | None) -> Checksums:
    """Each tensor's checksum: the sum of its bits, weighted by their places, which no sharding changes."""
    sums = {key: _weighted_sum(tensor) for key, tensor in tensors.items()}
    if add_up and (sharded := [key for key, tensor in tensors.items() if is_sharded(tensor)]):
        sums |= zip(sharded, add_up(torch.stack([sums[key] for key in sharded])), strict=True)
    return {key: int(total) for key, total in sums.items()}


def _weighted_sum(tensor: Tensor) -> Tensor:
    total = torch.zeros((), dtype=torch.int64, device=tensor.device)
    rows, first_row, _ = shard_of(tensor) if is_sharded(tensor) else (tensor.detach(), 0, ())
    if rows is None or not rows.numel():
        return total
    bits = as_integers(rows.contiguous())
    start = first_row * (len(bits) // len(rows)) if first_row else 0
    for piece in bits.split(_PIECE):
        total += torch.arange(2 * start + 1, 2 * (start + len(piece)), 2, device=total.device).mul_(piece).sum()
        start += len(piece)
    return total


def unchanged(model: nn.Module, frozen: Checksums, add_up: AddUp | None) -> Checksums:
    """Those of the checksums that the model's weights still have."""
    state = model.state_dict() if frozen else {}
    now = checksums_of({key: state[key] for key in frozen if isinstance(state.get(key), Tensor)}, add_up)
    return dict(item for item in frozen.items() if item in now.items())


def also_in(path: StoragePath, model: nn.Module, frozen: Checksums, add_up: AddUp | None) -> Checksums:
    """Those of the checksums that a file's weights have too. One tensor is read at a time."""
    try:
        state, stored = model.state_dict(), open_weights(path).values
    except (FileNotFoundError, DamagedFile):
        return {}
    found = (checksums_of({key: read_for(state[key], stored[key])}, add_up) for key in frozen if key in stored)
    return {key: checksum for one in found for key, checksum in one.items() if checksum == frozen[key]}


def holds(stored: Checksums, frozen: Checksums) -> bool:
    return frozen.items() <= stored.items()


def load_with_frozen(
    model: nn.Module, weights: StoredWeights, source: StoragePath, frozen_file: StoragePath, add_up: AddUp | None
) -> None:
    """Load weights that may refer to frozen ones. Those are read only where the model does not have them already."""
    state, at_hand = model.state_dict(), unchanged(model, weights.frozen, add_up)
    values = weights.values | {key: state[key] for key in at_hand}
    missing = {key: checksum for key, checksum in weights.frozen.items() if key not in values}
    put_weights(model, values | stored_frozen(missing, source, frozen_file), source)
    if damaged := missing.keys() - unchanged(model, missing, add_up).keys():
        raise _lacking(damaged, source, frozen_file)


def stored_frozen(frozen: Checksums, source: StoragePath, frozen_file: StoragePath) -> Weights:
    """The frozen weights that `source` refers to, not yet read."""
    stored = open_weights(frozen_file) if frozen and frozen_file.is_file() else StoredWeights({}, 0, {})
    if not holds(stored.frozen, frozen):
        raise _lacking(frozen, source, frozen_file)
    return {key: stored.values[key] for key in frozen}


def _lacking(keys: Collection[str], source: StoragePath, frozen_file: StoragePath) -> InputError:
    return InputError(
        f"{source} needs the frozen weights {abbreviated_list(sorted(keys), 3)}. The task's model starts with others, "
        f"and {frozen_file}, where the run stored them, no longer has them. Restore that file."
    )
