"""A `GlobalBatchTask`'s loss over the whole global batch, in the memory of one micro-batch.

Every micro-batch is embedded, and the embeddings are gathered in order. Every rank takes the loss of them all, and its
gradient with respect to them. Then each micro-batch is embedded again with the same seed, and back-propagates its rows
of that gradient. That is known as gradient caching.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from orchestrator import compat
from orchestrator.engine.buffers import Snapshot, stored_buffers
from orchestrator.engine.distributed import World
from orchestrator.engine.logged_values import LoggedValues
from orchestrator.engine.losses import Count, LossModule, checked_loss, filled, looks_like_a_mean
from orchestrator.engine.micro_batches import RankShare
from orchestrator.engine.precision import Precision
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.task import GlobalBatchTask, Loss

Embeddings = Mapping[str, Tensor]

# Of the largest value. They allow for kernels that are not deterministic, and in float32 for TF32.
_TOLERANCES, _TOLERANCE_IN_16_BITS = {"float64": 1e-6, "float32": 2e-3}, 2e-2


def checked_embeddings(task: GlobalBatchTask, returned: Any, size: int) -> Embeddings:
    call = f"{type(task).__name__}.embed"
    if not (isinstance(returned, Mapping) and returned and all(isinstance(one, Tensor) for one in returned.values())):
        raise InputError(f"{call} must return a dict of tensors, each with a row for each example.")
    for name, rows in returned.items():
        if rows.shape[:1] != (size,):
            raise InputError(
                f"{call} gave {name!r} the shape {list(rows.shape)} for {size:,} examples. Give one row for each; "
                "joint_loss can read the model's own parameters, such as a temperature."
            )
    return returned


def joint_loss(task: GlobalBatchTask, model: nn.Module, embeddings: Embeddings) -> Loss:
    return checked_loss(task.joint_loss(model, embeddings), f"{type(task).__name__}.joint_loss")


def unequal_rows(task: GlobalBatchTask) -> InputError:
    return InputError(
        f"{type(task).__name__}.embed must return the same names, types and shapes of a row for every micro-batch. "
        "Pool the rows, or pad them to one length."
    )


@dataclass
class Share:
    """One micro-batch's part in the joint loss. The first has the loss itself, and its parameters' gradients."""

    size: int
    embeddings: Embeddings
    has_graph: bool
    with_gradient: set[str]
    gradients: dict[str, Tensor] = field(default_factory=dict)
    of_parameters: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    total: Tensor | None = None
    count: Count = 0


class _WithGradients(torch.autograd.Function):
    """A value whose gradients with respect to some tensors are known already, with the loss scale in them."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor], *_: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.gradients


class EmbeddingLoss(LossModule):
    """The `LossModule` of a `GlobalBatchTask`, which is given each micro-batch's `Share`."""

    def __init__(
        self, task: GlobalBatchTask, model: nn.Module, precision: Precision, compiles: bool, is_random: bool = False
    ) -> None:
        super().__init__(task, model, precision, compiles=False)
        self.task, self._compiled_embed = task, self.compile_hook(task.embed, is_random) if compiles else None
        self.compares = True
        """Whether to check that a micro-batch gives the same embeddings again, which waits for the device."""

    def embed(self, batch: Any, size: int, is_usual: bool) -> Embeddings:
        embed = self._compiled_embed if is_usual and self._compiled_embed else self.task.embed
        with self.precision.autocast():
            return checked_embeddings(self.task, embed(self.model, batch), size)

    def forward(self, batch: Any, share: Any, is_usual: bool) -> tuple[Tensor, Count]:
        embeddings = share.embeddings if share.has_graph else self.embed(batch, share.size, is_usual)
        if self.compares and not share.has_graph:
            self._compare(share.embeddings, embeddings)
        pairs = [(embeddings[name], rows) for name, rows in share.gradients.items() if embeddings[name].requires_grad]
        pairs += share.of_parameters
        apply: Callable[..., Tensor] = _WithGradients.apply
        return apply(share.total, [gradient for _, gradient in pairs], *(tensor for tensor, _ in pairs)), share.count

    def _compare(self, first: Embeddings, second: Embeddings) -> None:
        tolerance = _TOLERANCES.get(self.precision.name, _TOLERANCE_IN_16_BITS)
        for name, rows in first.items():
            gaps = (rows.double() - second[name].detach().double()).abs()
            if rows.numel() and gaps.max() > tolerance * rows.double().abs().max():
                raise InputError(
                    f"{type(self.task).__name__}.embed gives another {name!r} when a micro-batch is embedded again, so "
                    "its gradient would be wrong. Draw from the global generators, and change no state but buffers."
                )


