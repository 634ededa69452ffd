import pytest

from orchestrator import InputError, TrainingError
from orchestrator.events import Note, Replanned, Restarting
from orchestrator.launch.ray_backend.messages import Cancelled
from orchestrator.launch.ray_backend.restart_policy import NoRoom, RestartState, after_group

PLAN = object()
LOST, HANG = Restarting("worker lost", "rank 1"), Restarting("hang", "rank 2")


def outcome(*endings, max_failures=9, hang_seconds=10):
    """The messages after the last of these endings, each of which may come with a step, and the state then."""
    state = RestartState(max_failures, hang_seconds)
    for ending, step in (one if isinstance(one, tuple) else (one, 0) for one in endings):
        messages, state = after_group(state, ending, step, PLAN)
    return messages, state


@pytest.mark.parametrize("ending", [Cancelled(), InputError("bad"), TrainingError("the task raised")])
def test_an_error_or_a_stop_ends_the_job_and_is_never_retried(ending):
    assert outcome(ending) == ([ending], None)


def test_losses_and_hangs_share_one_allowance():
    assert outcome(LOST, HANG, max_failures=2)[1] is not None
    (error,), state = outcome(LOST, HANG, LOST, max_failures=2)
    assert state is None and isinstance(error, TrainingError)
    assert "rank 1" in str(error) and "resources.max_failures (2)" in str(error)


@pytest.mark.parametrize("cause", ["pre-emption", "more workers"])
def test_a_planned_restart_costs_no_allowance(cause):
    ending = Restarting(cause, "")
    assert outcome(*[ending] * 5, max_failures=0) == ([ending], RestartState(0, 10))


def test_running_out_of_memory_costs_no_allowance_and_sends_the_smaller_plan():
    ending = Restarting("out of memory", "")
    assert outcome(ending, max_failures=0) == ([ending, Replanned(PLAN)], RestartState(0, 10))


def test_room_that_has_gone_is_counted_again_without_a_word():
    assert outcome(NoRoom(), max_failures=0) == ([], RestartState(0, 10))


@pytest.mark.parametrize(
    ("steps", "seconds"), [((5,), 10), ((5, 6), 10), ((5, 5), 20), ((5, 5, 5), 40), ((5, 6, 5), 10), ((0, 0), 20)]
)
def test_the_watchdog_waits_twice_as_long_after_each_hang_at_the_same_step(steps, seconds):
    messages, state = outcome(*((HANG, step) for step in steps))
    assert state.hang_seconds == seconds
    assert [type(message) for message in messages] == ([Restarting, Note] if seconds > 10 else [Restarting])


def test_a_loss_between_two_hangs_does_not_hide_that_they_are_at_the_same_step():
    assert outcome((HANG, 5), (LOST, 3), (HANG, 5))[1].hang_seconds == 20
