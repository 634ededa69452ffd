"""The training loop. Ray's workers, `--in-process` and a search's trials all run it.

Every `if` below tests the step number or a value that was reduced over all ranks, so no rank can take a
branch alone, and none waits for another that has left.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial

from orchestrator.config.schema import Config
from orchestrator.engine.distributed import DriverLink, World
from orchestrator.engine.journal import Journal
from orchestrator.engine.non_finite import NonFiniteGuard
from orchestrator.engine.precision import allowing_tf32
from orchestrator.engine.step_stats import Outcomes, Voter, Votes
from orchestrator.engine.stopping import as_figures, scored
from orchestrator.engine.train_module import TrainModule
from orchestrator.planning.schedule import Schedule
from orchestrator.planning.task_info import check_monitor
from orchestrator.store.records import Plan, Result, State, Status, result_of
from orchestrator.tasks.loading import LoadedTask

Score = Callable[[State, dict[str, float]], State]


def fit(
    task: LoadedTask,
    config: Config,
    plan: Plan,
    world: World,
    host: DriverLink,
    timetable_class: type[Schedule] = Schedule,
    journal_class: Callable[..., Journal] = Journal,
    score: Score | None = None,
) -> Result:
    """The last three let a search's trial evaluate when it likes, keep nothing, and stop by rules of its own."""
    replica, timetable = TrainModule(task, config, plan, world), timetable_class(config, plan)
    score = score or partial(scored, config=config.evaluation)
    journal = journal_class(replica, config, plan, timetable, world, host)

    with closing(replica), journal, world.heartbeat, allowing_tf32(config.training.tf32):
        state = journal.resume()
        voter, outcomes = Voter(config, task.task, host, state.seconds), Outcomes(world.may_wait)
        bad_numbers = NonFiniteGuard(replica, config, plan, world, host)

        for step in range(state.step + 1, plan.total_steps + 1):
            if state.stopped_because:
                break
            outcomes.add(step, *replica.step(timetable.batching.step(step), timetable.rate.factor(step), voter.cast))
            evaluates, saves = timetable.evaluates_at(step), timetable.saves_at(step)

            votes = Votes()
            for outcome in outcomes.take(wait=evaluates or saves):
                state = bad_numbers.counted(state, outcome)
                if outcome.not_finite and (failure := bad_numbers.reason_to_end(state, outcome)):
                    state = replace(state, step=outcome.step - 1, seconds=voter.seconds)
                    return result_of("failed", failure, state, plan, config.output)
                journal.stepped(outcome)
                votes = votes.joined(outcome.votes)
            if not (evaluates or saves or any(votes)):
                continue

            reason = "the time limit was reached" if votes.out_of_time else replica.stop_reason()
            state = replace(state, step=step, seconds=voter.seconds, stopped_because=reason)
            if failure := bad_numbers.overflow(step):
                return result_of("failed", failure, state, plan, config.output)
            if evaluates or (reason and plan.validation_examples):
                measured = replica.evaluate("validation")
                check_monitor(config.evaluation.monitor, list(measured))
                state = score(replace(state, stopped_because=reason or replica.stop_reason()), measured)
                journal.evaluated(state, measured)
            if saves or votes.save or votes.interrupt or state.stopped_because:
                journal.save(state)
                voter.note_save()
            if votes.interrupt and step < plan.total_steps and not state.stopped_because:
                return result_of("interrupted", "a signal asked it to stop", state, plan, config.output)

        test = None
        if plan.test_examples:
            journal.load_best()
            test = as_figures(int((state.best or {}).get("step") or state.step), replica.evaluate("test"))
        return replace(_finished(journal.with_usage(state), config, plan), test=test)


def _finished(state: State, config: Config, plan: Plan) -> Result:
    status: Status = "completed" if state.step == plan.total_steps else "early_stopped"
    reason = f"{config.training.duration:,} done" if status == "completed" else str(state.stopped_because)
    # With no finite validation value to go by, the last weights are the run's model.
    latest = state.latest or {"step": state.step}
    return result_of(status, reason, replace(state, latest=latest, best=state.best or latest), plan, config.output)