class GradientCache:
    """Makes the `Share` of each of a rank's micro-batches."""

    def __init__(self, loss: EmbeddingLoss, world: World, rewinds_buffers: bool) -> None:
        """With `rewinds_buffers`, every micro-batch starts from the step's buffers."""
        self._loss, self._world, self._rewinds = loss, world, rewinds_buffers
        self._buffer_names = list(stored_buffers(loss.model))
        self._rows: dict[str, tuple[torch.dtype, torch.Size]] | None = None
        self._is_first, self._embed_writes = True, set[str]()
        self.joint_writes = self._buffer_names
        """The buffers that `joint_loss` writes, as far as the first step shows."""
        self._after_joint: Snapshot | None = None

    def embed_all(
        self,
        own: RankShare,
        batches: Sequence[Any],
        strategy: Strategy,
        begin: Callable[[int], None],
        logged: LoggedValues | None,
    ) -> list[Share]:
        """The first pass. `begin` seeds a micro-batch. A rank's only one keeps its graph, and needs no second pass."""
        shares, is_only = [], len(batches) == 1
        before = Snapshot(self._loss.model, () if is_only and not self._is_first else self._buffer_names)
        for number, size, is_usual, batch in zip(own.numbers, own.sizes, own.are_usual, batches, strict=True):
            begin(number)
            if logged and not is_only:
                logged.number = None
            # With gradients even so, since torch may choose other kernels without, which round otherwise.
            with strategy.watching():
                rows = self._loss.embed(batch if is_only else self._copy_of(batch), size, is_usual)
            with_gradient = {name for name, one in rows.items() if one.requires_grad}
            rows = rows if is_only else {name: one.detach().clone() for name, one in rows.items()}
            shares.append(Share(size, rows, is_only, with_gradient))
            if self._is_first:
                self._embed_writes.update(before.changed())
                if number == own.numbers[-1]:  # or putting a constant back would pass for a write
                    before.forget(before.copies.keys() - before.written())
            if not is_only and (self._rewinds or number == own.numbers[-1]):
                before.restore()
        return shares

    def fill(self, shares: list[Share], own: RankShare, scale: float | Tensor, trained: Sequence[Tensor]) -> None:
        """Take the joint loss, and give the shares its gradient times `scale`. Every rank calls this."""
        places = [self._loss.precision.place(torch.from_numpy(one)) for one in own.positions()]
        whole, loss = self._gathered(shares, places, own), self._loss
        wanted = set().union(*(share.with_gradient for share in shares))
        leaves = {name: one.requires_grad_() for name, one in whole.items() if name in wanted}
        with self._writing_buffers_later():
            with loss.precision.autocast():
                joint = joint_loss(loss.task, loss.model, dict(whole))
            inputs = [*leaves.values(), *(parameter for parameter in trained if parameter.requires_grad)]
            found: Sequence[Tensor | None] = [None] * len(inputs)
            if joint.total.requires_grad and inputs:
                found = torch.autograd.grad(joint.total, inputs, filled(joint.total, scale), allow_unused=True)
        if loss.returns_a_mean is None:
            loss.returns_a_mean = looks_like_a_mean(joint)
        of_leaves = {name: one for name, one in zip(leaves, found, strict=False) if one is not None}
        for number, share, place in zip(own.numbers, shares, places, strict=True):
            share.gradients = {name: gradient[place] for name, gradient in of_leaves.items()}
            share.total = joint.total.detach() if number == 0 else torch.zeros_like(joint.total)
            if number == 0:
                pairs = list(zip(inputs, found, strict=True))[len(leaves) :]
                share.of_parameters, share.count = [(p, one) for p, one in pairs if one is not None], joint.count

    def end_step(self) -> None:
        """Call this once the ranks have combined the buffers that `embed` writes."""
        if self._after_joint:
            self._after_joint.restore()
        self._is_first = self._loss.compares = False

    def _copy_of(self, batch: Any) -> Any:
        """`embed` may change its batch, which the second pass needs as it was."""
        return compat.map_leaves(Tensor, Tensor.clone, self._loss.precision.place(batch))

    def _gathered(self, shares: list[Share], places: list[Tensor], own: RankShare) -> dict[str, Tensor]:
        world = self._world
        kinds = [{name: (one.dtype, one.shape[1:]) for name, one in share.embeddings.items()} for share in shares]
        if self._rows is None:
            kinds += world.all_gather_object(kinds[0])
            self._rows = kinds[-1]
        if any(kind != self._rows for kind in kinds):
            raise unequal_rows(self._loss.task)
        whole = {}
        for name, (dtype, shape) in self._rows.items():
            whole[name] = table = torch.zeros(own.examples_in_step, *shape, dtype=dtype, device=world.device)
            for share, place in zip(() if own.is_idle else shares, places, strict=False):
                table[place] = share.embeddings[name].detach().to(world.device)
            world.all_reduce(table.view(-1).view(torch.uint8))  # one rank has each byte, so this is exact in any type
        return whole

    @contextmanager
    def _writing_buffers_later(self) -> Iterator[None]:
        """Hold back what `joint_loss` writes, such as a queue of negatives. Every rank has it, and has it once."""
        model = self._loss.model
        before = Snapshot(model, self.joint_writes)
        yield
        if self._is_first:
            self.joint_writes = before.written()
            before.forget(before.copies.keys() - self.joint_writes)
            if both := sorted(self._embed_writes.intersection(self.joint_writes)):
                raise InputError(
                    f"Both embed and joint_loss write the buffer {abbreviated_list(both, 3)}, whose value would then "
                    "be the latter's alone. Give each a layer of its own."
                )
        self._after_joint = Snapshot(model, self.joint_writes)
        before.restore()
