"""The answer of a search for a batch size, in numbers and in words, and the words that introduce it."""

import math
from dataclasses import dataclass

from orchestrator.config.schema import Config
from orchestrator.formatting import counted, labelled, table, wrapped
from orchestrator.search.curves import CriticalFit, best_value, exponent, fit_critical
from orchestrator.search.driver import Budget, amount_of_work
from orchestrator.search.speed.sweep import Design, Sweep
from orchestrator.search.timing import Timing, workers_advice, workers_worth_using
from orchestrator.store.records import Plan
from orchestrator.store.trials import BatchSizeRow

NEARLY_AS_CHEAP = 1.2

_EARLY_FRACTION = 0.05
_FEW_STEPS = 10
_EARLY = (
    "The target lies early in the run, and an early target understates the critical batch size, which grows as the "
    "loss falls. Take the answer as a lower bound: search again from a checkpoint with tune.start_from, and grow "
    "the batch in stages."
)


@dataclass(frozen=True)
class Answer:
    rows: list[BatchSizeRow]
    fit: CriticalFit
    exponent: float | None
    cheapest: BatchSizeRow | None = None
    fastest: BatchSizeRow | None = None
    recommended: BatchSizeRow | None = None
    useful_workers: int | None = None

    @property
    def reached(self) -> list[BatchSizeRow]:
        return [row for row in self.rows if row.steps_to_target]


def answer_of(config: Config, sweep: Sweep, timings: dict[int, Timing]) -> Answer:
    """The answer, from the sizes that reached the target."""
    rows, won = [_row(sweep, size, timings.get(size)) for size in sweep.sizes], sweep.winners()
    # An epoch's last batch is short, so the mean batch is a little smaller than the size.
    batchings = [sweep.design.batching(one.size) for one, _ in won]
    fit = fit_critical([b.train_examples / b.steps_per_epoch for b in batchings], [steps for _, steps in won])
    power = exponent([one.size for one, _ in won], [one.lr for one, _ in won])
    if not (reached := [row for row in rows if row.steps_to_target]):
        return Answer(rows, fit, power)

    cheapest = min(reached, key=cost)
    recommended = [row for row in reached if cost(row) <= NEARLY_AS_CHEAP * cost(cheapest)][-1]
    fastest = min((row for row in reached if row.seconds_per_step), key=seconds, default=None)
    workers = workers_worth_using(config, recommended.global_batch_size, timings)
    return Answer(rows, fit, power, cheapest, fastest, recommended, workers)


def cost(row: BatchSizeRow) -> int:
    return row.examples_to_target or 0


def seconds(row: BatchSizeRow) -> float:
    return (row.steps_to_target or 0) * (row.seconds_per_step or 0)


def _row(sweep: Sweep, size: int, timing: Timing | None) -> BatchSizeRow:
    tried, best = sweep.at(size), sweep.best(size)
    rates = [one.lr for one in tried if one.ending.status not in ("failed", "stopped")]
    steps = round(taken) if (taken := sweep.steps(best)) else None
    return BatchSizeRow(
        global_batch_size=size,
        lr=best.lr if best else None,
        steps_to_target=steps,
        examples_to_target=sweep.design.batching(size).examples_after(steps) if steps else None,
        seconds_per_step=timing.seconds if timing else None,
        trials=len(tried),
        is_rate_bracketed=best is not None and bool(rates) and rates[0] < best.lr < rates[-1],
    )


