"""One optimizer step: its phases in turn, and the metrics that it logs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from orchestrator.config.schema import Config
from orchestrator.engine.global_batch import EmbeddingLoss
from orchestrator.engine.logged_values import LoggedValues, SharedLog, StepLog
from orchestrator.engine.losses import LossModule, TermWeights, has_terms
from orchestrator.engine.micro_batches import MicroBatches, RankShare
from orchestrator.engine.model_setup import ModelSetup
from orchestrator.engine.noise_scale import NoiseMeter
from orchestrator.engine.optimizer import OptimizerContainer, Optimizers, parameters_of
from orchestrator.engine.optimizer_sharding import OptimizerSharding
from orchestrator.engine.phase import Phase, PhaseResult, StepWork
from orchestrator.engine.precision import LossScale, Precision
from orchestrator.engine.step_stats import COUNT, TOTAL, ControlFlags
from orchestrator.engine.strategy import Strategy
from orchestrator.engine.unfreezing import requiring_grad
from orchestrator.errors import InputError, cannot_shard
from orchestrator.maths.batching import Step
from orchestrator.planning.schedule import NoiseSteps
from orchestrator.run_context import Context, Scope
from orchestrator.store.media import Media
from orchestrator.task import GlobalBatchTask, Task


class Stepper:
    """Runs the phases of each step. Each set of optimizers has a strategy, which shares only their gradients."""

    def __init__(
        self,
        task: Task,
        setup: ModelSetup,
        config: Config,
        optimizers: Optimizers,
        micro_batches: MicroBatches,
        strategy: Strategy,
        sharding: OptimizerSharding,
        keep_media: Callable[[int, list[Media]], None],
    ) -> None:
        """`strategy` becomes the first phase's."""
        training, plan, world = config.training, setup.plan, strategy.world
        if None not in optimizers.by_phase and training.noise_scale:
            message = "training.noise_scale cannot be measured for optimizers that take turns. Set it to null."
            raise InputError(message, key="training.noise_scale")
        if strategy.is_sharded and None not in optimizers.by_phase:
            raise cannot_shard("the task's optimizers take turns")
        self._strategy, self._behaviour, self._batching = strategy, setup.behaviour, plan.batching
        self.precision = precision = Precision.of(training, world.device, not strategy.is_sharded)
        kind: Any = EmbeddingLoss if isinstance(task, GlobalBatchTask) else LossModule
        self.loss: LossModule = kind(task, setup.model, precision, training.compile, bool(setup.behaviour.random_parts))
        self._has_terms = has_terms(task)
        terms = TermWeights(task, precision.weights_dtype, world, training.reproducible) if self._has_terms else None
        self.loss_scale = LossScale(world.device) if precision.needs_loss_scale else None
        self.micro_batches, self._noise_steps = micro_batches, NoiseSteps(config, plan)
        self._shared_log = SharedLog(world, setup.behaviour.logged_names, keep_media)

        self.phases: list[Phase] = []
        strategies = {tuple(next(iter(optimizers.by_phase.values()))): strategy}
        for name, own in optimizers.by_phase.items():
            its = strategies.setdefault(tuple(own), type(strategy)(training, plan, world, strategy.stopwatch))
            container = OptimizerContainer(own, training.clip_grad_norm, self.loss_scale, its, sharding)
            on_written = setup.notices.tell_of_written_buffers
            self.phases.append(Phase(name, config, self.loss, terms, its, container, on_written))

    def share_gradients_of(self, trained: Mapping[str, Tensor]) -> None:
        """Say which parameters train, or have trained. Every rank calls this at first, and when there are more."""
        nests = self._behaviour.nests_backward
        for phase in self.phases:
            phase.optimizers.find_parameters()
            own = set().union(*map(parameters_of, phase.optimizers.optimizers))
            phase.trained = {name: one for name, one in trained.items() if phase.name is None or one in own}
        for strategy, phase in {phase.strategy: phase for phase in self.phases}.items():
            strategy.close()
            with requiring_grad(self.loss.parameters(), False), requiring_grad(phase.trained.values()):
                strategy.wrap(self.loss, nests)
            # A nested backward pass cannot be told to leave parameters out.
            strategy.only = None if phase.name is None or nests else list(phase.trained.values())

    def step(
        self, step: Step, now: Context, flags: Callable[[], ControlFlags], is_logged: bool
    ) -> tuple[PhaseResult, StepLog | None]:
        meter = self._noise_meter(step) if self._noise_steps.is_due(step.number) else None
        phases, towards_mean, logged, results = self.phases, self._towards_mean(step), None, []
        if is_logged or meter:
            names_losses = self._has_terms or phases[0].name is not None
            logged = LoggedValues(self.precision.device, "train_", has_terms=names_losses)
        own, batches = self.micro_batches.of(step)
        placed = self._placed(own, batches, logged) if logged else map(self.precision.place, batches)
        work = StepWork(step, own, placed, logged, self._shared_log.needs_gather, meter)
        if len(phases) > 1:
            self._strategy.stopwatch.lap("compute")
            with Scope(now, logged):
                work.batches = list(work.batches)
            self._strategy.stopwatch.lap("data")
        for phase in phases:
            scale = towards_mean * (self.loss_scale.scale if self.loss_scale else 1)
            with Scope(now if phase.name is None else now._replace(phase=phase.name), logged):
                result = phase.run(work, scale, flags if phase is phases[-1] else ControlFlags)
            # A later phase may have the same strategy, which uses the memory again.
            results.append(result if phase.name is None else result._replace(stats=result.stats.clone()))
        whole = results[0] if len(results) == 1 else _combined(results)
        return whole, self._log(work, logged, results, whole) if logged else None

    def close(self) -> None:
        for phase in self.phases:
            phase.strategy.close()

    def _placed(self, own: RankShare, batches: Iterator[Any], logged: LoggedValues) -> Iterator[Any]:
        for number in [*own.padding, *own.numbers]:
            logged.number = own.logged_as(number)  # for what the dataset and `collate` log
            yield self.precision.place(next(batches))

    def _log(self, work: StepWork, logged: LoggedValues, results: Sequence[PhaseResult], whole: PhaseResult) -> StepLog:
        numbers = [] if work.own.is_idle else work.own.numbers
        log, norms = self._shared_log.add_up(work.step.number, logged, numbers, self._strategy), {"": whole.grad_norm}
        for phase, result in zip(self.phases, results, strict=True):
            if phase.name is not None:
                norms[f"_{phase.name}"] = result.grad_norm
                log.tensors[f"train_loss_{phase.name}"] = result.stats[TOTAL : COUNT + 1]
        log.tensors |= {f"grad_norm{name}": norm for name, norm in norms.items() if isinstance(norm, Tensor)}
        log.numbers |= {f"grad_norm{name}": norm for name, norm in norms.items() if isinstance(norm, float)}
        return log

    def _towards_mean(self, step: Step) -> float:
        """The factor that brings sums near their mean before backward, or they would overflow in float16.

        Only a power of two leaves all rounding as it was. It follows the stage, so that the loss scale that suited one
        stage suits the next. It never follows the workers.
        """
        expected_count = self._batching.size_at(step.number) * (self._strategy.plan.tokens_per_example or 1)
        # A gradient that the backward pass adds is not multiplied by this, so only at 1 does it count as part of a sum.
        is_unscaled = self._behaviour.injects_gradient and not self.loss_scale
        return 1.0 if self._has_terms or is_unscaled else 1 / _power_of_two(expected_count)

    def _noise_meter(self, step: Step) -> NoiseMeter:
        trained = [parameter for parameter in self.phases[0].optimizers.parameters if parameter.requires_grad]
        return NoiseMeter(trained, step, self._has_terms, self._strategy)


def _power_of_two(number: int) -> int:
    """The smallest one that is no less than the number."""
    return 1 << (number - 1).bit_length()


def _combined(results: Sequence[PhaseResult]) -> PhaseResult:
    """Several phases as one step, whose loss is the sum of theirs, and whose gradient is all of theirs."""
    table = torch.stack([result.stats for result in results])
    totals, counts, stats = table[:, TOTAL], table[:, COUNT], table.sum(0)
    stats[TOTAL] = torch.where(counts == 0, totals * 0, totals / counts).sum()  # a NaN stays, whatever its count
    stats[COUNT] = (counts != 0).any() + 0 * counts.sum()
    is_unusable: Tensor | bool = False
    for result in results:
        is_unusable = is_unusable | result.is_unusable
    norms = [result.grad_norm for result in results if result.grad_norm is not None]
    return PhaseResult(stats, is_unusable, sum(norm**2 for norm in norms) ** 0.5 if norms else None)
