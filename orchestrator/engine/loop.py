"""The training loop.

Every `if` below tests the step number or a value that was reduced over all ranks, so no rank can take a
branch alone, and none waits for another that has left.
"""

import math
from dataclasses import replace

from orchestrator.engine.callbacks import TrainingRun, with_step
from orchestrator.engine.non_finite import NonFiniteGuard
from orchestrator.engine.step_stats import NO_FLAGS, StepResultQueue, StopMonitor
from orchestrator.planning.task_settings import check_monitor
from orchestrator.store.records import Baseline, Result
from orchestrator.tasks.builtin import traits_of


def fit(run: TrainingRun) -> Result:
    """Train from `run.state` to the end of the schedule, or until something asks to stop."""
    module, schedule, plan = run.module, run.schedule, run.plan
    monitor = StopMonitor(run.config, module.task, run.driver, run.state.seconds)
    results, guard = StepResultQueue(run.world.may_wait), NonFiniteGuard(run)
    stops_at = math.inf

    for step in range(run.state.step + 1, plan.total_steps + 1):
        if run.state.stopped_because:
            break
        factor, is_logged = schedule.lr.factor(step), schedule.logs_at(step)
        results.add(step, module.step(schedule.batching.step(step), factor, monitor.flags, is_logged))
        run.report_notices()
        evaluates, saves, flags = schedule.evaluates_at(step), schedule.saves_at(step), NO_FLAGS
        for result in results.take(wait=evaluates or saves):
            if failure := guard.check_step(result):
                run.update(step=result.step - 1, seconds=monitor.seconds)
                return run.result("failed", failure)
            for callback in run.callbacks:
                callback.on_step_end(run, result)
            flags = flags.joined(result.flags)
            if result.flags.task_stops:
                stops_at = min(stops_at, result.step + results.lag)
        is_due = evaluates or saves or step >= stops_at
        if not (is_due or any(flags)):
            continue

        reason = "the time limit was reached" if flags.out_of_time else module.stop_reason()
        if reason and run.config.training.reproducible and not is_due:
            continue  # or a clock or a signal would bring the task's stop a step forward
        run.update(step=step, seconds=monitor.seconds, stopped_because=reason)
        if failure := guard.check_weights(step):
            return run.result("failed", failure)
        if evaluates or (reason and plan.validation_examples):
            _evaluate(run, [] if reason else schedule.sets_left_out(step))
        if saves or flags.save or flags.interrupt or run.state.stopped_because:
            _checkpoint(run)
            monitor.note_save()
        if flags.interrupt and step < plan.total_steps and not run.state.stopped_because:
            return run.result("interrupted", "a signal asked it to stop")
    return _finish(run)


def _evaluate(run: TrainingRun, left_out: list[str]) -> None:
    metrics, monitor = run.module.evaluate("validation", left_out), run.config.evaluation.monitor
    if not any(monitor.startswith(f"val_{name}_") for name in left_out):
        check_monitor(monitor, list(metrics))
    run.update(stopped_because=run.state.stopped_because or run.module.stop_reason())
    with run.saving():
        for callback in run.callbacks:
            callback.on_evaluation_end(run, metrics)


def _checkpoint(run: TrainingRun) -> None:
    with run.saving():
        run.module.call_hook("on_checkpoint")
        for callback in run.callbacks:
            callback.on_checkpoint(run)


def _finish(run: TrainingRun) -> Result:
    test, module = None, run.module
    if run.plan.test_examples or module.hooks.callbacks:
        with module.as_evaluated():
            for callback in run.callbacks:
                callback.on_test_start(run)
            step = run.best_step or run.state.step
            test = with_step(step, module.evaluate("test", of_step=step)) if run.plan.test_examples else None
            module.call_hook("on_train_end")
        run.report_notices()
    # With no finite validation value to go by, the last weights are the run's model.
    latest = run.state.latest or {"step": run.state.step}
    run.update(latest=latest, best=run.state.best or latest)
    for callback in run.callbacks:
        callback.on_train_end(run)
    if run.state.step == run.plan.total_steps:
        result = run.result("completed", f"{run.config.training.duration:,} done")
    else:
        result = run.result("early_stopped", str(run.state.stopped_because))
    return replace(result, test=test, baseline=_baseline(run))


def _baseline(run: TrainingRun) -> Baseline | None:
    if not (run.plan.validation_examples and (trivial := traits_of(run.module.task).baseline())):
        return None
    metrics = {f"val_{name}": value if math.isfinite(value) else None for name, value in trivial.metrics.items()}
    return Baseline(trivial.predicts, metrics)
