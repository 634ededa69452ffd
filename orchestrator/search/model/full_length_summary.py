"""The answer of a search whose trials were whole runs, in words."""

import math
from statistics import fmean, stdev

from orchestrator.config.schema import Config
from orchestrator.formatting import counted, measured, table
from orchestrator.search.model.full_length import FullLength, Verdict
from orchestrator.search.model.results import Gain
from orchestrator.search.model.summary import GO_ON, Words, what_to_use
from orchestrator.store.records import Plan

_WORTH_MENTIONING = 0.003  # of the value


def words_of(config: Config, plan: Plan, planner: FullLength) -> Words:
    verdict = planner.verdict()
    use = what_to_use(plan, verdict.chosen.size, verdict.chosen.lr)
    problem, remark = _about_the_length(config, planner)
    notes, caveats = [*remark, *_notes(config, plan, planner, verdict)], [*problem, *_caveats(config, planner, verdict)]
    answer = [f"{use}.", _gain(config, planner, verdict), *_as_good(planner, verdict)]
    return Words(answer, _table(config, planner, verdict), notes, caveats)


def _as_good(planner: FullLength, verdict: Verdict) -> list[str]:
    """How exactly the trials tell the learning rate."""
    runs = planner.results[verdict.chosen]
    gains = {point.lr: Gain.of(runs, over=planner.results[point]) for point in planner.at(verdict.chosen.size)}
    near = [lr for lr, gain in gains.items() if not gain.is_beyond_noise]
    if len(near) < 2 or verdict.chosen == planner.own:
        return []
    return [f"The trials cannot tell learning rates from {near[0]:.3g} to {near[-1]:.3g} apart."]


def _gain(config: Config, planner: FullLength, verdict: Verdict) -> str:
    monitor, noise = config.evaluation.monitor, verdict.noise
    own, other = (measured(config.evaluation.sign * mean, noise) for mean in verdict.means)
    runs = f"{counted(len(verdict.own_runs), 'run')} of each"
    basis = f"(noise {float(f'{noise:.1g}'):g}, {runs})" if noise else f"({runs})"
    if verdict.gain is None:
        return f"It gives {monitor} {own}, and no other trial gave a value."
    if verdict.chosen == planner.own and verdict.gain.is_beyond_noise:
        return f"It gives {monitor} {own}. A smaller batch gave {other}, too little a gain for its steps {basis}."
    if verdict.chosen == planner.own and verdict.gain.value > 0:
        return f"Its {monitor} of {own} is within the noise of the best other, {other} {basis}."
    if verdict.chosen == planner.own:
        second = "about the same" if other == own else other
        return f"Nothing did better than its {monitor} of {own}: the best other gave {second} {basis}."
    if math.isfinite(verdict.means[0]):
        return f"It gives {monitor} {other}, against {own} for the config's {basis}."
    return f"It gives {monitor} {other}, where the config's own run diverges or fails."


def _table(config: Config, planner: FullLength, verdict: Verdict) -> list[str]:
    rows, roles = [], {"recommended": verdict.chosen, "the config's": planner.own}
    for point in planner.ranked():
        values = [config.evaluation.sign * run.value for run in planner.results[point]]
        if not math.isfinite(mean := fmean(values)):
            cell = "-"
        else:  # a large gain has a large noise, which would hide how the good ones differ
            cell = measured(mean, min(verdict.noise, abs(mean) / 100))
            cell += f" ± {stdev(values):.2g}" if len(values) > 1 else ""
        role = ", ".join(role for role, holder in roles.items() if holder == point)
        rows.append([f"{point.size:,}", f"{point.lr:.3g}", cell, role])
    return table(["batch", "learning rate", config.evaluation.monitor, ""], rows)


def _about_the_length(config: Config, planner: FullLength) -> tuple[list[str], list[str]]:
    """What is wrong with the run's length, or else a remark on it."""
    chosen, monitor, sign = planner.verdict().chosen, config.evaluation.monitor, config.evaluation.sign
    runs, whole = planner.runs(chosen), planner.value(chosen)
    if planner.stops_early():
        return [], []
    if planner.overfits():
        at, final = fmean(run.best_at for run in runs), fmean(run.final_value for run in runs)
        worse = measured(sign * final, abs(final - whole) / 2)
        return [
            f"The run is too long for its data: {monitor} is best after {at:.0%} of it, and {worse} at its end. "
            "Shorten training.duration, or set evaluation.early_stopping."
        ], []
    if (gain := planner.gain_over_half_the_length()) is None or not math.isfinite(gain.value):
        return [], []
    half = f"half its length gives {monitor} {measured(sign * (whole + gain.value), gain.noise)}"
    if gain.value <= _WORTH_MENTIONING * abs(whole):
        return [], [f"The run is longer than it needs to be: {half}, which is as good."]
    if gain.value > 2 * gain.noise:
        return [f"The run is too short for its data: {half}, so a longer training.duration should help."], []
    return [], [f"The run's length seems right: {half}, which is worse, but not clearly."]


def _notes(config: Config, plan: Plan, planner: FullLength, verdict: Verdict) -> list[str]:
    notes = []
    if len(config.tune.repeats) > 1:
        notes.append(f"The table has the mean of {len(verdict.own_runs)} runs, ± their standard deviation.")
    elif len(verdict.own_runs) > 1:
        notes.append("The table has the config's seed alone. The answer also counts the other seeds.")
    is_settled = not planner.is_cut_short and planner.is_bracketed(planner.size)
    if is_settled and len(planner.sizes) == 1 and not config.tune.batch_sizes and planner.half_and_twice(planner.size):
        notes.append(f"No other batch size was tried. {'The stages were kept.' if plan.stages else GO_ON}")
    return notes


def _caveats(config: Config, planner: FullLength, verdict: Verdict) -> list[str]:
    notes = []
    if verdict.is_luck:
        notes.append("The config's own run did about as well, but by luck: the learning rates beside it did far worse.")
    if verdict.gain and not verdict.noise and math.isfinite(verdict.gain.value) and len(verdict.own_runs) == 1:
        notes.append("The noise could not be measured. To do so, set tune.repeat to {training.seed: [0, 1, 2]}.")
    if planner.is_flat(planner.ranked()):
        monitor = config.evaluation.monitor
        notes.append(f"Every trial gave the same {monitor}. Check that the model learns, and that {monitor} shows it.")
    if planner.is_cut_short:
        notes.append(f"The budget ran out first, so there may be better settings. {GO_ON}")
    elif not planner.is_bracketed(planner.size):
        notes.append("The best learning rate is the highest or lowest that was tried.")
    return notes
