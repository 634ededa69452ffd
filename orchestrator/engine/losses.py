"""Running a task's `loss`, and checking what it returns."""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any, cast

import torch
from torch import Tensor

from orchestrator import compat
from orchestrator.data.sampler import derive_seed
from orchestrator.engine.distributed import World
from orchestrator.engine.precision import Precision
from orchestrator.errors import InputError
from orchestrator.maths.batching import ceil_divide
from orchestrator.task import Loss, Task, defines

LossFunction = Callable[[torch.nn.Module, Any], Loss | Mapping[str, Loss]]
Count = int | float | Tensor

ONLY_TERM = ""
MEAN_FOR_A_SUM = (
    "Loss.total seems to be a mean, so the loss and its gradient depend on the micro-batch size. "
    'Return the sum, as with reduction="sum".'
)

_MIN_PLACES = 128  # for the terms that one rank has in one step


class LossModule(torch.nn.Module):
    """The task's loss as a module, for a strategy to wrap. The task is still given the user's own model."""

    def __init__(
        self, task: Task, model: torch.nn.Module, precision: Precision, compiles: bool, is_random: bool = False
    ) -> None:
        super().__init__()
        self.model, self.precision, self._task = model, precision, task
        # The loss rather than the model, which so stays the user's own, whichever of its methods are called.
        self._compiled = self.compile_hook(task.loss, is_random) if compiles else None
        self.terms: dict[str, tuple[Tensor, Count]] = {}
        """The total and count of each of the last micro-batch's terms, if the loss has several."""
        self.returns_a_mean: bool | None = None
        """What the first micro-batch's loss looked like."""

    @staticmethod
    def compile_hook(function: Callable[..., Any], is_random: bool) -> Callable[..., Any]:
        # Each graph draws its dropout seeds in one call. On a GPU, two calls give other seeds than one does, so graphs
        # that only several workers cut would make the masks depend on the workers.
        return compat.keeping_graphs_whole(torch.compile(function)) if is_random else torch.compile(function)

    def forward(self, batch: Any, weights: Mapping[str, Tensor] | None, is_usual: bool) -> tuple[Tensor, Count]:
        """The summed loss and its count. Several terms are added with `weights`, and have a count of 0."""
        # An epoch's short last batch is not worth compiling for, and would cost all the others their fixed shapes.
        with self.precision.autocast():
            terms = loss_terms(self._task, self.model, batch, self._compiled if is_usual else None)
        if self.returns_a_mean is None:
            self.returns_a_mean = any(map(looks_like_a_mean, terms.values()))
        if weights is None:
            return terms[ONLY_TERM].total, terms[ONLY_TERM].count
        if terms.keys() - weights.keys():
            raise InputError(f"loss() has the terms {sorted(terms)}, but counts() has {sorted(weights)}.")
        self.terms = {name: (term.total.detach(), term.count) for name, term in terms.items()}
        weighted = [terms[name].total.reshape(()) * weights[name] for name in weights if name in terms]
        return torch.stack(weighted or [as_scalar(0, self.precision.weights_dtype, self.precision.device)]).sum(), 0


