"""Comparing the ranks' copies of the model and of the optimizer's state, by checksums.

DDP shares only gradients. Whatever else changes a parameter on some ranks leaves each training its own model.
"""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import compat
from orchestrator.engine.buffers import stored_buffers
from orchestrator.engine.distributed import World, checksum
from orchestrator.engine.optimizer import OptimizerContainer, StatePart
from orchestrator.errors import InputError, not_reproducible
from orchestrator.formatting import abbreviated_list
from orchestrator.shards import is_sharded

_ROUNDING = 1e-3  # of a parameter's largest value, between two kinds of processor
_WAY_OUT = "Make such changes in after_step, which runs on every worker, or set resources.workers to 1."


def checksums_in(tree: Any) -> dict[str, object]:
    leaves = compat.leaves_by_path(tree).items()
    plain = {path: repr(leaf) for path, leaf in leaves if isinstance(leaf, int | float)}
    return plain | {path: checksum(leaf) for path, leaf in leaves if isinstance(leaf, Tensor) and not is_sharded(leaf)}


def changed_by_evaluating(names: str) -> str:
    return (
        f"Evaluating changed {names}, so the model depends on evaluation.every. Change the model only where "
        "model.training is true, or in after_step."
    )


class ReplicaCheck:
    """Refuses to go on with parameters or learning rates that differ between ranks, and notes what else does."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: OptimizerContainer,
        world: World,
        warn: Callable[[str], None],
        is_strict: bool,
    ) -> None:
        """`is_strict`, for a reproducible run, refuses buffers that differ too."""
        self._is_strict = is_strict
        self._model, self._optimizers, self._world, self._warn = model, optimizers, world, warn
        self.drifted_buffers: list[str] = []
        """Those that differ and can be averaged."""
        self.rank_state: list[StatePart] = []
        """The parts of the optimizers' state of which each rank has its own."""

    def compare(self, when: str) -> None:
        """Compare the ranks' checksums. `when` is for the message. Every rank calls this."""
        if self._world.size == 1:
            return
        model, parts = self._model, self._optimizers.state_parts()
        learning_rates, parameters, buffers, state = self._differing(
            {number: str(group.get("lr")) for number, group in enumerate(self._optimizers.groups)},
            {name: checksum(parameter) for name, parameter in model.named_parameters() if not is_sharded(parameter)},
            {name: checksum(buffer) for name, buffer in stored_buffers(model).items()},
            {key: checksums_in(part) for key, part in parts.items()},
        )
        if learning_rates:
            group = self._optimizers.groups[learning_rates[0]]
            rates = abbreviated_list(self._world.all_gather_object(str(group.get("lr"))))
            names = [name for name, p in model.named_parameters() if any(p is other for other in group["params"])]
            raise InputError(
                f"The workers' learning rates for {abbreviated_list(names, 3)} differ {when}: {rates}. Nothing was "
                f"saved from that. The task changes them on some workers only, as metrics() does. {_WAY_OUT}"
            )
        if parameters:
            self._refuse_unless_rounding(parameters, when)
        self._note_buffers(buffers)
        if state and not parameters and not self.rank_state:
            self._warn(
                "The optimizer's state differs between the workers, as it does where each keeps a part. Checkpoints "
                f"hold every worker's, so the run can be resumed only on {self._world.size} workers."
            )
        self.rank_state = [] if parameters else state

    @contextmanager
    def watching(self, warning: Callable[[str], str]) -> Iterator[None]:
        """Warn if what runs in here changes the weights. `warning` is given their names."""

        def checksums() -> dict[str, int]:
            tensors = dict(self._model.named_parameters()) | stored_buffers(self._model)
            return {name: checksum(tensor) for name, tensor in tensors.items()}

        before = checksums()
        yield
        if changed := [name for name, now in checksums().items() if now != before.get(name)]:
            self._warn(warning(abbreviated_list(changed)))

    def _differing(self, *tables: Mapping[Any, object]) -> list[list[Any]]:
        """For each table, the keys whose values are not the same on every rank."""
        digest = hashlib.blake2b(repr(tables).encode()).digest()
        if len(set(self._world.all_gather_object(digest))) == 1:
            return [[] for _ in tables]
        differing = []
        for first, *others in zip(*self._world.all_gather_object(tables), strict=True):
            keys = dict.fromkeys(key for table in (first, *others) for key in table)
            differing.append([key for key in keys if any(other.get(key) != first.get(key) for other in others)])
        return differing

    @torch.no_grad()
    def _refuse_unless_rounding(self, names: list[str], when: str) -> None:
        world, parameters, gaps = self._world, dict(self._model.named_parameters()), []
        for name in names:
            first = world.broadcast(parameters[name].clone(memory_format=torch.contiguous_format))
            gaps.append(((parameters[name] - first).abs().max() / first.abs().max()).nan_to_num(torch.inf).item())
        processor = torch.cuda.get_device_name(world.device) if world.device.type == "cuda" else _cpu()
        processors, largest = zip(*world.all_gather_object((processor, max(gaps))), strict=True)
        if len(set(processors)) > 1 and max(largest) < _ROUNDING:
            self._warn("The workers' parameters differ by rounding, as their processors differ. Rank 0's are saved.")
            return
        raise InputError(
            f"The workers' copies of {abbreviated_list(names)} differ {when}, by up to {max(largest):.1e} of their "
            "size. Nothing was saved from them. The task changes them on some workers only: in the forward pass, as "
            f"nn.Embedding's max_norm does, in metrics(), by the rank, or with random numbers in the optimizer's step. "
            f"{_WAY_OUT}"
        )

    def _note_buffers(self, names: list[str]) -> None:
        self.drifted_buffers = []
        if not names:
            return
        if self._is_strict:
            cause = f"the workers' copies of the buffer {abbreviated_list(names)} differ"
            raise not_reproducible(cause, "Register it in model(), and give it no value that depends on the rank")
        self._warn(
            f"The workers' copies of the buffer {abbreviated_list(names)} differ. Their mean is evaluated and saved. "
            f"If training reads it, the result depends on the workers, and a resume is not exact. {_WAY_OUT}"
        )
        own = {name: one.shape for name, one in stored_buffers(self._model).items() if one.layout == torch.strided}
        (uneven,) = self._differing(own)
        self.drifted_buffers = [name for name in names if name in own and name not in uneven]


def _cpu() -> str:
    return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
