"""Steps whose loss or gradient was not finite. The update has left the weights alone; this decides what follows."""

from contextlib import suppress
from dataclasses import replace

import torch

from orchestrator.config.schema import Config
from orchestrator.data.sampler import Indices
from orchestrator.engine.distributed import DriverLink, World
from orchestrator.engine.step_stats import Outcome
from orchestrator.engine.train_module import TrainModule
from orchestrator.events import Note
from orchestrator.formatting import abbreviated_list
from orchestrator.store.records import Plan, State

MAX_SKIPS_IN_A_ROW = 20
_MAX_SEARCHES = 10  # each costs a forward pass for each example
_MAX_SEARCHED_ON_A_RANK = 512
_ADVICE = "Check the data, or try a lower optimizer.lr, a warm-up or training.clip_grad_norm"


class NonFiniteGuard:
    def __init__(self, replica: TrainModule, config: Config, plan: Plan, world: World, host: DriverLink) -> None:
        self._replica, self._batching, self._world, self._host = replica, plan.batching, world, host
        self._skips = config.training.on_non_finite == "skip"
        self._searches = 0
        self._in_the_weights = self._count_in_the_weights()  # a model may hold -inf on purpose

    def counted(self, state: State, outcome: Outcome) -> State:
        if outcome.not_finite and self._skips:
            return replace(state, skipped_steps=state.skipped_steps + 1, skipped_in_a_row=state.skipped_in_a_row + 1)
        return replace(state, skipped_in_a_row=0) if state.skipped_in_a_row else state

    def reason_to_end(self, state: State, outcome: Outcome) -> str | None:
        """For a step that was not finite. Where the run goes on, this reports the skip."""
        epoch = self._batching.step(outcome.step).epoch + 1
        problem = f"the training {outcome.not_finite} was not finite at step {outcome.step:,}, in epoch {epoch:,}"
        examples = self._name_examples(outcome)
        if not self._skips:
            skipping = "training.on_non_finite=skip passes over such steps"
            return f"{problem}. {examples}. Nothing from that step was saved. {_ADVICE}; {skipping}"
        if state.skipped_in_a_row >= MAX_SKIPS_IN_A_ROW:
            return f"{problem}, which makes {state.skipped_in_a_row} steps in a row. {examples}. {_ADVICE}"
        if self._world.is_rank_zero:
            self._host.report(Note(f"Skipped a step: {problem}. {examples}."))
        return None

    def overflow(self, step: int) -> str | None:
        """A finite gradient can still carry a weight past the largest number. The weights are alike on all ranks."""
        if self._count_in_the_weights() > self._in_the_weights:
            return f"the weights were not finite after step {step:,}, and were not saved. {_ADVICE}"
        return None

    def _count_in_the_weights(self) -> int:
        counts = [torch.count_nonzero(~parameter.isfinite()) for parameter in self._replica.update.parameters]
        return int(torch.stack(counts).sum())

    def _name_examples(self, outcome: Outcome) -> str:
        indices = self._replica.micro_batches.indices_of(self._batching.step(outcome.step))
        self._searches += 1
        is_worth_it = outcome.not_finite == "loss" and self._searches <= _MAX_SEARCHES
        if is_worth_it and (culprits := self._bad_alone(indices, outcome.step)):
            return f"Counted from 0, these training examples give such a loss by themselves: {abbreviated_list(culprits, 20)}"
        return f"Counted from 0, its training examples are {abbreviated_list(indices.tolist(), 20)}"

    def _bad_alone(self, indices: Indices, step: int) -> list[int]:
        """Empty where all are, since the fault is then the model's."""
        world, epoch = self._world, self._batching.step(step).epoch
        searched, found = indices[: _MAX_SEARCHED_ON_A_RANK * world.size].tolist(), []
        with world.heartbeat.excused("looking for bad examples"), suppress(Exception):  # a task may need larger batches
            found = self._replica.with_a_bad_loss(searched[world.rank :: world.size], epoch)
        culprits = sorted(index for part in world.all_gather_object(found) for index in part)
        return culprits if len(culprits) < len(searched) else []
