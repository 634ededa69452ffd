"""The answer of a search that predicts a long run, in words."""

import math
from dataclasses import astuple

from orchestrator.config.schema import Config
from orchestrator.formatting import abbreviated_list, measured, table
from orchestrator.search.model.forecast import NEARLY_FREE, Forecast, repeats_its_data
from orchestrator.search.model.horizons import Horizons
from orchestrator.search.model.results import rounded
from orchestrator.search.model.summary import GO_ON, Words, budget_to_try_it_whole, what_to_use
from orchestrator.search.timing import workers_advice
from orchestrator.store.records import Plan


def words_of(config: Config, plan: Plan, planner: Horizons, found: Forecast, workers: int | None) -> Words:
    use = what_to_use(plan, found.size, found.lr)
    if lr := found.best_lr:
        interval = f"90% interval of the best: {rounded(lr.low):g} to {rounded(lr.high):g}"
        answer = [f"{use} ({interval}).", _gain(config, planner, found)]
    else:
        answer = [f"{use}.", f"The trials do not support an extrapolation: {found.doubt_of_lr}."]
    notes = [*_about_the_rate(plan, found), *_about_the_batch(found), *workers_advice(plan, workers)]
    caveats = _about_the_value(config, found)
    if found.untried_sizes:
        caveats.append(f"Batch {abbreviated_list(found.untried_sizes)} was left out: the trials are too short for it.")
    if planner.is_cut_short:
        caveats.append(f"The budget ran out first. {GO_ON}")
    elif not (found.best_lr and found.value and found.critical_size):
        longer = "a larger tune.budget gives longer trials, and " if planner.may_be_longer else ""
        caveats.append(
            f"With --restart, {longer}a tune.budget of {budget_to_try_it_whole(config)} tries the run itself."
        )
    return Words(answer, _table(config, plan, found), notes, caveats)


def _gain(config: Config, planner: Horizons, found: Forecast) -> str:
    own, stand_in, monitor = planner.own, planner.stand_in, config.evaluation.monitor
    if found.size < own.size and (critical := found.critical_size):
        saved = 5 * round(20 * (own.size - found.size) / (critical.value + own.size))
        return (
            f"It should need about {saved}% less data than the config's batch of {own.size:,} for the same {monitor}."
        )
    if found.size > own.size and own.size in planner.horizons[-1].sizes:
        return f"In the longest trials, it gave a clearly better {monitor} than the config's batch of {own.size:,}."
    if found.size != own.size:
        return f"The gain over the config's batch of {own.size:,}, which was not tried, is not known."
    if found.lr == own.lr:
        return "The predicted best is too near to it to promise a gain."
    if stand_in is None or stand_in not in planner.results:
        return f"The gain over the config's {own.lr:.3g} was not measured."
    best, poor = min(map(planner.value, planner.at(stand_in.examples, stand_in.size))), planner.value(stand_in)
    off = f"as far off as the config's {own.lr:.3g}"
    if not math.isfinite(poor):
        return f"In the longest trials, a learning rate {off} diverges."
    if poor - best <= 2 * found.noise:
        return f"The gain may be small: in the longest trials, a learning rate {off} did as well."
    good, bad = (measured(config.evaluation.sign * value, found.noise) for value in (best, poor))
    return f"In the longest trials the best learning rate gave {monitor} {good}, and one {off} gave {bad}."


def _about_the_value(config: Config, found: Forecast) -> list[str]:
    monitor, sign = config.evaluation.monitor, config.evaluation.sign
    if found.value:
        value = found.value.times(sign)
        middle, low, high = (measured(figure, (value.high - value.low) / 4) for figure in astuple(value))
        return [f"Expect {monitor} {middle} at the end of the run (90% interval: {low} to {high})."]
    best = measured(sign * min(row.value for row in found.rows), found.noise)
    reason = f"The final {monitor} cannot be predicted: {found.doubt_of_value}. The best trial reached {best}."
    return [reason] if found.doubt_of_value else []


def _about_the_rate(plan: Plan, found: Forecast) -> list[str]:
    if not (found.best_lr and (law := found.rate_law)):
        return []
    trend = f"The best learning rate scales with the run's length to the power {law.by_length:z.1f}"
    if law.is_capped:
        trend = (
            "The trials did best just below a learning rate that diverges. A longer run does best further below it, "
            "but they cannot show how far: the answer assumes that it falls with the square root of the length"
        )
    elif len({row.global_batch_size for row in law.rows}) > 1:
        trend += f", and with the batch size to the power {law.by_size:z.1f}"
    if repeats_its_data(plan.total_examples / plan.train_examples):
        trend += ". Over many epochs it often falls faster than predicted, so prefer a lower one"
    return [f"{trend}."]


def _about_the_batch(found: Forecast) -> list[str]:
    if not (critical := found.critical_size):
        why, last = found.doubt_of_critical_size, found.rows[-1].critical_batch_size
        bound = f" In the longest trials it is about {_size(last)}, and it grows with the length." if last else ""
        return [f"The run's critical batch size cannot be predicted: {why}.{bound}"] if why else []
    sizes = critical.value, critical.low, critical.high, NEARLY_FREE * critical.value
    middle, low, high, free = map(_size, sizes)
    return [
        f"The run's critical batch size is about {middle} (90% interval: {low} to {high}). A batch of {free} needs "
        f"about {NEARLY_FREE:.0%} more data than a very small one."
    ]


def _size(estimate: float) -> str:
    return f"{max(rounded(estimate), 1):,.0f}"


def _table(config: Config, plan: Plan, found: Forecast) -> list[str]:
    unit, each = ("tokens", plan.tokens_per_example) if plan.tokens_per_example else ("examples", 1)
    rows = [
        [
            f"{row.examples * each:,}",
            f"{row.global_batch_size:,}",
            f"{rounded(row.lr):g}",
            measured(config.evaluation.sign * row.value, found.noise),
            "" if row.is_rate_bracketed else "the highest or lowest tried",
        ]
        for row in found.rows
    ]
    return table([unit, "batch", "best learning rate", config.evaluation.monitor, ""], rows)
