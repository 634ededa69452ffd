"""The words of a search for the best model: what it will try, and the frame of its answer."""

import math
from dataclasses import dataclass, field

from orchestrator.config.schema import Config
from orchestrator.formatting import counted, labelled, wrapped
from orchestrator.search.driver import Budget, SearchDriver, amount_of_work
from orchestrator.search.model.full_length import USUAL_RUNS
from orchestrator.search.model.horizons import Horizons
from orchestrator.search.model.planner import Planner
from orchestrator.search.model.rounds import RoundRunner
from orchestrator.search.whole_runs import repeats_in_words
from orchestrator.store.records import Plan

GO_ON = "Run this again with a larger tune.budget to continue."


@dataclass(frozen=True)
class Words:
    answer: list[str]
    """What to use, and what it gains."""
    table: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Further findings, for the log."""
    caveats: list[str] = field(default_factory=list)
    """What the user should know before acting on the answer."""


def introduction(driver: SearchDriver, plan: Plan, budget: Budget, planner: Planner, runner: RoundRunner) -> list[str]:
    monitor, sample = driver.config.evaluation.monitor, runner.validation_examples or plan.validation_examples
    if isinstance(planner, Horizons):
        lengths = [f"{amount_of_work(one.examples, plan)}, at batch {_sizes(one.sizes)}" for one in planner.horizons]
        trials = [f"The run is too long to try, so it is predicted from shorter ones: {'; '.join(lengths)}."]
    else:
        trials = ["Whole runs: the config's own, other learning rates, and then other batch sizes and seeds."]
    if sample < plan.validation_examples:
        trials.append(f"They are scored on {sample:,} of the validation examples.")
    ahead = ["Idle devices start likely trials early."] if runner.spare_examples else []
    if runner.spare_examples == math.inf:
        ahead.append("Those are extra, unless you set tune.budget, and do not change the answer.")
    return labelled(
        {
            "Goal": [f"The best {monitor} from a run of {driver.config.training.duration:,}."],
            "Trials": trials,
            "Repeats": repeats_in_words(driver.config),
            "Cost": [f"At most {budget.in_words(plan)}.", driver.where, *ahead],
        }
    )


def lines(driver: SearchDriver, words: Words, is_config_kept: bool | None) -> list[str]:
    """`is_config_kept` is None where there is no answer."""
    command = [] if is_config_kept is None else [driver.command_to_train(is_config_kept)]
    return driver.summarize([*words.table, *wrapped(words.notes)], words.caveats, [*words.answer, *command])


def no_answer(driver: SearchDriver, planner: Planner) -> Words:
    if planner.is_cut_short and (not planner.results or any(map(math.isfinite, map(planner.value, planner.results)))):
        return Words([f"The budget ran out before there was an answer. {GO_ON}"])
    lowest, monitor = min(point.lr for point in planner.results), driver.config.evaluation.monitor
    return Words([f"No trial gave a finite {monitor}, even at learning rate {lowest:g}. Check the data and the loss."])


def caveats(driver: SearchDriver) -> list[str]:
    failed = sum(bool(trial.ending and trial.ending.status == "failed") for trial in driver.state.trials)
    return [f"{counted(failed, 'trial')} ended in an error and counted as poor; see search/tune.log."] if failed else []


def cost(driver: SearchDriver, plan: Plan) -> str:
    text, ahead = driver.describe_cost(len(driver.state.trials), plan), driver.examples_ahead
    return (
        f"{text} Of that, {ahead / driver.examples_spent:.0%} was on trials that the answer did not need."
        if ahead
        else text
    )


def what_to_use(plan: Plan, size: int, lr: float) -> str:
    is_same_size = size == plan.full_batch_size
    batch = f"stages up to global batch {size:,}" if plan.stages and is_same_size else f"global batch {size:,}"
    if is_same_size and lr == plan.lr:
        return f"Keep the config's {batch} and learning rate {lr:.3g}"
    return f"Use {batch} with learning rate {lr:g}"


def budget_to_try_it_whole(config: Config) -> str:
    return f"{100 * USUAL_RUNS * len(config.tune.repeats)}%"


def _sizes(sizes: list[int]) -> str:
    return ", ".join(f"{size:,}" for size in sizes)
