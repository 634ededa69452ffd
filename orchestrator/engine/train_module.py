"""One rank's model and optimizer: a forward and backward pass for each micro-batch, and then the optimizer's step."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples
from orchestrator.data.seeding import seed_from
from orchestrator.engine.distributed import World
from orchestrator.engine.evaluation import Evaluator
from orchestrator.engine.losses import MEAN_FOR_A_SUM, LossModule, as_scalar, has_terms
from orchestrator.engine.micro_batches import MicroBatches, RankBatches, loader_for
from orchestrator.engine.model_init import freeze, load_matching, start_training
from orchestrator.engine.noise_scale import NoiseMeter
from orchestrator.engine.optimizer import OptimizerContainer, build_optimizer
from orchestrator.engine.precision import LossScale, Precision
from orchestrator.engine.profiling import stopwatch_for
from orchestrator.engine.step_stats import COUNT, TOTAL, ControlFlags, StepStats
from orchestrator.engine.strategy import Strategy, stored_buffers
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.maths.batching import Step
from orchestrator.planning.init_from import origin_file, origin_weights
from orchestrator.planning.schedule import NoiseSteps
from orchestrator.storage.paths import StoragePath
from orchestrator.store.checkpoints import Checkpoint, Weights, check_storable, put_weights
from orchestrator.store.records import Plan
from orchestrator.task import defines, stop_reason
from orchestrator.tasks.builtin import traits_of
from orchestrator.tasks.loading import LoadedTask


class TrainModule:
    """One rank's copy of the model, with all that trains and evaluates it."""

    def __init__(self, loaded: LoadedTask, config: Config, plan: Plan, world: World, strategy: type[Strategy]) -> None:
        training, task = config.training, loaded.task
        self.task, self._loaded, self._config, self._plan, self._world = task, loaded, config, plan, world
        examples = self._examples("train", plan.train_examples)
        self.model = loaded.model()
        check_storable(self.model)
        if any(isinstance(module, torch.nn.SyncBatchNorm) for module in self.model.modules()):
            raise InputError(
                "The model has SyncBatchNorm, which hangs when workers have unequal numbers of micro-batches. "
                "Use BatchNorm, and set training.micro_batch_size to the batch that it should see."
            )
        self.stopwatch = stopwatch_for(world.device)
        self.strategy = strategy(training, plan, world, self.stopwatch)
        self.strategy.prepare_model(self.model)
        self._parts_in_eval_mode = start_training(self.model)
        self.start_notes = freeze(self.model, config.task.freeze)
        """What the user should know about the weights that training starts from."""
        optimizer = build_optimizer(loaded, self.model, config, plan.lr)  # this may unfreeze parameters
        self._trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}

        self._precision = precision = Precision(training.precision, world.device)
        loader = loader_for(task, training, world)
        self.micro_batches = MicroBatches(examples, config, plan, loader, self.strategy)
        self.flops_per_example = traits_of(task).flops_per_example(self.model)
        self.stopwatch.restart()
        self._loss = LossModule(task, self.model, precision, training.compile)
        self.strategy.wrap(self._loss)
        loss_scale = LossScale(world.device) if precision.needs_loss_scale else None
        self.optimizers = OptimizerContainer([optimizer], training.clip_grad_norm, loss_scale, self.strategy)
        self._evaluator = Evaluator(
            task, self.model, plan.evaluation_batch_size, training.seed, precision, loader, world
        )

        self._batching, self._noise_steps = plan.batching, NoiseSteps(config, plan)
        self._has_terms, self._has_after_step = has_terms(task), defines(task, "after_step")
        self._usual_sizes = {plan.micro_batch_size, *(size % plan.micro_batch_size for size in plan.full_batch_sizes)}
        # A step that is skipped has still been through BatchNorm.
        self._guards_buffers = training.on_non_finite == "skip" and bool(stored_buffers(self.model))
        self._synchronized_at: tuple[int, int] = (0, 0)  # the steps and micro-batches taken by then
        self._steps = 0

    def step(self, step: Step, lr_factor: float, flags: Callable[[], ControlFlags]) -> tuple[Tensor, Tensor | bool]:
        """Take one optimizer step. Return its reduced `StepStats`, and whether its gradient was unusable.

        Where the step measures the noise scale, the statistics are followed by the sums for that.
        """
        self._world.heartbeat.step, loss_scale = step.number, self.optimizers.loss_scale
        self._steps += 1
        # In float16 the world size stays out of it, or more workers would overflow at other steps.
        scale = self._towards_mean(step) * (loss_scale.scale if loss_scale else _power_of_two(self.strategy.divisor))
        meter = self._noise_meter(step) if self._noise_steps.is_due(step.number) else None
        buffers = self._copy_buffers() if self._guards_buffers else {}

        self.strategy.zero_grad()
        if (own := self.micro_batches.of(step)).is_idle:
            before = self._copy_buffers()
            stats = self._forward_backward(step, own, 0.0, flags, None)
            self._restore_buffers(before)
        else:
            stats = self._forward_backward(step, own, scale, flags, meter)
        if not self._plan.find_unused_parameters:
            self._check_all_used()
        if meter:
            stats = torch.cat([stats, meter.sums(scale, self.strategy.divisor).to(stats.dtype)])

        is_unusable = self.optimizers.step(stats, scale, lr_factor)
        if buffers:
            self._restore_buffers(buffers, only_if=~(stats[TOTAL] + stats[COUNT]).isfinite() | is_unusable)
        if self._has_after_step:
            seed_from(self._config.training.seed, "after step", step.number, device=self._world.device)
            with torch.no_grad():
                self.task.after_step(self.model, step.number)
        if self.stopwatch.is_starting:
            self.stopwatch.lap("starting")
            self.stopwatch.is_starting = False
        return stats, is_unusable

    def evaluate(self, split: str) -> dict[str, float]:
        """The metrics of the validation or test split, named with its prefix."""
        self.stopwatch.lap("compute")
        self.synchronize()
        plan = self._plan
        size, prefix = (plan.test_examples, "test") if split == "test" else (plan.validation_examples, "val")
        with self._world.heartbeat.phase("opening the data"):
            examples = self._examples(split, size)
        metrics = self._evaluator.evaluate(examples)
        self.stopwatch.lap("evaluation")
        return {f"{prefix}_{name}": value for name, value in metrics.items()}

    def synchronize(self) -> None:
        """Make the ranks' models the same, before one is evaluated or saved. Their buffers drift apart."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and name not in self._trainable:
                raise InputError(f"{name} was unfrozen during training, so workers cannot share its gradient.")
        (steps, taken), self._synchronized_at = self._synchronized_at, (self._steps, self.micro_batches.taken)
        if steps < self._steps:
            self.strategy.average_buffers(self.model, self.micro_batches.taken - taken)

    def stop_reason(self) -> str | None:
        """Why the task asked to stop, on whichever rank it did."""
        own = stop_reason(self.task)
        if not self._world.any(own is not None):
            return None
        return f"the task asked to stop ({min(one for one in self._world.all_gather_object(own) if one is not None)})"

    def first_step_notes(self) -> list[str]:
        """What the user should know about the task, once a step has been taken."""
        notes = [f"Warning: {MEAN_FOR_A_SUM}"] if self._loss.returns_a_mean else []
        if parts := self._parts_in_eval_mode:
            notes.append(f"These parts stay in evaluation mode, as the task left them: {abbreviated_list(parts)}")
        return notes

    def examples_with_bad_loss(self, indices: list[int], epoch: int) -> list[int]:
        """Those of these training examples whose loss is not finite. A stream cannot go back to tell."""
        examples = self._examples("train", self._plan.train_examples)
        return [] if examples.is_stream else self._evaluator.examples_with_bad_loss(examples, indices, epoch)

    def weights(self) -> Weights:
        return self.strategy.weights(self.model)

    def optimizer_state(self) -> dict[str, Any]:
        return self.strategy.optimizer_state(self.optimizers.state_dict())

    def load_checkpoint(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Load the weights and the optimizers' state, and return all that was stored with that state."""
        self.optimizers.load_state_dict(stored := checkpoint.load(self.model))
        return stored

    def load_initial_weights(self) -> None:
        """Load those of `task.init_from`, if it is set."""
        if not self._config.task.init_from:
            return
        # One rank alone reads the file, since the run that it belongs to may be about to replace it.
        if self._world.is_rank_zero:
            with origin_file(self._config) as file:
                self.start_notes[:0] = load_matching(self.model, file, str(origin_weights(self._config)))
        self.strategy.broadcast_weights(self.model)

    def load_weights(self, weights: Weights | None, source: StoragePath) -> None:
        """Give every rank the weights that rank 0 is given, or else those that it has."""
        if weights is not None:
            put_weights(self.model, weights, source)
        self.strategy.broadcast_weights(self.model)

    def close(self) -> None:
        self.micro_batches.close()

    def _forward_backward(
        self,
        step: Step,
        own: RankBatches,
        scale: float | Tensor,
        flags: Callable[[], ControlFlags],
        meter: NoiseMeter | None,
    ) -> Tensor:
        """Leave the gradient of the summed loss, times `scale`, in the model, and return the reduced statistics."""
        strategy, lap, world, micro_batch_size = (
            self.strategy,
            self.stopwatch.lap,
            self._world,
            self._plan.micro_batch_size,
        )
        lap("compute")
        batches: Iterable[Any] = map(self._precision.place, own.batches)
        stats, weights, packed = StepStats(), None, None
        if self._has_terms:
            batches = list(batches)
            lap("data")
            weights = self._term_weights(batches, own.is_idle, stats)
            lap("waiting" if world.size > 1 else "compute")
        for number, batch in zip(own.numbers, batches, strict=True):
            lap("data")
            size, is_last = (
                min(micro_batch_size, step.stop - step.start - number * micro_batch_size),
                number == own.numbers[-1],
            )
            world.heartbeat.beat()
            seed_from(self._config.training.seed, "dropout", step.number, number, device=world.device)
            with strategy.micro_batch(number, is_last):
                total, count = strategy.forward(batch, weights, size in self._usual_sizes)
                if not own.is_idle:
                    stats.add(TOTAL, total)
                    stats.add(COUNT, count)
                if is_last:  # only now, so that a stop which this step's loss asked for is heard in this step
                    packed = stats.as_tensor(flags(), self._precision.weights_dtype, world.device)
                with meter.watching(number, count) if meter else nullcontext():
                    strategy.backward(total, _filled(total, scale), packed)
            if not is_last:
                lap("compute")
        assert packed is not None
        reduced = strategy.reduce(packed)
        lap("waiting" if world.size > 1 else "compute")
        return reduced

    def _term_weights(self, batches: list[Any], is_idle: bool, stats: StepStats) -> dict[str, Tensor]:
        """One over each term's global count. The terms then add up to a mean, so the step's count is 1."""
        counts, dtype, world = (
            [self.task.counts(batch) or {} for batch in batches],
            self._precision.weights_dtype,
            self._world,
        )
        names = sorted(counts[0])
        rows = [torch.stack([as_scalar(row[name], dtype, world.device) for name in names]) for row in counts]
        totals = world.all_reduce(torch.stack(rows).sum(0) * (not is_idle))
        if not is_idle and world.is_rank_zero:
            stats.add(COUNT, (totals > 0).any())
        return dict(zip(names, torch.where(totals > 0, 1 / totals, 0), strict=True))

    def _towards_mean(self, step: Step) -> float:
        """The factor that brings sums near their mean before backward, or they would overflow in float16.

        Where the count is as expected, that also leaves nothing to divide by. Only a power of two leaves all rounding
        as it was. It follows the stage, so that the loss scale that suited one stage suits the next.
        """
        expected_count = self._batching.size_at(step.number) * (self._plan.tokens_per_example or 1)
        return 1.0 if self._has_terms else 1 / _power_of_two(expected_count)

    def _noise_meter(self, step: Step) -> NoiseMeter:
        trained = [parameter for parameter in self.optimizers.parameters if parameter.requires_grad]
        return NoiseMeter(trained, step, self._plan.micro_batch_size, self._has_terms, self._world)

    def _copy_buffers(self) -> dict[str, Tensor]:
        return {name: buffer.clone() for name, buffer in stored_buffers(self.model).items()}

    @torch.no_grad()
    def _restore_buffers(self, copies: dict[str, Tensor], only_if: Tensor | None = None) -> None:
        # The device reads `only_if`, so the host need not wait for it.
        for name, buffer in stored_buffers(self.model).items() if copies else ():
            buffer.copy_(copies[name] if only_if is None else torch.where(only_if, copies[name], buffer))

    def _examples(self, split: str, expected: int) -> Examples:
        examples = self._loaded.examples(split)
        if examples is None or (len(examples) != expected and not examples.is_endless):
            raise InputError(
                f"The {split} split has {len(examples or ()):,} examples on a worker and {expected:,} on the driver. "
                "dataset() must return the whole split in every process; it is shared out for you."
            )
        return examples

    def _check_all_used(self) -> None:
        # DDP itself would notice only at the next step, after an update from unshared gradients.
        unused = [name for name, parameter in self._trainable.items() if parameter.grad is None]
        if unused or not self.strategy.has_reduced_all():
            named = ", ".join(unused[:5]) or "every parameter in every micro-batch"
            raise InputError(
                f"training.find_unused_parameters is false, but the loss did not use {named}. "
                "Set it to true, or freeze those parameters.",
                key="training.find_unused_parameters",
            )


def _power_of_two(number: int) -> int:
    """The smallest one that is no less than the number."""
    return 1 << (number - 1).bit_length()


def _filled(like: Tensor, value: float | Tensor) -> Tensor:
    return value.to(like.dtype).expand_as(like) if isinstance(value, Tensor) else torch.full_like(like, value)
