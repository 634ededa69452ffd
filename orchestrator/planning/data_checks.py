"""Warnings about the data of a user's own task, from a sample of it. A check that cannot be made is skipped."""

import io
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations
from typing import Any

import numpy as np
import torch

from orchestrator.compat import tensors_in
from orchestrator.data.examples import Examples
from orchestrator.data.object_state import generator_state, members
from orchestrator.data.sampler import Indices
from orchestrator.data.sketches import exact_digest
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.user_code import MAIN, import_root

_MAX_COLUMNS = 4096
_LOST_FRACTION = 0.01  # of a difference between two numbers
_LOST_AMOUNT = 1e-4  # less is lost in ordinary columns, such as probabilities that are all close to 1
_FLOAT64_NOISE = 1e-12
_UNSTEADY_SHARD = (
    "A training shard starts with other examples each time it is read, so the result may depend on the workers, and a "
    "resume may lose or repeat examples. Have read keep no state between calls, and draw from the global generators."
)


def same_input_warnings(batches: Mapping[str, Any]) -> list[str]:
    """A warning for each two splits whose first batches begin with the same tensor."""
    warnings = []
    for (first, ours), (second, theirs) in combinations(batches.items(), 2):
        with suppress(Exception):
            if torch.equal(tensors_in(ours)[0], tensors_in(theirs)[0]):
                warnings.append(
                    f"The {first} and {second} splits begin with the same inputs, so {second} may not be held out. "
                    "dataset() is seeded alike for every split: generate the data once and slice it, or seed it by "
                    "split."
                )
    return warnings


def state_warnings(loaded: LoadedTask, examples: Examples, indices: Indices) -> list[str]:
    """A warning that names the generators and counters that fetching an example advances."""
    with suppress(Exception):
        roots = {"dataset": examples.dataset, type(loaded.task).__name__: loaded.task}
        # Two fetches, since a generator that is seeded for each example changes in the first alone.
        (first, before), (second, after) = ((examples.batch(indices, epoch=0), _states(roots)) for _ in range(2))
        names = [name for name, (is_random, state) in after.items() if is_random and before.get(name) != (True, state)]
        if not names and exact_digest(first) != exact_digest(second):
            names = [name for name, state in after.items() if before.get(name, state) != state]
        if names:
            return [
                f"Fetching an example advances {abbreviated_list(names)}. Each worker and loader process has its own "
                "copy, so they repeat one another's values and the result depends on their number. Draw from the "
                "global generators, which are seeded for each example, or seed yours from them in __getitem__."
            ]
    return []


def stream_warnings(loaded: LoadedTask, indices: Indices) -> list[str]:
    """A warning for a training stream that does not start alike in each new copy of the task."""

    def start_of(task: LoadedTask) -> object:
        try:
            return (examples := task.examples("train")) and exact_digest(examples.batch(indices, epoch=0))
        except InputError:  # it has been used up
            return object()

    def start_of_a_new_task() -> object:
        with loaded.scratch() as scratch:
            return start_of(scratch)

    with suppress(Exception):
        if (train := loaded.examples("train")) and train.sharded:
            # Opening a shard may cost as much as reading all of it, so a resume does not try again.
            return [] if loaded.earlier_data_state or train.sharded.starts_alike() else [_UNSTEADY_SHARD]
        # The first comparison spares most streams from being opened again.
        if start_of(loaded) != start_of(loaded) and start_of_a_new_task() != start_of_a_new_task():
            return [
                "The training stream starts with other examples each time it is opened, so a resume is not exact, "
                "and examples that can be read only once are lost to the checks before training. Open its source "
                "in __iter__, and shuffle it with the global generators."
            ]
    return []


def cast_warnings(examples: Examples, indices: Indices) -> list[str]:
    """A warning that names the float64 tensors in which float32 cannot hold the differences between numbers."""
    with suppress(Exception):
        tables = {
            name: _as_table(member)
            for name, member in members({"batch": examples.batch(indices, epoch=0)}, into_objects=False)
            if isinstance(member, torch.Tensor) and member.dtype == torch.float64 and _is_dense(member)
        }
        if names := [name for name in tables if _loses_digits(name, tables)]:
            return [
                f"Casting to float32 loses digits of {abbreviated_list(names)}, whose numbers are too large for the "
                "differences between them, as with Unix times. Subtract an offset in the dataset, give whole numbers "
                "as int64, or set training.precision to float64."
            ]
    return []


def _is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.numel() > 0


def _as_table(tensor: torch.Tensor) -> np.ndarray:
    rows = torch.atleast_1d(tensor.detach())
    return np.asarray(rows.reshape(len(rows), -1)[:, :_MAX_COLUMNS].cpu().nan_to_num(0, 0, 0).numpy())


@np.errstate(all="ignore")
def _loses_digits(name: str, tables: Mapping[str, np.ndarray]) -> bool:
    """Compares each row with the next, and each column with those of any tensor that are nearest to it in value."""
    own = tables[name]
    beside = np.hstack([own, *(table for other, table in tables.items() if other != name and len(table) == len(own))])
    order = np.argsort(beside.mean(0))
    is_ours = np.minimum(order[:-1], order[1:]) < own.shape[1]
    pairs = [(own[:-1], own[1:]), (beside[:, order[:-1][is_ours]], beside[:, order[1:][is_ours]])]
    for number, (first, second) in enumerate(pairs):
        exact = first - second
        rounded = first.astype(np.float32).astype(np.float64) - second.astype(np.float32)
        lost = np.where(abs(exact) > _FLOAT64_NOISE * abs(first), abs(rounded - exact), 0)
        in_column = (lost.sum(0) > _LOST_FRACTION * abs(exact).sum(0)) & (lost.sum(0) > _LOST_AMOUNT * len(lost))
        if in_column.any() or (number == 0 and lost.sum() > _LOST_FRACTION * abs(exact).sum()):
            return True
    return bool(np.isinf(own.astype(np.float32)).any())


def _states(roots: dict[str, Any]) -> dict[str, tuple[bool, object]]:
    """The generators, counters and iterators within reach: whether each is a generator, and its state."""
    variables: dict[str, Any] = {}
    for module in (sys.modules.get(type(root).__module__) for root in roots.values()):
        if module and (module.__name__ == MAIN or import_root(module)):
            variables |= {name: value for name, value in vars(module).items() if not name.startswith("__")}
    states: dict[str, tuple[bool, object]] = {}
    for name, member in members(roots | variables | roots):
        if (state := generator_state(member)) is not None:
            states[name] = True, state
        elif isinstance(member, int):
            states[name] = False, member
        elif isinstance(member, Iterator) and name.startswith("dataset.") and not isinstance(member, io.IOBase):
            states[name] = False, object()  # its position cannot be seen, so it counts as changed
    return states
