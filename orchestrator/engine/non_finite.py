"""Steps whose loss or gradient was not finite. The optimizer has left the weights alone; this decides what follows."""

from contextlib import suppress

from orchestrator.data.sampler import Indices
from orchestrator.engine.callbacks import TrainingRun
from orchestrator.engine.step_stats import StepResult
from orchestrator.formatting import abbreviated_list

MAX_SKIPS_IN_A_ROW = 20
_MAX_SEARCHES = 10  # each costs a forward pass for each example
_MAX_SEARCHED_ON_A_RANK = 512
_ADVICE = "Check the data, or try a lower optimizer.lr, a warm-up or training.clip_grad_norm"


class NonFiniteGuard:
    """Counts skipped steps, and says when numbers that are not finite must end the run."""

    def __init__(self, run: TrainingRun) -> None:
        self._run, self._module, self._batching = run, run.module, run.plan.batching
        self._skips = run.config.training.on_non_finite == "skip"
        self._searches = 0
        self._in_the_weights = self._count_in_the_weights()  # a model may hold -inf on purpose

    def check_step(self, result: StepResult) -> str | None:
        """The reason to fail, if there is one. A step that is skipped is counted and reported."""
        run = self._run
        if not result.not_finite:
            if run.state.skipped_in_a_row:
                run.update(skipped_in_a_row=0)
            return None
        epoch = self._batching.step(result.step).epoch + 1
        problem = f"the training {result.not_finite} was not finite at step {result.step:,}, in epoch {epoch:,}"
        examples = self._name_examples(result)
        if not self._skips:
            skipping = "training.on_non_finite=skip passes over such steps"
            return f"{problem}. {_ADVICE}; {skipping}. Nothing from that step was saved. {examples}"
        run.update(skipped_steps=run.state.skipped_steps + 1, skipped_in_a_row=run.state.skipped_in_a_row + 1)
        if run.state.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            return f"{problem}, which makes {run.state.skipped_in_a_row} steps in a row. {_ADVICE}. {examples}"
        run.log(f"Skipped a step: {problem}. {examples}.")
        return None

    def check_weights(self, step: int) -> str | None:
        """The reason to fail, if a finite gradient has carried a weight past the largest number."""
        if self._count_in_the_weights() > self._in_the_weights:
            return f"the weights were not finite after step {step:,}, and were not saved. {_ADVICE}"
        return None

    def _count_in_the_weights(self) -> int:
        return self._module.strategy.count_non_finite(self._module.optimizers.parameters)

    def _name_examples(self, result: StepResult) -> str:
        if exchange := self._module.micro_batches.exchange:
            return f"Counted from 0, its training examples are {abbreviated_list(exchange.describe(result.step), 20)}"
        indices = self._module.micro_batches.indices_of(self._batching.step(result.step))
        self._searches += 1
        is_worth_it = result.not_finite == "loss" and self._searches <= _MAX_SEARCHES
        if is_worth_it and (culprits := self._bad_alone(indices, result.step)):
            listed = abbreviated_list(culprits, 20)
            return f"Counted from 0, these training examples give such a loss by themselves: {listed}"
        return f"Counted from 0, its training examples are {abbreviated_list(indices.tolist(), 20)}"

    def _bad_alone(self, indices: Indices, step: int) -> list[int]:
        """The examples whose own loss is not finite. None if that is all of them, as the fault is then the model's."""
        world, epoch = self._run.world, self._batching.step(step).epoch
        sharing = 1 if self._module.strategy.is_sharded else world.size
        searched, found = indices[: _MAX_SEARCHED_ON_A_RANK * sharing].tolist(), []
        with world.heartbeat.phase("looking for bad examples"), suppress(Exception):  # a task may need larger batches
            found = self._module.examples_with_bad_loss(searched[world.rank % sharing :: sharing], epoch)
        culprits = sorted(index for part in world.all_gather_object(found)[:sharing] for index in part)
        return culprits if len(culprits) < len(searched) else []
