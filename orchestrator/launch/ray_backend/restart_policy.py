"""The restart policy: what follows the end of a group of workers, as a pure function."""

from dataclasses import dataclass, replace

from orchestrator.errors import Failure, TrainingError
from orchestrator.events import Note, Replanned, Restarting
from orchestrator.launch.ray_backend.messages import Cancelled
from orchestrator.store.records import Plan, Result

_FAILURES = ("worker lost", "hang")
_WAITING_LONGER = "It hung at the same place before, and may only be slow. The watchdog now waits twice as long."


class NoRoom:
    """The room that was counted had gone by the time that the workers were to take it."""


GroupEnding = Result | Failure | Cancelled | Restarting | NoRoom


@dataclass(frozen=True)
class RestartState:
    """What the policy remembers from one group to the next."""

    max_failures: int
    hang_seconds: float | None
    failures: int = 0
    hung_at_step: int | None = None


def after_group(
    state: RestartState, ending: GroupEnding, step: int, plan: Plan
) -> tuple[list[object], RestartState | None]:
    """The messages for the driver, and the state for the next group, or None if the job is over.

    `step` is the last that any rank began, and `plan` is the one to go on with.
    """
    if isinstance(ending, NoRoom):
        return [], state
    if not isinstance(ending, Restarting):
        return [ending], None
    if ending.cause in _FAILURES:
        state = replace(state, failures=state.failures + 1)
    if state.failures > state.max_failures:
        allowance = f"resources.max_failures ({state.max_failures}) allows no more restarts."
        return [TrainingError(f"{ending.detail}\n{allowance}")], None
    if ending.cause == "out of memory":
        return [ending, Replanned(plan)], state
    if ending.cause == "hang" and state.hang_seconds and state.hung_at_step == step:
        return [ending, Note(_WAITING_LONGER)], replace(state, hang_seconds=2 * state.hang_seconds)
    return [ending], replace(state, hung_at_step=step) if ending.cause == "hang" else state
