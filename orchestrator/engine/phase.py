"""A phase: a forward and backward pass for each of a step's micro-batches, and then a step of its optimizers.

A step has one phase, unless the task names several, as a GAN does.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from orchestrator.config.schema import Config
from orchestrator.data.seeding import seed_from
from orchestrator.engine.buffers import BufferSync, OrderedBufferSync, Snapshot, stored_buffers
from orchestrator.engine.global_batch import EmbeddingLoss, GradientCache
from orchestrator.engine.logged_values import ONCE, LoggedValues
from orchestrator.engine.losses import LossModule, TermWeights, filled, term_name
from orchestrator.engine.micro_batches import RankShare
from orchestrator.engine.noise_scale import NoiseMeter
from orchestrator.engine.optimizer import OptimizerContainer
from orchestrator.engine.step_stats import COUNT, NEEDS_GATHER, TOTAL, ControlFlags, StepStats
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError
from orchestrator.maths.batching import Step


@dataclass
class StepWork:
    """What the phases of one step have in common."""

    step: Step
    own: RankShare
    batches: Iterable[Any]
    """On the device. Several phases need a list."""
    logged: LoggedValues | None
    """None in a step that is not logged."""
    needs_gather: Callable[[LoggedValues], bool]
    meter: NoiseMeter | None = None


class PhaseResult(NamedTuple):
    stats: Tensor
    """The reduced `StepStats`. Where the step measures the noise scale, the sums for that follow."""
    is_unusable: Tensor | bool
    grad_norm: Tensor | float | None
    """Of the mean gradient, before clipping, in a step that is logged."""


class Phase:
    def __init__(
        self,
        name: str | None,
        config: Config,
        loss: LossModule,
        terms: TermWeights | None,
        strategy: Strategy,
        optimizers: OptimizerContainer,
        on_written_buffers: Callable[[list[str]], None],
    ) -> None:
        self.name, self.strategy, self.optimizers = name, strategy, optimizers
        self._loss, self._terms, self._world, self._training = loss, terms, strategy.world, config.training
        model, training = loss.model, config.training
        buffer_sync = OrderedBufferSync if training.reproducible else BufferSync
        self._buffers = buffer_sync(model, strategy, on_written_buffers)
        # A step that is skipped has still been through BatchNorm.
        self._guarded_buffers = list(stored_buffers(model)) if training.on_non_finite == "skip" else []
        self._cache = (
            GradientCache(loss, self._world, training.reproducible) if isinstance(loss, EmbeddingLoss) else None
        )
        self._seed_parts = () if name is None else (name,)
        self.trained: Mapping[str, Tensor] = {}
        """The parameters whose gradients it shares. Some may be frozen for now."""

    def run(self, work: StepWork, scale: float | Tensor, flags: Callable[[], ControlFlags]) -> PhaseResult:
        """Step on the gradient of the global batch. `scale` is what the summed loss is multiplied by for backward."""
        own, number = work.own, work.step.number
        before = Snapshot(self._loss.model, self._guarded_buffers) if self._guarded_buffers else None
        self.strategy.begin_step(len(own.order))
        self._buffers.begin_step()
        with self._leaving_no_trace() if own.is_idle else nullcontext():
            stats = self._forward_backward(work, 0.0 if own.is_idle else scale, flags)
        self._buffers.end_step([] if own.is_idle else own.numbers, own.order)
        if self._cache:
            self._cache.end_step()
        if not self.strategy.plan.find_unused_parameters:
            self._check_all_used()
        if work.meter:
            stats = torch.cat([stats, work.meter.sums(scale).to(stats.dtype)])

        if self._training.reproducible and not self.optimizers.is_fused:  # it may round at random
            seed_from(self._training.seed, "optimizer", number, *self._seed_parts, device=self._world.device)
        self._log_on_rank_zero(work)
        is_unusable, grad_norm = self.optimizers.step(stats, scale, wants_norm=work.logged is not None)
        if before:
            before.restore(only_if=~(stats[TOTAL] + stats[COUNT]).isfinite() | is_unusable)
        return PhaseResult(stats, is_unusable, grad_norm)

    def _forward_backward(self, work: StepWork, scale: float | Tensor, flags: Callable[[], ControlFlags]) -> Tensor:
        """Leave the gradient of the summed loss, times `scale`, in the model, and return the reduced statistics."""
        strategy, lap, world, own = self.strategy, self.strategy.stopwatch.lap, self._world, work.own
        meter, stats, packed = None if own.is_idle else work.meter, StepStats(), None
        lap("compute")
        padding = {number: next(iter(work.batches)) for number in own.padding}
        batches, extras = self._prepare(work, scale, stats)
        while padding:
            self._replay(work, *padding.popitem())
        for number, size, is_usual, batch, extra in zip(
            own.numbers, own.sizes, own.are_usual, batches, extras, strict=True
        ):
            lap("data")
            is_last = number == own.numbers[-1]
            self._begin_micro_batch(work, number)
            with strategy.micro_batch(number, is_last):
                total, count = strategy.forward(batch, extra, is_usual)
                if not own.is_idle:
                    stats.add(TOTAL, total)
                    stats.add(COUNT, count)
                if work.logged:
                    self._log_terms(work.logged)
                    stats.add(NEEDS_GATHER, is_last and work.needs_gather(work.logged))
                if is_last or strategy.is_ordered:
                    # Only now, so that a stop which this step's loss asked for is heard in this step.
                    asked = flags() if is_last else ControlFlags()
                    packed = stats.as_tensor(asked, self._loss.precision.weights_dtype, world.device)
                    stats = stats if is_last else StepStats()
                with meter.watching(size, count) if meter else nullcontext():
                    strategy.backward(total, filled(total, scale), packed)
            self._buffers.end_micro_batch()
            if not is_last:
                lap("compute")
        assert packed is not None
        reduced = strategy.reduce(packed)
        lap("waiting" if world.size > 1 else "compute")
        return reduced

    def _replay(self, work: StepWork, number: int, batch: Any) -> None:
        """A pass that only keeps this rank in step with the others."""
        strategy = self.strategy
        self._begin_micro_batch(work, number)
        with self._leaving_no_trace(), strategy.micro_batch(number, is_last=False):
            total, _ = strategy.forward(batch, self._terms.zeros(batch) if self._terms else None, True)
            strategy.backward(total, filled(total, 0.0), None)
        self._buffers.begin_step()  # again, or putting them back would pass for a write

    def _prepare(self, work: StepWork, scale: float | Tensor, stats: StepStats) -> tuple[Iterable[Any], Iterable[Any]]:
        """The micro-batches, and what each one's forward pass needs to know of the others."""
        own, lap, world = work.own, self.strategy.stopwatch.lap, self._world
        if not (self._terms or self._cache):
            return work.batches, repeat(None, len(own.numbers))
        batches = list(work.batches)
        lap("data")
        if self._terms:
            extras: Sequence[Any]
            extras, counts_anything = self._terms.of(batches, own.is_idle, len(own.order))
            if world.is_rank_zero:  # the terms add up to a mean, so the step's count is 1
                stats.add(COUNT, counts_anything)
            lap("waiting" if world.size > 1 else "compute")
        elif self._cache:
            begin = partial(self._begin_micro_batch, work)
            extras = self._cache.embed_all(own, batches, self.strategy, begin, work.logged)
            seed_from(self._training.seed, "joint loss", work.step.number, *self._seed_parts, device=world.device)
            self._log_on_rank_zero(work)
            self._cache.fill(extras, own, scale, list(self.trained.values()))
            self._buffers.leave_out(self._cache.joint_writes)
            lap("compute")
        return batches, extras

    def _begin_micro_batch(self, work: StepWork, number: int) -> None:
        self._world.heartbeat.beat()
        seed_from(
            self._training.seed, "dropout", work.step.number, number, *self._seed_parts, device=self._world.device
        )
        if work.logged:
            work.logged.number = work.own.logged_as(number)

    def _log_on_rank_zero(self, work: StepWork) -> None:
        """Count what is logged next only once, since every rank runs that code alike."""
        if work.logged:
            work.logged.number = ONCE if self._world.is_rank_zero else None

    def _log_terms(self, logged: LoggedValues) -> None:
        for name, (total, count) in self._loss.terms.items():
            logged.add(term_name(self.name, name), total, count)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """For a replay, whose backward pass may add a gradient of its own, even at weight 0."""
        before = Snapshot(self._loss.model, stored_buffers(self._loss.model))
        with ExitStack() as hooks:
            for parameter in filter(lambda parameter: parameter.requires_grad, self.trained.values()):
                hooks.enter_context(self.strategy.hooking(parameter, lambda grad: grad if grad is None else grad * 0))
            yield
        before.restore()

    def _check_all_used(self) -> None:
        # DDP itself would notice only at the next step, after an update from unshared gradients.
        unused = [name for name, parameter in self.trained.items() if parameter.grad is None]
        if unused or not self.strategy.has_reduced_all():
            named = ", ".join(unused[:5]) or "every parameter in every micro-batch"
            raise InputError(
                f"training.find_unused_parameters is false, but the loss did not use {named}. "
                "Set it to true, or freeze those parameters.",
                key="training.find_unused_parameters",
            )
