"""One rank's model and optimizer: a forward and backward pass for each micro-batch, and then the optimizer's step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from orchestrator import compat
from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples
from orchestrator.data.seeding import seed_from
from orchestrator.engine.buffers import BufferSync, OrderedBufferSync, Snapshot, average_buffers, stored_buffers
from orchestrator.engine.distributed import World
from orchestrator.engine.evaluation import Evaluator, as_only_rank
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.losses import MEAN_FOR_A_SUM, LossModule, TermWeights, has_terms
from orchestrator.engine.micro_batches import MicroBatches, RankBatches, check_same_stream, loader_for
from orchestrator.engine.model_init import freeze, load_matching, start_training
from orchestrator.engine.noise_scale import NoiseMeter
from orchestrator.engine.notices import Notices
from orchestrator.engine.optimizer import OptimizerContainer, build_optimizers
from orchestrator.engine.precision import LossScale, Precision
from orchestrator.engine.probe import behaviour_of, read_layers
from orchestrator.engine.profiling import stopwatch_for
from orchestrator.engine.replicas import ReplicaCheck
from orchestrator.engine.step_stats import COUNT, TOTAL, ControlFlags, StepStats
from orchestrator.engine.strategy import Strategy
from orchestrator.errors import InputError, not_reproducible
from orchestrator.formatting import abbreviated_list
from orchestrator.maths.batching import Step
from orchestrator.planning.init_from import origin_file, origin_weights
from orchestrator.planning.plan import resize_plan
from orchestrator.planning.schedule import NoiseSteps
from orchestrator.storage.paths import StoragePath
from orchestrator.store.checkpoints import Checkpoint, Weights, check_storable, put_weights
from orchestrator.store.records import Plan
from orchestrator.task import defines, stop_reason
from orchestrator.tasks.builtin import traits_of
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.pretrained import pick_hub_kernels


class TrainModule:
    """One rank's copy of the model, with all that trains and evaluates it."""

    def __init__(self, loaded: LoadedTask, config: Config, plan: Plan, world: World, strategy: type[Strategy]) -> None:
        training, is_own = config.training, not config.task.is_built_in
        alone = as_only_rank(world) if is_own else nullcontext
        # First, so that the probe's model and data are gone before the real ones come.
        behaviour = behaviour_of(loaded, config, plan, world, alone) if is_own else None
        self.task = task = loaded.task
        self._loaded, self._config, self._plan, self._world = loaded, config, plan, world
        examples = self._examples("train", plan.train_examples)
        if examples.is_stream and world.size > 1:
            check_same_stream(loaded, world)
        self.model = model = loaded.model()
        check_storable(model)
        if any(isinstance(module, torch.nn.SyncBatchNorm) for module in model.modules()):
            raise InputError(
                "The model has SyncBatchNorm, which hangs when workers have unequal numbers of micro-batches. "
                "Use BatchNorm, and set training.micro_batch_size to the batch that it should see."
            )
        self.notices = notices = Notices(config, plan)
        if parts := start_training(model):
            notices.note(f"These parts stay in evaluation mode, as the task left them: {abbreviated_list(parts)}")
        notices.note(*freeze(model, config.task.freeze))
        if behaviour is None:
            behaviour = read_layers(model)
            if behaviour.batch_norms and _leaves_one_example(plan):
                behaviour = replace(behaviour, needs_pairs=behaviour_of(loaded, config, plan, world, alone).needs_pairs)
        if behaviour.needs_pairs and plan.micro_batch_size == 1 and training.micro_batch_size == "auto":
            self._plan = plan = resize_plan(config, plan, micro_batch_size=2)
            notices.note("A micro-batch has 2 examples, since BatchNorm cannot take one.")
        if carried := behaviour.remembered_state:
            cause = f"a micro-batch leaves state to the next one, in {abbreviated_list(carried)}"
            raise not_reproducible(cause, "Keep such state in a buffer of the model")
        notices.tell_of(behaviour)
        self._behaviour = behaviour

        self.stopwatch = stopwatch_for(world.device)
        self.strategy = strategy(training, plan, world, self.stopwatch)
        self.strategy.prepare_model(model)
        pick_hub_kernels(model)
        optimizers = build_optimizers(loaded, model, config, plan.lr)  # this may unfreeze parameters
        self._trainable = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._precision = precision = Precision(training.precision, world.device)
        loader = loader_for(task, training, world)
        self.micro_batches = MicroBatches(examples, config, plan, loader, self.strategy, behaviour.needs_pairs)
        self.flops_per_example = traits_of(task).flops_per_example(model)
        self.stopwatch.restart()
        self._loss = LossModule(task, model, precision, training.compile, bool(behaviour.random_parts))
        self.strategy.wrap(self._loss, behaviour.nests_backward)
        loss_scale = LossScale(world.device) if precision.needs_loss_scale else None
        self.optimizers = OptimizerContainer(optimizers, training.clip_grad_norm, loss_scale, self.strategy)
        self._learning_rates = LearningRates(self.optimizers, task, plan, notices)
        buffer_sync = OrderedBufferSync if training.reproducible else BufferSync
        self._buffers = buffer_sync(model, self.strategy, notices.tell_of_written_buffers)
        self._replicas = ReplicaCheck(model, self.optimizers, world, notices.warn, training.reproducible)
        size, is_shared = plan.evaluation_batch_size, not behaviour.evaluation_state
        warn = notices.warn if is_own and world.size > 1 and defines(task, "metrics") else None
        self._evaluator = Evaluator(
            task, model, size, training.seed, precision, loader, world, alone, is_shared, warn, training.reproducible
        )

        self._batching, self._noise_steps = plan.batching, NoiseSteps(config, plan)
        self._terms = (
            TermWeights(task, precision.weights_dtype, world, training.reproducible) if has_terms(task) else None
        )
        self._has_after_step = defines(task, "after_step")
        self._usual_sizes = {plan.micro_batch_size, *(size % plan.micro_batch_size for size in plan.full_batch_sizes)}
        # A step that is skipped has still been through BatchNorm.
        self._guarded_buffers = list(stored_buffers(model)) if training.on_non_finite == "skip" else []
        self._keys = model.state_dict().keys() - dict(model.named_buffers()).keys()
        self._step_number = self._compared_at = 0
        self._training_weights: Snapshot | None = None

    def step(
        self, step: Step, lr_factor: float, flags: Callable[[], ControlFlags]
    ) -> tuple[Tensor, Tensor | bool, float]:
        """Take one optimizer step. Return its reduced `StepStats`, whether its gradient was unusable, and its lr.

        Where the step measures the noise scale, the statistics are followed by the sums for that.
        """
        is_first, self._step_number = not self._step_number, step.number
        self._world.heartbeat.step, loss_scale = step.number, self.optimizers.loss_scale
        scale = self._towards_mean(step) * (loss_scale.scale if loss_scale else 1)
        meter = self._noise_meter(step) if self._noise_steps.is_due(step.number) else None
        before = Snapshot(self.model, self._guarded_buffers) if self._guarded_buffers else None

        own = self.micro_batches.of(step)
        self.strategy.begin_step(own.in_step)
        self._buffers.begin_step()
        if own.is_idle:
            with self._leaving_no_trace():
                stats = self._forward_backward(step, own, 0.0, flags, None)
        else:
            stats = self._forward_backward(step, own, scale, flags, meter)
        self._buffers.end_step([] if own.is_idle else own.numbers, lambda: self.micro_batches.order(step))
        if not self._plan.find_unused_parameters:
            self._check_all_used()
        if meter:
            stats = torch.cat([stats, meter.sums(scale).to(stats.dtype)])

        self._learning_rates.set(lr_factor)
        if self._config.training.reproducible and not self.optimizers.is_fused:  # it may round at random
            seed_from(self._config.training.seed, "optimizer", step.number, device=self._world.device)
        is_unusable = self.optimizers.step(stats, scale)
        lr = self._learning_rates.used()
        if before:
            before.restore(only_if=~(stats[TOTAL] + stats[COUNT]).isfinite() | is_unusable)
        if self._has_after_step:
            seed_from(self._config.training.seed, "after step", step.number, device=self._world.device)
            with torch.no_grad():
                self.task.after_step(self.model, step.number)
        if is_first:
            self._check_first_step()
            self.stopwatch.lap("starting")
            self.stopwatch.is_starting = False
        return stats, is_unusable, lr

    def evaluate(self, split: str) -> dict[str, float]:
        """The metrics of the validation or test split, named with its prefix. Training goes on as if without this."""
        self.stopwatch.lap("compute")
        self.check_replicas()
        plan = self._plan
        # What the last evaluation changes has no effect on training.
        is_watched = split != "test" and self._step_number < plan.total_steps and not self._config.task.is_built_in
        size, prefix = (plan.test_examples, "test") if split == "test" else (plan.validation_examples, "val")
        with self._world.heartbeat.phase("opening the data"):
            examples = self._examples(split, size)
        with self._replicas.watching_evaluation() if is_watched else nullcontext(), self.as_evaluated():
            written = Snapshot(self.model, self._behaviour.evaluation_writes)
            metrics = self._evaluator.evaluate(examples)
            written.restore()
        if is_watched:
            self._learning_rates.check_untouched(self._world)
            self._replicas.compare(f"after the evaluation at step {self._step_number:,}")
        self.stopwatch.lap("evaluation")
        return {f"{prefix}_{name}": value for name, value in metrics.items()}

    def evaluate_parts(self, count: int) -> list[float]:
        """The monitored value on each of `count` parts of the validation split. A stream or a tiny split has none."""
        examples = self._examples("validation", self._plan.validation_examples)
        if examples.is_stream or len(examples) < 2 * count:
            return []
        return self._evaluator.evaluate_parts(examples, count, self._config.evaluation.monitor.removeprefix("val_"))

    def check_replicas(self) -> None:
        """Refuse a model that is not the same on every rank, before it is evaluated or saved."""
        if self._compared_at == self._step_number:
            return
        self._compared_at = self._step_number
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and name not in self._trainable:
                raise InputError(f"{name} was unfrozen during training, so workers cannot share its gradient.")
        self._replicas.compare(f"after step {self._step_number:,}")

    @contextmanager
    def as_evaluated(self) -> Iterator[None]:
        """In here the model is the one to evaluate and save. Afterwards it is the one to train again, to the bit."""
        drifted, has_modes = self._replicas.drifted_buffers, self.optimizers.has_modes
        if self._training_weights or not (drifted or has_modes):
            yield
            return
        self._training_weights = Snapshot(self.model, [*drifted, *(self._trainable if has_modes else ())])
        self.optimizers.set_mode(is_training=False)
        average_buffers(self.model, drifted, 1 / self._world.size, self._world)
        yield
        self.optimizers.set_mode(is_training=True)
        self._training_weights.restore()
        self._training_weights = None

    def stop_reason(self) -> str | None:
        """Why the task asked to stop, on whichever rank it did."""
        own = stop_reason(self.task)
        if not self._world.any(own is not None):
            return None
        return f"the task asked to stop ({min(one for one in self._world.all_gather_object(own) if one is not None)})"

    def examples_with_bad_loss(self, indices: list[int], epoch: int) -> list[int]:
        """Those of these training examples whose loss is not finite. A stream cannot go back to tell."""
        examples = self._examples("train", self._plan.train_examples)
        return [] if examples.is_stream else self._evaluator.examples_with_bad_loss(examples, indices, epoch)

    def weights(self) -> Weights:
        if keys := self._keys ^ self.model.state_dict().keys() - dict(self.model.named_buffers()).keys():
            self.notices.warn(
                f"The model's state has gained or lost {abbreviated_list(sorted(keys))} since model() built it, so "
                "neither a resume nor load_model will be able to load it. Make that change in model()."
            )
        return self.strategy.weights(self.model)

    def optimizer_state(self) -> dict[str, Any]:
        """All that a resume needs beside the weights. Every rank calls this, inside `as_evaluated`."""
        state = self.strategy.optimizer_state(self.optimizers.state_dict())
        if self._training_weights and self.optimizers.has_modes:
            state["training_weights"] = {name: self._training_weights.copies[name] for name in self._trainable}
        if keys := self._replicas.rank_state:
            parts = self.optimizers.state_parts()
            state["rank_state"] = self._world.gather({key: compat.on_cpu(parts.get(key)) for key in keys})
        return state

    def load_checkpoint(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Load the weights and the optimizers' state, and return all that was stored with that state."""
        stored, world = checkpoint.load(self.model), self._world
        if len(of_ranks := stored.get("rank_state") or [None] * world.size) != world.size:
            raise InputError(
                f"In {checkpoint.path}, each of {len(of_ranks)} workers has optimizer state of its own, so it cannot "
                f"be resumed on {world.size}. Set resources.workers to {len(of_ranks)}.",
                key="resources.workers",
            )
        self.optimizers.load_state_dict(stored, of_ranks[world.rank])
        self.optimizers.set_mode(is_training=True)
        for name, value in stored.get("training_weights", {}).items():
            self.model.get_parameter(name).detach().copy_(value)
        self._learning_rates.accept_current()
        return stored

    def load_initial_weights(self) -> None:
        """Load those of `task.init_from`, if it is set."""
        if not self._config.task.init_from:
            return
        # One rank alone reads the file, since the run that it belongs to may be about to replace it.
        source = origin_weights(self._config)
        if self._world.is_rank_zero:
            with origin_file(self._config) as file:
                self.notices.note(*load_matching(self.model, file, str(source)), first=True)
        self.strategy.broadcast_weights(self.model, source)

    def load_weights(self, weights: Weights | None, source: StoragePath) -> None:
        """Give every rank the weights that rank 0 is given, or else those that it has."""
        if weights is not None:
            put_weights(self.model, weights, source)
        self.strategy.broadcast_weights(self.model, source)

    def close(self) -> None:
        self.micro_batches.close()
        self.strategy.close()

    def _forward_backward(
        self,
        step: Step,
        own: RankBatches,
        scale: float | Tensor,
        flags: Callable[[], ControlFlags],
        meter: NoiseMeter | None,
    ) -> Tensor:
        """Leave the gradient of the summed loss, times `scale`, in the model, and return the reduced statistics."""
        strategy, lap, world = self.strategy, self.stopwatch.lap, self._world
        lap("compute")
        batches: Iterable[Any] = map(self._precision.place, own.batches)
        term_weights: Iterable[dict[str, Tensor] | None] = repeat(None, len(own.numbers))
        stats, packed = StepStats(), None
        if self._terms:
            batches = list(batches)
            lap("data")
            term_weights, counts_anything = self._terms.of(batches, own.is_idle, own.in_step)
            if world.is_rank_zero:  # the terms add up to a mean, so the step's count is 1
                stats.add(COUNT, counts_anything)
            lap("waiting" if world.size > 1 else "compute")
        for number, size, batch, weights in zip(own.numbers, own.sizes, batches, term_weights, strict=True):
            lap("data")
            is_last = number == own.numbers[-1]
            world.heartbeat.beat()
            seed_from(self._config.training.seed, "dropout", step.number, number, device=world.device)
            with strategy.micro_batch(number, is_last):
                total, count = strategy.forward(batch, weights, size in self._usual_sizes)
                if not own.is_idle:
                    stats.add(TOTAL, total)
                    stats.add(COUNT, count)
                if is_last or strategy.is_ordered:
                    # Only now, so that a stop which this step's loss asked for is heard in this step.
                    asked = flags() if is_last else ControlFlags()
                    packed, stats = stats.as_tensor(asked, self._precision.weights_dtype, world.device), StepStats()
                with meter.watching(size, count) if meter else nullcontext():
                    strategy.backward(total, _filled(total, scale), packed)
            self._buffers.end_micro_batch()
            if not is_last:
                lap("compute")
        assert packed is not None
        reduced = strategy.reduce(packed)
        lap("waiting" if world.size > 1 else "compute")
        return reduced

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """For an idle rank's replay, whose backward pass may add a gradient of its own, even at weight 0."""
        before = Snapshot(self.model, stored_buffers(self.model))
        with ExitStack() as hooks:
            for parameter in filter(lambda parameter: parameter.requires_grad, self._trainable.values()):
                hooks.enter_context(parameter.register_hook(lambda grad: grad if grad is None else grad * 0))
            yield
        before.restore()

    def _check_first_step(self) -> None:
        """Find now what would otherwise show only at the first save."""
        self._learning_rates.check_untouched()
        self.optimizers.check_storable()
        self.check_replicas()
        if self._loss.returns_a_mean:
            self.notices.warn(MEAN_FOR_A_SUM)

    def _towards_mean(self, step: Step) -> float:
        """The factor that brings sums near their mean before backward, or they would overflow in float16.

        Only a power of two leaves all rounding as it was. It follows the stage, so that the loss scale that suited one
        stage suits the next. It never follows the workers.
        """
        expected_count = self._batching.size_at(step.number) * (self._plan.tokens_per_example or 1)
        # A gradient that the backward pass adds is not multiplied by this, so only at 1 does it count as part of a sum.
        is_unscaled = self._behaviour.injects_gradient and not self._precision.needs_loss_scale
        return 1.0 if self._terms or is_unscaled else 1 / _power_of_two(expected_count)

    def _noise_meter(self, step: Step) -> NoiseMeter:
        trained = [parameter for parameter in self.optimizers.parameters if parameter.requires_grad]
        return NoiseMeter(trained, step, bool(self._terms), self.strategy)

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


def _leaves_one_example(plan: Plan) -> bool:
    return any((size - 1) % plan.micro_batch_size == 0 for size in plan.batching.step_sizes(plan.total_steps))


def _power_of_two(number: int) -> int:
    """The smallest one that is no less than the number."""
    return 1 << (number - 1).bit_length()


def _filled(like: Tensor, value: float | Tensor) -> Tensor:
    return value.to(like.dtype).expand_as(like) if isinstance(value, Tensor) else torch.full_like(like, value)
