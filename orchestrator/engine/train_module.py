"""One rank's model and all that trains and evaluates it, with the state that a resume needs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from orchestrator import compat
from orchestrator.callback import Run
from orchestrator.config.schema import Config
from orchestrator.data.examples import NamedExamples
from orchestrator.engine.buffers import Snapshot, average_buffers, put_all
from orchestrator.engine.distributed import World, as_only_rank
from orchestrator.engine.evaluation import Evaluator
from orchestrator.engine.learning_rates import LearningRates
from orchestrator.engine.losses import MEAN_FOR_A_SUM
from orchestrator.engine.micro_batches import MicroBatches, loader_for
from orchestrator.engine.model_init import evaluating, matching_weights
from orchestrator.engine.model_setup import ModelSetup, set_up_model, whole_split
from orchestrator.engine.optimizer import OptimizerContainer, build_optimizers
from orchestrator.engine.probe import Behaviour, read_layers
from orchestrator.engine.profiling import stopwatch_for
from orchestrator.engine.replicas import ReplicaCheck, changed_by_evaluating
from orchestrator.engine.step import Stepper
from orchestrator.engine.step_stats import ControlFlags, StepOutput
from orchestrator.engine.strategy import Strategy
from orchestrator.engine.task_hooks import TaskHooks, callbacks_of
from orchestrator.engine.unfreezing import TrainedParameters, requiring_grad
from orchestrator.errors import InputError
from orchestrator.formatting import abbreviated_list
from orchestrator.maths.batching import Step
from orchestrator.planning.init_from import origin_weights, read_origin
from orchestrator.planning.schedule import context_at
from orchestrator.run_context import Scope
from orchestrator.storage.paths import StoragePath
from orchestrator.store.checkpoints import Checkpoint
from orchestrator.store.frozen import frozen_keys
from orchestrator.store.media import Media
from orchestrator.store.records import Plan
from orchestrator.store.tensor_files import read_stored
from orchestrator.store.weights import Weights, distinct_weights, put_weights, read_for
from orchestrator.task import defines, stop_reason
from orchestrator.tasks.builtin import traits_of
from orchestrator.tasks.loading import LoadedTask
from orchestrator.tasks.pretrained import pick_hub_kernels


class TrainModule:
    """One rank's copy of the model, with all that trains and evaluates it."""

    def __init__(
        self,
        loaded: LoadedTask,
        config: Config,
        plan: Plan,
        world: World,
        strategy: type[Strategy],
        follows_scheduler: bool = True,
    ) -> None:
        self._loaded, self._config, self._world = loaded, config, world
        self._alone = nullcontext if config.task.is_built_in else as_only_rank(world)
        self._now = context_at(0, config, plan)
        self.media: list[tuple[int, list[Media]]] = []
        """On rank 0, the images and text that are yet to be written, with their steps."""
        with Scope(self._now):
            self.stopwatch = stopwatch_for(world.device)
            self.strategy = strategy(config.training, plan, world, self.stopwatch)
            setup = set_up_model(loaded, config, self.strategy, self._alone)
            self.task, self.model, self.notices = loaded.task, setup.model, setup.notices
            self._plan, self._behaviour, self._frozen = setup.plan, setup.behaviour, setup.frozen
            self._assemble(setup, follows_scheduler)
        self._keys = self.model.state_dict().keys() - dict(self.model.named_buffers()).keys()
        self._step_number = self._compared_at = 0
        self._training_weights: Snapshot | None = None
        self._swapped: list[str] = []

    def _assemble(self, setup: ModelSetup, follows_scheduler: bool) -> None:
        task, model, config, plan, world = self.task, self.model, self._config, self._plan, self._world
        training, behaviour, notices = config.training, self._behaviour, self.notices
        self.strategy.prepare_model(model)
        self._loaded.move_companions(world.device)
        pick_hub_kernels(model)
        with requiring_grad(self._frozen.to_be_unfrozen), self.strategy.outside_loss():
            self._built = built = build_optimizers(self._loaded, model, config, plan.lr)  # this may unfreeze parameters
        self._trained, sharding = TrainedParameters(model), self.strategy.shard_optimizers(model)
        self._trained.check_none_is_narrow()
        for optimizer in built.distinct:
            sharding.check(optimizer, notices.warn)
        loader = loader_for(task, training, world)
        self.micro_batches = MicroBatches(setup.examples, config, plan, loader, self.strategy, behaviour.needs_pairs)
        self.flops_per_example = traits_of(task).flops_per_example(model)
        self.stopwatch.restart()

        self._stepper = stepper = Stepper(
            task, setup, config, built, self.micro_batches, self.strategy, sharding, self._keep_media
        )
        stepper.share_gradients_of(self._trained.named)
        self.optimizers = OptimizerContainer(
            built.distinct, training.clip_grad_norm, stepper.loss_scale, self.strategy, sharding
        )
        self._learning_rates = LearningRates(self.optimizers, task, config, plan, notices)
        self._learning_rates.start_schedulers(self._now.total_steps, follows_scheduler)
        self._replicas = ReplicaCheck(model, self.optimizers, world, notices.warn, training.reproducible)
        run = Run(model, built.distinct, config.output, world.is_rank_zero, task.request_stop, notices.warn)
        callbacks = callbacks_of(task) if behaviour.may_have_callbacks else []
        self.hooks = TaskHooks(
            task, callbacks, run, training.seed, self.strategy, sharding, self._keep_media, notices.warn
        )
        is_watched = not config.task.is_built_in and world.size > 1 and defines(task, "metrics")
        self._evaluator = Evaluator(
            *(task, model, plan.evaluation_batch_size, training.seed, stepper.precision, loader, world, self._alone),
            is_shared=not behaviour.evaluation_state,
            warn=notices.warn if is_watched else None,
            guards_buffers=training.reproducible,
            joint_batch_size=plan.joint_batch_size,
            costly_sets=tuple(config.evaluation.intervals),
            strategy=self.strategy,
        )

    def step(
        self, step: Step, lr_factor: float, flags: Callable[[], ControlFlags], is_logged: bool = False
    ) -> StepOutput:
        """Take one step, and then step the schedulers and call the task's hooks."""
        is_first, self._step_number = not self._step_number, step.number
        self._world.heartbeat.step = step.number
        self._now = now = self._now.at(step.number, step.epoch)
        self._learning_rates.set(lr_factor)
        result, log = self._stepper.step(step, now, flags, is_logged)
        lr = self._learning_rates.used()
        if log:
            log.numbers |= self._learning_rates.of_groups(self._built.by_phase)
        if self._trained.newly_unfrozen():
            self._trained.check_none_is_new()
        self._learning_rates.step_schedulers()
        if self._frozen.unfreeze(step.number) | self.hooks.follow_each_step:
            of_hooks = self.hooks.end_step(now, log is not None)
            self._train_unfrozen(self._trained.newly_unfrozen())
            if log:
                log.tensors |= of_hooks
        if is_first:
            self._check_first_step()
            self.stopwatch.lap("starting")
            self.stopwatch.is_starting = False
        return StepOutput(result.stats, result.is_unusable, lr, log)

    def _train_unfrozen(self, unfrozen: dict[str, torch.nn.Parameter]) -> None:
        """Take in parameters that have been frozen until now. Every rank calls this."""
        if not unfrozen:
            return
        self._built.start_training(self.model, unfrozen)
        self._trained.add(unfrozen)
        self._trained.check_none_is_narrow()
        self.optimizers.find_parameters()
        self._stepper.share_gradients_of(self._trained.named)
        if not self._behaviour.batch_norms and (batch_norms := read_layers(self.model).batch_norms):
            self._behaviour = replace(self._behaviour, batch_norms=batch_norms)
            self.notices.tell_of(Behaviour(batch_norms=self._behaviour.batch_norms))

    def _keep_media(self, step: int, media: list[Media]) -> None:
        if media and self._world.is_rank_zero:
            self.media.append((step, media))

    def start(self, step: int) -> None:
        """Get ready to go on after this step, with the weights loaded."""
        self._now = context_at(step, self._config, self._plan)
        self._frozen.unfreeze(step)
        self.hooks.call("on_train_start", self._now)
        self._train_unfrozen(self._trained.unfrozen_anywhere(self._world))

    def call_hook(self, name: str) -> None:
        """Call a hook that only looks at the model."""
        if self.hooks.callbacks:
            with self._read_only_hook(name):
                self.hooks.call(name, self._now)

    @contextmanager
    def _read_only_hook(self, hook: str) -> Iterator[None]:
        def warning(names: str) -> str:
            return f"A callback's {hook} changed {names}, so what is saved is not what was evaluated. Use on_step_end."

        with self._world.heartbeat.phase("running the callbacks"), self._replicas.watching(warning):
            written = Snapshot(self.model, self._behaviour.evaluation_writes)
            with evaluating(self.model):
                yield
            written.restore()

    def evaluate(self, split: str, left_out: Sequence[str] = (), of_step: int | None = None) -> dict[str, float]:
        """The metrics of the validation or test split, named with its prefix. Training goes on as if without this.

        `left_out` names sets to pass over. `of_step` says which step the weights are from, if not from the last.
        """
        self.stopwatch.lap("compute")
        self.check_replicas()
        plan = self._plan
        # What the last evaluation changes has no effect on training.
        is_watched = split != "test" and self._step_number < plan.total_steps and not self._config.task.is_built_in
        size, prefix = (plan.test_examples, "test_") if split == "test" else (plan.validation_examples, "val_")
        with self._world.heartbeat.phase("opening the data"):
            examples = whole_split(self._loaded, split, size)
        with self.as_evaluated():
            with self._replicas.watching(changed_by_evaluating) if is_watched else nullcontext():
                written = Snapshot(self.model, self._behaviour.evaluation_writes)
                keep = partial(self._keep_media, self._now.step)
                with Scope(context_at(of_step, self._config, plan) if of_step else self._now):
                    found = self._evaluator.evaluate(examples, prefix, left_out, keep)
                written.restore()
            if split != "test" and self.hooks.callbacks:
                with self._read_only_hook("on_evaluation_end"):
                    logged = self.hooks.end_evaluation(self._now, found)
                found |= {name: value for name, value in logged.items() if name not in found}
        self._train_unfrozen(self._trained.unfrozen_anywhere(self._world))
        if is_watched:
            self._learning_rates.check_untouched(self._world)
            self._replicas.compare(f"after the evaluation at step {self._step_number:,}")
        if split != "test" and self._config.evaluation.monitor in found:
            self._learning_rates.step_schedulers(found[self._config.evaluation.monitor])
        self.stopwatch.lap("evaluation")
        return found

    def evaluate_parts(self, count: int) -> list[float]:
        """The monitored value on each of `count` parts of the validation split. Only a plain split has them."""
        examples = whole_split(self._loaded, "validation", self._plan.validation_examples)
        if examples.is_stream or isinstance(examples, NamedExamples) or len(examples) < 2 * count:
            return []
        with Scope(self._now):
            return self._evaluator.evaluate_parts(examples, count, self._config.evaluation.monitor.removeprefix("val_"))

    def check_replicas(self) -> None:
        """Refuse a model that is not the same on every rank, before it is evaluated or saved."""
        if self._compared_at == self._step_number:
            return
        self._compared_at = self._step_number
        self._trained.check_none_is_new()
        self._replicas.compare(f"after step {self._step_number:,}")

    @contextmanager
    def as_evaluated(self) -> Iterator[None]:
        """Swap in the weights to evaluate and save, such as an average. On leaving, restore those that train."""
        drifted, has_modes = self._replicas.drifted_buffers, self.optimizers.has_modes
        with Scope(self._now):
            of_callbacks = {} if self._training_weights else self.hooks.evaluation_weights()
        if self._training_weights or not (drifted or has_modes or of_callbacks):
            yield
            return
        self._swapped = list(dict.fromkeys([*(self._trained.named if has_modes else ()), *of_callbacks]))
        self._training_weights = Snapshot(self.model, [*drifted, *self._swapped])
        self.optimizers.set_mode(is_training=False)
        average_buffers(self.model, drifted, 1 / self._world.size, self._world)
        put_all(self.model, of_callbacks)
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
        examples = whole_split(self._loaded, "train", self._plan.train_examples)
        with Scope(self._now._replace(phase=self._stepper.phases[0].name)):
            return [] if examples.is_stream else self._evaluator.examples_with_bad_loss(examples, indices, epoch)

    def weights(self) -> Weights:
        if keys := self._keys ^ self.model.state_dict().keys() - dict(self.model.named_buffers()).keys():
            self.notices.warn(
                f"The model's state has gained or lost {abbreviated_list(sorted(keys))} since model() built it, so "
                "neither a resume nor load_model will be able to load it. Make that change in model()."
            )
        return distinct_weights(self.model)

    def frozen_keys(self) -> list[str]:
        """The keys of the weights that have never trained, and that the config does not unfreeze."""
        return frozen_keys(self.model, [*self._trained.named.values(), *self._frozen.to_be_unfrozen])

    def optimizer_state(self) -> dict[str, Any]:
        """All that a resume needs beside the weights. Every rank calls this, inside `as_evaluated`."""
        state = self.optimizers.state_dict()
        if self._training_weights and self._swapped:
            state["training_weights"] = {name: self._training_weights.copies[name] for name in self._swapped}
        state |= self._recipe_state() | self.micro_batches.state_dict()
        if keys := self._replicas.rank_state:
            parts = self.optimizers.state_parts()
            state["rank_state"] = self._world.gather({key: compat.on_cpu(parts.get(key)) for key in keys})
        return state

    def _recipe_state(self) -> dict[str, Any]:
        with Scope(self._now):
            parts = {
                "schedulers": self._learning_rates.state_dict(),
                "trained": self._trained.state_dict(),
                "task_callbacks": self.hooks.state_dict(),
            }
        # A checkpoint cannot hold NumPy's numbers, which a schedule may begin to give only after its warm-up.
        return {name: compat.map_leaves(np.generic, np.generic.item, state) for name, state in parts.items() if state}

    def load_checkpoint(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Load the weights and the optimizers' state, and return all that was stored with that state."""
        world, is_sharded = self._world, self.strategy.is_sharded
        if checkpoint.frozen and not checkpoint.frozen_weights.is_file():
            self.load_initial_weights()
        checkpoint.load_weights(self.model, world.all_reduce if is_sharded else None)
        # State that is only passing through is mapped, so a host's ranks share one copy, which the kernel can drop.
        stored = checkpoint.read_state(is_mapped=is_sharded or world.device.type == "cuda")
        stored |= {key: read_stored(stored[key]) for key in ("rank_state", "schedulers", "callbacks") if key in stored}
        self.micro_batches.load_state_dict(stored)
        if len(of_ranks := stored.get("rank_state") or [None] * world.size) != world.size:
            raise InputError(
                f"In {checkpoint.path}, each of {len(of_ranks)} workers has optimizer state of its own, so it cannot "
                f"be resumed on {world.size}. Set resources.workers to {len(of_ranks)}.",
                key="resources.workers",
            )
        if "trained" in stored:
            self._train_unfrozen(self._trained.load_state_dict(stored["trained"]))
            self._frozen.pass_over(checkpoint.state.step)
        with Scope(context_at(checkpoint.state.step, self._config, self._plan)):
            with self._learning_rates.resuming(stored.get("schedulers"), checkpoint.state.step):
                self.optimizers.load_state_dict(stored, of_ranks[world.rank])
            self.hooks.load_state_dict(stored.get("task_callbacks", {}))
        self.optimizers.set_mode(is_training=True)
        own = dict(self.model.named_parameters())
        swapped = stored.get("training_weights", {})
        put_all(self.model, {name: read_for(own.get(name), value) for name, value in swapped.items()})
        self._learning_rates.accept_current()
        return stored

    def load_initial_weights(self) -> None:
        """Load those of `task.init_from`, if it is set."""
        if not self._config.task.init_from:
            return
        # One rank alone reads the file, since the run that it belongs to may be about to replace it.
        source = origin_weights(self._config)
        weights: Weights = {}
        if self._world.is_rank_zero:
            weights, notes = matching_weights(self.model, read_origin(self._config), str(source))
            self.notices.note(*notes, first=True)
        self.strategy.load_from_rank_zero(self.model, weights, source)

    def load_weights(self, weights: Weights | None, source: StoragePath) -> None:
        """Give every rank the weights that rank 0 is given, or else those that it has."""
        if weights is not None:
            put_weights(self.model, weights, source)
        self.strategy.broadcast_weights(self.model, source)

    def close(self) -> None:
        self.micro_batches.close()
        self._stepper.close()

    def _check_first_step(self) -> None:
        """Find now what would otherwise show only at the first save."""
        self._learning_rates.check_untouched()
        self.optimizers.check_storable(beside=self._recipe_state())
        self.check_replicas()
        if self._stepper.loss.returns_a_mean:
            self.notices.warn(MEAN_FOR_A_SUM)