def introduction(config: Config, plan: Plan, design: Design, budget: Budget, where: str) -> list[str]:
    monitor, target, pilot = config.evaluation.monitor, config.tune.target, amount_of_work(design.pilot_examples, plan)
    sizes = ", ".join(f"{size:,}" for size in design.sizes)
    tokens = f", of {plan.tokens_per_example:,} tokens each" if plan.tokens_per_example else ""
    more = " More may be added, to bracket the critical size." if design.may_add_sizes else ""
    warmup = f" after a warm-up of {counted(design.warmup_examples, 'example')}" if design.warmup_examples else ""
    found = f"A {monitor} that the best of a few first trials passes on its way. Each is {pilot}."
    constant = f"Each is constant{warmup}."
    part = f"It is measured on {design.validation_examples:,} of the validation examples."
    cut = design.validation_examples < plan.validation_examples
    start = f"The checkpoint of {config.tune.start_from}, after {amount_of_work(design.start_examples, plan)}."
    lines = labelled(
        {
            "Batch sizes": [f"{sizes} examples{tokens}.{more}"],
            "Learning rate": [
                f"Around {design.lr:.3g} at batch {design.reference:,}, then as the others predict.",
                constant,
            ],
            "Target": [
                found if target is None else f"{monitor} {target:g}, within at most {pilot}.",
                *([part] if cut else []),
            ],
            "Start": [start] if design.start_examples else [],
            "Cost": [f"At most {budget.in_words(plan)}.", where],
        }
    )
    is_early = target is None and design.start_examples + design.pilot_examples < _EARLY_FRACTION * plan.total_examples
    return lines + (wrapped([f"Warning: {_EARLY}"]) if is_early else [])


def results_table(config: Config, plan: Plan, sweep: Sweep, answer: Answer) -> list[str]:
    """The lines of a table with a row for each batch size, or none if no trial reached the target."""
    if answer.recommended is None or answer.cheapest is None or sweep.target is None:
        return []
    unit, each = ("tokens", plan.tokens_per_example) if plan.tokens_per_example else ("examples", 1)
    header = ["batch", "learning rate", "steps", unit, "cost", "ms/step", "seconds", ""]
    rows = [_cells(row, answer, each) for row in answer.rows]
    return ["", f"To reach {config.evaluation.monitor} {sweep.sign * sweep.target:.10g}:", *table(header, rows)]


def recommendation(plan: Plan, answer: Answer) -> tuple[int, float] | None:
    """The batch size and the learning rate to use. The trials are too far apart to tell a third digit."""
    if (row := answer.recommended) is None or not row.lr:
        return None
    return row.global_batch_size, plan.lr if math.isclose(row.lr, plan.lr, rel_tol=0.05) else float(f"{row.lr:.2g}")


def is_config_kept(plan: Plan, chosen: tuple[int, float] | None) -> bool:
    return chosen == (plan.full_batch_size, plan.lr) and not plan.stages


def advice(config: Config, plan: Plan, sweep: Sweep, answer: Answer) -> list[str]:
    if (chosen := recommendation(plan, answer)) is None:
        return [_nothing_reached(config, sweep)]
    why = f"It is the largest batch that needs at most {NEARLY_AS_CHEAP - 1:.0%} more data than the cheapest."
    use = "Keep the config's" if is_config_kept(plan, chosen) else "Use"
    return [f"{use} global batch {chosen[0]:,} with learning rate {chosen[1]:.3g}.", why]


def findings(plan: Plan, sweep: Sweep, answer: Answer) -> list[str]:
    """What else the search has measured."""
    if answer.cheapest is None:
        return []
    cheapest, workers = answer.cheapest, counted(plan.workers, "worker")
    sentences = [f"The cheapest batch is {cheapest.global_batch_size:,}."]
    if answer.fastest:
        sentences[0] += f" The fastest on {workers} is {answer.fastest.global_batch_size:,}."
    sentences += workers_advice(plan, answer.useful_workers)
    sentences.append(_critical(answer))
    if answer.exponent is not None:
        rule = f"the usual rule for this optimizer has {sweep.design.exponent:g}"
        sentences.append(f"The best learning rate scales with the batch to the power {answer.exponent:z.1f}; {rule}.")
    return sentences


