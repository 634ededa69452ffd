"""Telling the user about the task, above all where its result depends on the micro-batches."""

from orchestrator.config.schema import Config
from orchestrator.engine.losses import MEAN_FOR_A_SUM
from orchestrator.engine.probe import Behaviour
from orchestrator.events import Detail, Note, Warned
from orchestrator.formatting import abbreviated_list
from orchestrator.store.records import Plan

SET_THE_MICRO_BATCH = "For the same result on any number of workers, set training.micro_batch_size."


def micro_batch_causes(behaviour: Behaviour) -> list[str]:
    """Why another micro-batch size gives another result, and not only as another seed would."""
    causes = [MEAN_FOR_A_SUM] if behaviour.returns_a_mean else []
    if behaviour.mixes_rows:
        causes.append(
            "An example's loss depends on the other examples in its micro-batch, as with in-batch negatives or "
            "unmasked padding. It sees only those; a GlobalBatchTask would see the whole global batch."
        )
    if names := behaviour.batch_norms:
        causes.append(f"BatchNorm (the layer {abbreviated_list(names, 3)}) normalises each micro-batch by itself.")
    if behaviour.clips_in_backward:
        causes.append(
            "The backward pass clips or normalises gradients, so it acts on each micro-batch by itself. "
            "training.clip_grad_norm acts on the global batch."
        )
    return causes


def random_numbers(behaviour: Behaviour) -> str:
    return (
        f"Random numbers, such as dropout masks, are drawn for each micro-batch (by "
        f"{abbreviated_list(behaviour.random_parts, 3)}), so another size changes the result as another seed would."
    )


class Notices:
    """What the user should know about the task, each said once. The loop takes them."""

    def __init__(self, config: Config, plan: Plan) -> None:
        self._plan, self._is_auto = plan, config.training.fits_micro_batch
        self._is_reproducible = config.training.reproducible
        self._is_split = plan.micro_batch_size < max(plan.full_batch_sizes)
        self._has_named_buffers = False
        self._said: set[str] = set()
        self.waiting: list[Note] = []

    def note(self, *texts: str, first: bool = False) -> None:
        place = 0 if first else len(self.waiting)
        self.waiting[place:place] = map(Note, texts)

    def detail(self, text: str) -> None:
        self.waiting.append(Detail(text))

    def warn(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.waiting.append(Warned(f"Warning: {text}"))

    def tell_of(self, behaviour: Behaviour) -> None:
        """Warn where this run differs from a loop over whole global batches, and note where other workers would."""
        plan, advice = self._plan, f" {SET_THE_MICRO_BATCH}" if self._is_auto else ""
        size = f"A micro-batch has {plan.micro_batch_size:,} of a step's {max(plan.full_batch_sizes):,} examples."
        for cause in micro_batch_causes(behaviour):
            if cause == MEAN_FOR_A_SUM:
                self.warn(cause)
            elif self._is_split:
                self.warn(f"{cause} {size}{advice}")
            elif self._is_auto:
                (self.warn if behaviour.mixes_rows else self.detail)(f"{cause} More workers make it smaller.{advice}")
        if behaviour.random_parts and self._is_auto:
            (self.note if plan.workers > 1 else self.detail)(f"{random_numbers(behaviour)}{advice}")
        if behaviour.carried_state and self._is_split:
            self.warn(
                f"Each call of loss() changes {abbreviated_list(behaviour.carried_state)}, and each worker makes only "
                "its own calls. If training reads that, the result depends on the workers. Change it in after_step."
            )
        if behaviour.needs_pairs and 1 in plan.batching.step_sizes(plan.total_steps):
            self.warn(
                "An epoch's last batch has one example, on which BatchNorm will fail. Set training.drop_last to true, "
                "or change training.global_batch_size."
            )
        if behaviour.callbacks_error:
            self.warn(f"The task's callbacks() fails, so the run has no callbacks. {behaviour.callbacks_error}")
        if behaviour.evaluation_state and plan.workers > 1:
            self.note(
                f"Rank 0 evaluates alone, since each batch changes {abbreviated_list(behaviour.evaluation_state)}. For "
                "all workers to share that work, return the rows that metrics() needs in Loss.outputs."
            )

    def tell_of_written_buffers(self, names: list[str]) -> None:
        if self._is_reproducible and self._is_split and not self._has_named_buffers:
            self._has_named_buffers = True
            self.warn(
                f"The forward pass writes the buffer {abbreviated_list(names, 3)}. Every micro-batch starts from the "
                "step's values, and what they leave is averaged. A plain loop would pass it from one to the next."
            )
        elif not self._is_reproducible and (self._is_split or self._is_auto):
            (self.warn if self._is_split else self.detail)(
                f"The forward pass writes the buffer {abbreviated_list(names, 3)}. It does so for each micro-batch, "
                "and workers average their copies after each step. So the buffer, and the weights if training reads "
                "it, depend on the number of workers."
            )