class TermWeights:
    """One over the global count of each term of a loss. A term that a batch lacks counts 0 there.

    Ranks may have other terms in each step. So each count travels beside a hash of its name, and is matched on the
    device, which the host then need not wait for.
    """

    def __init__(self, task: Task, dtype: torch.dtype, world: World, adds_in_order: bool) -> None:
        """`adds_in_order` is for micro-batches dealt in rounds. Counts that are not whole would round otherwise."""
        self._task, self._dtype, self._world, self._adds_in_order = task, dtype, world, adds_in_order
        self._places = 0

    def of(self, batches: list[Any], is_idle: bool, in_step: int) -> tuple[list[dict[str, Tensor]], Tensor]:
        """The weights of each batch's terms, and whether the step's `in_step` micro-batches have anything to count."""
        counts, dtype, device = [self._task.counts(batch) or {} for batch in batches], self._dtype, self._world.device
        names = sorted({name for row in counts for name in row})
        rows = [[as_scalar(row.get(name, 0), dtype, device) for name in names] for row in counts]
        own = torch.stack(list(map(torch.stack, rows))) if names else torch.zeros(len(rows), 0, device=device)
        own = own * (not is_idle)
        if self._adds_in_order:
            missing = ceil_divide(in_step, self._world.size) - len(own)
            matched, of_all = self._of_all_ranks(names, torch.cat([own, own.new_zeros(missing, len(names))]))
            totals = reduce(torch.add, matched.to(own.dtype))
        else:
            matched, of_all = self._of_all_ranks(names, own.sum(0, keepdim=True))
            totals = matched.sum(0).to(own.dtype)
        weights = dict(zip(names, torch.where(totals > 0, 1 / totals, 0), strict=True))
        return [{name: weights[name] for name in sorted(row)} for row in counts], (of_all > 0).any()

    def zeros(self, batch: Any) -> dict[str, Tensor]:
        return {name: as_scalar(0, self._dtype, self._world.device) for name in sorted(self._task.counts(batch) or {})}

    def _of_all_ranks(self, names: list[str], own: Tensor) -> tuple[Tensor, Tensor]:
        """Every rank's first row of counts for these names, then its second, and so on. Also the counts of any name."""
        world = self._world
        if world.size == 1:
            return own, own
        self._places = self._places or max(2 * max(world.all_gather_object(len(names))), _MIN_PLACES)
        if len(names) > self._places:
            raise InputError(f"counts() has {len(names):,} terms, far more than at first. Always return all of them.")
        table = torch.zeros(1 + len(own), world.size, self._places, dtype=torch.float64, device=world.device)
        hashes, counts = table[0, world.rank, : len(names)], table[1:, world.rank, : len(names)]
        for place, name in enumerate(names):
            hashes[place].fill_(derive_seed(name) >> 12)  # the 52 bits that a float holds
        counts.copy_(own)
        all_hashes, all_counts = world.all_reduce(table)[0], table[1:]
        is_match = hashes[:, None] == all_hashes[:, None]
        return torch.where(is_match, all_counts[:, :, None], 0).sum(3).flatten(0, 1), all_counts


def has_terms(task: Task) -> bool:
    return defines(task, "counts")


def term_name(phase: str | None, term: str) -> str:
    """What a term of the training loss is logged as."""
    return "_".join(filter(None, ["loss", phase, term]))


def loss_terms(task: Task, model: torch.nn.Module, batch: Any, loss: LossFunction | None = None) -> Mapping[str, Loss]:
    """Run the task's loss, or this compiled form of it. A single `Loss` comes back as the term `ONLY_TERM`."""
    returned = (loss or task.loss)(model, batch)
    call, is_several = f"{type(task).__name__}.loss", type(returned) is not Loss and isinstance(returned, Mapping)
    if is_several != has_terms(task):
        raise InputError(f"{call} must return a dict of Loss terms when the task defines counts(batch), and only then.")
    if not is_several:
        return {ONLY_TERM: checked_loss(returned, call)}
    return {name: checked_loss(term, call) for name, term in cast(Any, returned).items()}


def checked_loss(term: object, call: str) -> Loss:
    if not isinstance(term, Loss):
        raise InputError(f"{call} must return Loss(total=the summed loss, count=...), not a {type(term).__name__}.")
    if not isinstance(term.total, Tensor) or term.total.numel() != 1:
        raise InputError(f"{call} must give Loss.total as a tensor of one number: the sum over the batch.")
    if isinstance(term.count, Tensor) and term.count.numel() != 1:
        raise InputError(f"{call} must give Loss.count as one number: how many things the total sums over.")
    return term


def looks_like_a_mean(loss: Loss) -> bool:
    """Whether the last operation behind the total averages, though the total is said to sum over several."""
    operation = loss.total.grad_fn
    averages = type(operation).__name__.startswith("MeanBackward") or compat.reduces_by_mean(operation)
    return averages and bool(loss.count > 1)


def filled(like: Tensor, value: float | Tensor) -> Tensor:
    return value.to(like.dtype).expand_as(like) if isinstance(value, Tensor) else torch.full_like(like, value)


def as_scalar(number: Count, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A detached 0-d tensor on the device, made without waiting for it."""
    if isinstance(number, Tensor):
        return number.detach().reshape(()).to(device, dtype, non_blocking=device.type == "cuda")
    return torch.full((), float(number), dtype=dtype, device=device)