def _cells(row: BatchSizeRow, answer: Answer, tokens_each: int) -> list[str]:
    size = f"{row.global_batch_size:,}"
    if not row.steps_to_target or answer.cheapest is None:
        return [size, *["-"] * 6, "missed the target" if row.trials else "not tried"]
    roles = {"cheapest": answer.cheapest, "fastest": answer.fastest, "recommended": answer.recommended}
    times = [f"{1000 * row.seconds_per_step:,.1f}", f"{seconds(row):,.2f}"] if row.seconds_per_step else ["-", "-"]
    return [
        size,
        f"{row.lr:.2g}",
        f"{row.steps_to_target:,}",
        f"{cost(row) * tokens_each:,}",
        f"{cost(row) / cost(answer.cheapest):.2f}",
        *times,
        ", ".join(role for role, holder in roles.items() if holder is row),
    ]


def _two_digits(size: float) -> float:
    return max(float(f"{size:.2g}"), 1)


def _critical(answer: Answer) -> str:
    fit, sizes = answer.fit, [row.global_batch_size for row in answer.reached]
    if len(sizes) < 3:
        return "The critical batch size cannot be estimated: that needs three sizes that reach the target."
    if fit.low is None and fit.high is None:
        return "The trials scatter too much to tell the critical batch size. Try a harder tune.target or more sizes."
    low, high = (None if bound is None else f"{_two_digits(bound):,.0f}" for bound in (fit.low, fit.high))
    interval = f"{low} to {high}" if low and high else f"above {low}" if low else f"below {high}"
    is_bracketed = fit.size is not None and sizes[0] <= fit.size <= sizes[-1]
    if fit.size is None or not (is_bracketed or (low and high)):
        found = f"Of the critical batch size, these trials can tell only that it is {interval}."
    else:
        found = f"The critical batch size is about {_two_digits(fit.size):,.0f} (90% interval: {interval})."
    if is_bracketed:
        return f"{found} There, a run takes twice the fewest steps and twice the fewest examples."
    is_above = fit.size > sizes[-1] if fit.size is not None else fit.low is not None
    harder = ", and set a harder tune.target if the largest took only a few steps" if is_above else ""
    advice = f"add {'larger' if is_above else 'smaller'} tune.batch_sizes{harder}"
    return f"{found} The sizes tried do not bracket it: {advice}."


def caveats_of(plan: Plan, sweep: Sweep, answer: Answer) -> list[str]:
    if answer.recommended is None:
        return []
    caveats = []
    if sweep.unaffordable:
        caveats.append("The budget ran out first. Run this again with a larger tune.budget to continue.")
    elif answer.fastest is None:
        caveats.append("No step was timed. Run this again, with a larger tune.budget if it is used up.")
    if open_ended := [f"{row.global_batch_size:,}" for row in answer.reached if not row.is_rate_bracketed]:
        caveats.append(f"At batch {', '.join(open_ended)} the best learning rate is the highest or lowest tried.")
    if answer.recommended and (answer.recommended.steps_to_target or 0) < _FEW_STEPS:
        caveats.append("The target is reached within a few steps, which says little. Try a harder tune.target.")
    if failed := [one for one in sweep.tried if one.ending.status == "failed"]:
        caveats.append(f"{counted(len(failed), 'trial')} ended in an error and counted as a miss; see search/tune.log.")
    if answer.cheapest and sweep.design.start_examples + cost(answer.cheapest) < _EARLY_FRACTION * plan.total_examples:
        caveats.append(_EARLY)
    if sweep.design.start_examples:
        caveats.append(
            f"This holds from {sweep.design.start_examples:,} examples on. Earlier, a smaller batch is cheaper."
        )
    return caveats


def _nothing_reached(config: Config, sweep: Sweep) -> str:
    closest = min((best_value(one.curve) for one in sweep.tried), default=math.inf)
    if not sweep.tried:
        return "No trial fitted into tune.budget. Raise it."
    if closest == math.inf:
        return "Every trial diverged, or was cut short. Check the data and the loss, or lower optimizer.lr."
    return (
        f"No trial reached the target, so there is no recommendation. The best {config.evaluation.monitor} was "
        f"{sweep.sign * closest:.4g}. Search again with --restart and an easier tune.target, or a larger tune.budget."
    )
