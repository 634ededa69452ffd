"""One worker's copy of the model, with all that trains and evaluates it."""

from collections.abc import Callable

import torch

from orchestrator.config.schema import Config
from orchestrator.data.examples import Examples
from orchestrator.data.seeding import seed_from
from orchestrator.engine.ddp import Gradients, stored_buffers
from orchestrator.engine.distributed import World
from orchestrator.engine.evaluation import Evaluator
from orchestrator.engine.losses import MEAN_FOR_A_SUM, has_terms
from orchestrator.engine.micro_batches import MicroBatches, feed_for
from orchestrator.engine.model_init import freeze, load_matching, start_training
from orchestrator.engine.noise_scale import NoiseMeter
from orchestrator.engine.optimizer import Update, build_optimizer
from orchestrator.engine.precision import LossScale, Precision
from orchestrator.engine.profiling import stopwatch_for
from orchestrator.engine.step_stats import COUNT, TOTAL, Votes
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.maths.batching import Step
from orchestrator.planning.init_from import origin_file, origin_weights
from orchestrator.planning.schedule import NoiseSteps
from orchestrator.store.checkpoints import Checkpoint, check_storable
from orchestrator.store.records import Plan
from orchestrator.task import defines, stop_reason
from orchestrator.tasks.builtin import BuiltInTask
from orchestrator.tasks.loading import LoadedTask


class TrainModule:
    def __init__(self, opened: LoadedTask, config: Config, plan: Plan, world: World) -> None:
        training, task = config.training, opened.task
        self._opened, self._config, self._plan, self._world = opened, config, plan, world
        examples = self._examples("train", plan.train_examples)
        self.model = opened.model()
        check_storable(self.model)
        if any(isinstance(module, torch.nn.SyncBatchNorm) for module in self.model.modules()):
            raise InputError(
                "The model has SyncBatchNorm, which hangs when workers have unequal numbers of micro-batches. "
                "Use BatchNorm, and set training.micro_batch_size to the batch that it should see."
            )
        self._resting_parts = start_training(self.model.to(world.device))
        self._account = freeze(self.model, config.task.freeze)
        optimizer = build_optimizer(opened, self.model, config, plan.lr)  # this may unfreeze parameters
        self._trainable = {name: p for name, p in self.model.named_parameters() if p.requires_grad}

        precision = Precision(training.precision, world.device)
        feed = feed_for(task, training, world)
        self.micro_batches = MicroBatches(examples, config, plan, feed, world)
        self.stopwatch = stopwatch_for(world.device)
        self.flops_per_example = task.flops_per_example(self.model) if isinstance(task, BuiltInTask) else None
        self._gradients = Gradients(task, self.model, training, plan, precision, world, self.stopwatch)
        # A step that is skipped has still been through BatchNorm.
        self._guards_buffers = training.on_non_finite == "skip" and bool(stored_buffers(self.model))
        self._has_after_step = defines(task, "after_step")
        self._batching, self._has_terms = plan.batching, has_terms(task)
        self._noise_steps = NoiseSteps(config, plan)
        self._undo_ddps_mean = _next_power_of_two(world.size)
        self.update = Update(
            optimizer,
            training.clip_grad_norm,
            LossScale(world.device) if precision.needs_loss_scale else None,
            world.may_wait,
        )
        self._evaluator = Evaluator(task, self.model, plan.evaluation_batch_size, training.seed, precision, feed, world)

    def step(
        self, step: Step, rate_factor: float, cast_votes: Callable[[], Votes]
    ) -> tuple[torch.Tensor, torch.Tensor | bool]:
        """Take one optimizer step. Return its tally, and whether its gradient was unusable.

        Where the step measures the noise scale, the tally is followed by the sums for that.
        """
        self._world.heartbeat.step, loss_scale = step.number, self.update.loss_scale
        # In float16 the world size stays out of it, or more workers would overflow at other steps.
        multiplier = self._towards_mean(step) * (loss_scale.scale if loss_scale else self._undo_ddps_mean)
        meter = self._noise_meter(step) if self._noise_steps.is_due(step.number) else None
        buffers = self._gradients.buffers.copies() if self._guards_buffers else {}
        tally = self._gradients.compute(step, self.micro_batches.of(step), multiplier, cast_votes, meter)
        if not self._plan.find_unused_parameters:
            self._check_all_used()
        if meter:
            tally = torch.cat([tally, meter.sums(multiplier).to(tally.dtype)])
        is_unusable = self.update.apply(tally, multiplier, rate_factor)
        if buffers:
            self._gradients.buffers.put_back(buffers, only_if=~(tally[TOTAL] + tally[COUNT]).isfinite() | is_unusable)
        if self._has_after_step:
            seed_from(self._config.training.seed, "after step", step.number, device=self._world.device)
            with torch.no_grad():
                self._opened.task.after_step(self.model, step.number)
        if self.stopwatch.is_starting:
            self.stopwatch.lap("starting")
            self.stopwatch.is_starting = False
        return tally, is_unusable

    def stop_reason(self) -> str | None:
        """Why the task asked to stop, on whichever rank it did."""
        own = stop_reason(self._opened.task)
        if not self._world.any(own is not None):
            return None
        return f"the task asked to stop ({min(one for one in self._world.all_gather_object(own) if one is not None)})"

    def remarks(self) -> list[str]:
        """What the user should know about the task, once a step has been taken."""
        remarks = [f"Warning: {MEAN_FOR_A_SUM}"] if self._gradients.returns_a_mean else []
        if self._resting_parts:
            remarks.append(
                f"These parts stay in evaluation mode, as the task left them: {abbreviated_list(self._resting_parts)}"
            )
        return remarks

    def evaluate(self, split: str) -> dict[str, float]:
        self.stopwatch.lap("compute")
        self.reconcile()
        size, prefix = (
            (self._plan.test_examples, "test") if split == "test" else (self._plan.validation_examples, "val")
        )
        with self._world.heartbeat.excused("opening the data"):
            examples = self._examples(split, size)
        figures = self._evaluator.evaluate(examples)
        self.stopwatch.lap("evaluation")
        return {f"{prefix}_{name}": value for name, value in figures.items()}

    def with_a_bad_loss(self, indices: list[int], epoch: int) -> list[int]:
        """Which of these training examples have one. A stream cannot go back to tell."""
        examples = self._examples("train", self._plan.train_examples)
        return [] if examples.is_stream else self._evaluator.with_a_bad_loss(examples, indices, epoch)

    def reconcile(self) -> None:
        """Make the ranks' models the same, before one is evaluated or saved."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and name not in self._trainable:
                raise InputError(f"{name} was unfrozen during training, so workers cannot share its gradient.")
        self._gradients.buffers.average()

    def begin(self, checkpoint: Checkpoint | None) -> list[str]:
        """Take the weights to start from, and return an account of them for the user."""
        if checkpoint is not None:
            self.update.load_state_dict(checkpoint.load(self.model))
        elif self._config.task.init_from:
            # Read by one rank alone, since the run that it belongs to may be about to replace the file.
            account = self._load_the_origin() if self._world.is_rank_zero else []
            for tensor in self.model.state_dict().values():
                tensor.copy_(self._world.broadcast(tensor.contiguous()))
            return account + self._account
        return self._account

    def close(self) -> None:
        self.micro_batches.close()

    def _load_the_origin(self) -> list[str]:
        with origin_file(self._config) as file:
            return load_matching(self.model, file, str(origin_weights(self._config)))

    def _towards_mean(self, step: Step) -> float:
        """Sums are brought near their mean before backward, or they would overflow in float16.

        Where the count is as expected, that also leaves nothing to divide by. Only a power of two leaves all rounding
        as it was. It follows the stage, so that the loss scale that suited one stage suits the next.
        """
        expected_count = self._batching.size_at(step.number) * (self._plan.tokens_per_example or 1)
        return 1.0 if self._has_terms else 1 / _next_power_of_two(expected_count)

    def _noise_meter(self, step: Step) -> NoiseMeter:
        trained = [parameter for parameter in self.update.parameters if parameter.requires_grad]
        return NoiseMeter(trained, step, self._plan.micro_batch_size, self._has_terms, self._world)

    def _examples(self, split: str, expected: int) -> Examples:
        examples = self._opened.examples(split)
        if examples is None or (len(examples) != expected and not examples.is_endless):
            raise InputError(
                f"The {split} split has {len(examples or ()):,} examples on a worker and {expected:,} on the driver. "
                "dataset() must return the whole split in every process; it is shared out for you."
            )
        return examples

    def _check_all_used(self) -> None:
        """DDP itself would notice only at the next step, after an update from unshared gradients."""
        unused = [name for name, parameter in self._trainable.items() if parameter.grad is None]
        if unused or not self._gradients.were_all_shared():
            named = ", ".join(unused[:5]) or "every parameter in every micro-batch"
            raise InputError(
                f"training.find_unused_parameters is false, but the loss did not use {named}. "
                "Set it to true, or freeze those parameters.",
                key="training.find_unused_parameters",
            )


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
