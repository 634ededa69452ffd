"""Which learning rates to try at which batch sizes, and the configs of those trials.

Trials come in rounds, and each round depends only on the results of those before it. So the answer is the
same however many run side by side, and a resume only has to replay the stored results.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from orchestrator.config.loading import replace_settings
from orchestrator.config.schema import CONSTANT_SCHEDULE, Config
from orchestrator.data.examples import ENDLESS
from orchestrator.errors import InputError
from orchestrator.maths.batching import Batching
from orchestrator.planning.task_info import TaskInfo
from orchestrator.search.configs import (
    check_first_guess,
    check_has_validation,
    listed_sizes,
    lr_exponent,
    validation_sample,
)
from orchestrator.search.curves import Curve, best_value, easy_target, evaluation_steps, exponent, lag, steps_to
from orchestrator.search.driver import Budget, usual_examples
from orchestrator.search.trial_spec import Probe
from orchestrator.store.records import Plan
from orchestrator.store.search_folder import SearchFolder
from orchestrator.store.trials import TrialOutcome

_PILOTS_IN_A_BUDGET = 30  # what a search costs, in trials of the pilot's length
_MIN_PILOT_STEPS = 64  # so that four times its batch still takes steps enough to count
_SMALLEST_PILOT = 16

_MAX_RATES, _MAX_MISSES, _MAX_PILOTS, _MAX_SIZES = 12, 4, 8, 9
_MIN_STEPS_TO_DOUBLE = 16


@dataclass(frozen=True)
class Design:
    """The choices of a search for a batch size, made before it starts and stored for a resume."""

    sizes: list[int]
    may_add_sizes: bool
    reference: int
    """The size that is tried first, and from which the others' rates are predicted."""
    lr: float
    """The first guess there."""
    exponent: float
    pilot_examples: int
    warmup_examples: int
    validation_examples: int
    epoch_examples: int
    start_examples: int
    """What the checkpoint to start from has seen."""
    drops_last: bool = False

    def batching(self, size: int) -> Batching:
        return Batching(self.epoch_examples - self.epoch_examples % size * self.drops_last, size)

    @property
    def pilot_steps(self) -> int:
        return self.batching(self.reference).first_step_reaching(self.pilot_examples)


def design_search(config: Config, info: TaskInfo, plan: Plan, budget: Budget, start_examples: int) -> Design:
    check_has_validation(config, plan)
    check_first_guess(plan)
    examples = int(budget.examples) if math.isfinite(budget.examples) else usual_examples(plan)
    typical = examples // _PILOTS_IN_A_BUDGET
    pilot = min(typical, plan.total_examples)
    if pilot < _SMALLEST_PILOT:
        key = "training.duration" if config.tune.budget == "auto" or pilot == plan.total_examples else "tune.budget"
        raise InputError(
            f"{key} leaves only {pilot} examples for a trial, too few to tell anything. Raise it.", key=key
        )

    reference = plan.full_batch_size
    while reference > 1 and pilot < _MIN_PILOT_STEPS * reference:
        reference //= 2
    sizes = _sizes(config, info, reference)
    reference = min(sizes, key=lambda size: abs(math.log(size / reference)))
    if config.tune.target is not None:  # the first trial goes on until it is reached
        pilot = max(pilot, min(plan.total_examples, examples // 4))
    elif pilot < 4 * reference:
        message = (
            f"tune.budget leaves {pilot:,} examples for a trial, which is under 4 steps of {reference:,}. Raise it."
        )
        raise InputError(message, key="tune.budget")

    exponent = lr_exponent(plan, info)
    return Design(
        sizes=sizes,
        may_add_sizes=config.tune.batch_sizes is None,
        reference=reference,
        lr=plan.lr * (reference / plan.full_batch_size) ** exponent,
        exponent=exponent,
        pilot_examples=pilot,
        warmup_examples=0 if start_examples else min(plan.batching.examples_after(plan.warmup_steps), typical // 10),
        validation_examples=validation_sample(plan, typical),
        epoch_examples=info.sizes["train"],
        start_examples=start_examples,
        drops_last=config.training.drop_last and info.sizes["train"] != ENDLESS,
    )


def _sizes(config: Config, info: TaskInfo, reference: int) -> list[int]:
    maximum = info.sizes["train"]
    smallest = max(min(reference, maximum // 4) // 4, 1)
    return listed_sizes(config, info) or [size for power in range(5) if (size := smallest << power) <= maximum]


@dataclass(frozen=True)
class Attempt:
    """A trial that the sweep asks for."""

    size: int
    lr: float
    steps: int
    """The most that it may take."""
    probe: Probe


@dataclass(frozen=True)
class Tried:
    """An attempt that has ended."""

    size: int
    lr: float
    curve: Curve
    ending: TrialOutcome


class Sweep:
    """Decides each round's attempts from the results so far. Values are negated where higher is better."""

    def __init__(self, design: Design, target: float | None, maximises: bool) -> None:
        self.design, self.sign = design, -1 if maximises else 1
        self.target = None if target is None else self.sign * target
        self.sizes = list(design.sizes)
        self.tried: list[Tried] = []
        self.unaffordable: set[tuple[int, float]] = set()

    def rounds(self) -> Iterator[list[Attempt]]:
        """Yield each round's attempts. All must be recorded before the next round is asked for."""
        while self.target is None and (attempts := self._new(self._pilots())):
            yield attempts
        if self.target is None and (best := self.best(self.design.reference)) and best_value(best.curve) < math.inf:
            self.target = easy_target(best.curve)
        while self.target is not None:
            if attempts := self._new([attempt for size in self.sizes for attempt in self._next_at(size)]):
                yield attempts
            elif not self._add_size():
                return

    def record(self, attempt: Attempt, ending: TrialOutcome | None) -> None:
        """Take in an attempt's outcome. None says that the budget had no room for it."""
        if ending is None:
            self.unaffordable.add((attempt.size, attempt.lr))
        else:
            curve = [(step, math.inf if value is None else self.sign * value) for step, value in ending.curve]
            self.tried.append(Tried(attempt.size, attempt.lr, curve, ending))

    def at(self, size: int) -> list[Tried]:
        return sorted((one for one in self.tried if one.size == size), key=lambda one: one.lr)

    def steps(self, one: Tried | None) -> float | None:
        return None if one is None or self.target is None else steps_to(one.curve, self.target)

    def best(self, size: int) -> Tried | None:
        """The quickest trial to the target, or else the one that came closest. Among equals, the lowest rate."""
        return min(self.at(size), key=lambda one: (self.steps(one) or math.inf, best_value(one.curve)), default=None)

    def winners(self) -> list[tuple[Tried, float]]:
        """The best trial of each size that reached the target, with its steps."""
        return [(best, steps) for size in self.sizes if (best := self.best(size)) and (steps := self.steps(best))]

    def _new(self, attempts: list[Attempt]) -> list[Attempt]:
        return [attempt for attempt in attempts if (attempt.size, attempt.lr) not in self.unaffordable]

    def _pilots(self) -> list[Attempt]:
        """Trials of a fixed length. The target comes from the best, so a poor first guess does not set it."""
        size, best = self.design.reference, self.best(self.design.reference)
        limit = self.design.pilot_steps
        rates = self._rates_around(best, 4) if best else [self.design.lr * factor for factor in (1, 4, 1 / 4)]
        probe = Probe(evaluation_steps(0.6 * limit, limit), leader=best.curve if best else ())
        return [_attempt(size, lr, probe) for lr in rates if len(self.tried) < _MAX_PILOTS]

    def _next_at(self, size: int) -> list[Attempt]:
        best, count = self.best(size), len(self.at(size))
        if best and (steps := self.steps(best)):
            # Room for the evaluation that confirms a crossing just before the leader's.
            limit = max(math.ceil(steps * 1.25), math.ceil(steps) + 1)
            probe = Probe(evaluation_steps(steps, limit), self.target, best.curve, steps)
            rates = self._rates_around(best, 2) or self._finer_rate(best)
            return [_attempt(size, lr, probe) for lr in rates if count < _MAX_RATES]
        if size == self.design.reference:
            probe = Probe(evaluation_steps(None, self.design.pilot_steps), self.target, best.curve if best else ())
            rates = self._rates_around(best, 4) if best else [self.design.lr]
            return [_attempt(size, lr, probe) for lr in rates if count < _MAX_PILOTS]
        if (anchor := self._anchor(size)) is None or count >= _MAX_MISSES:
            return []
        return [_attempt(size, lr, self._probe_from(*anchor, size)) for lr in self._guesses(anchor[0], size, best)]

    def _anchor(self, size: int) -> tuple[Tried, float] | None:
        """The nearest size towards the reference that reached the target, once enough of its rates are known."""
        low, high = sorted((size, self.design.reference))
        for other in sorted((s for s in self.sizes if low <= s <= high and s != size), key=lambda s: abs(s - size)):
            best, is_open = self.best(other), bool(self._new(self._next_at(other)))
            if best and (steps := self.steps(best)):
                return None if is_open and len(self.at(other)) < 3 else (best, steps)
            if is_open or best is None:
                return None
        return None

    def _guesses(self, anchor: Tried, size: int, best: Tried | None) -> list[float]:
        if best is not None:
            return self._rates_around(best, 2)
        known = [one for one, _ in self.winners() if len(self.at(one.size)) >= 3]
        measured = exponent([one.size for one in known], [one.lr for one in known])
        power = self.design.exponent if measured is None else min(max(measured, 0), 1)
        return [anchor.lr * (size / anchor.size) ** power]

    def _probe_from(self, anchor: Tried, steps: float, size: int) -> Probe:
        # A larger batch should need no more steps than the anchor, and a smaller one no more examples.
        stretch = max(anchor.size / size, 1)
        evaluations = evaluation_steps(steps * math.sqrt(anchor.size / size), math.ceil(2 * steps * stretch) + 2)
        return Probe(evaluations, self.target, [(math.ceil(step * stretch), value) for step, value in anchor.curve])

    def _rates_around(self, best: Tried, factor: float) -> list[float]:
        """A rate on each side that has none this near yet, so the range widens while the best is at its edge."""
        ratios = [one.lr / best.lr for one in self.at(best.size)]
        lower = [] if any(1 < 1 / ratio < 1.05 * factor for ratio in ratios) else [best.lr / factor]
        return lower + ([] if any(1 < ratio < 1.05 * factor for ratio in ratios) else [best.lr * factor])

    def _finer_rate(self, best: Tried) -> list[float]:
        """A rate in between, if half the best is much slower and twice the best fails: the optimum is at a cliff."""
        tried = self.at(best.size)
        lower, higher = tried[tried.index(best) - 1], tried[tried.index(best) + 1]
        is_steep = lag(lower.curve, best.curve) > (best.lr / lower.lr) ** 0.75
        return [best.lr * math.sqrt(2)] if is_steep and higher.lr > 1.9 * best.lr else []

    def _add_size(self) -> bool:
        """Add a size: up while doubling is still cheap, and down while halving still saves."""
        won = self.winners()
        if not self.design.may_add_sizes or self.unaffordable or len(won) < 2 or len(self.sizes) >= _MAX_SIZES:
            return False
        costs = [one.size * steps for one, steps in won]
        smallest, largest = won[0][0].size, won[-1][0].size
        can_double = won[-1][1] >= _MIN_STEPS_TO_DOUBLE and 2 * largest <= self.design.epoch_examples
        if largest == self.sizes[-1] and can_double and costs[-1] < 2 * min(costs):
            self.sizes.append(2 * largest)
        elif smallest == self.sizes[0] > 1 and costs[0] < 0.7 * min(costs[1:]):
            self.sizes.insert(0, smallest // 2)
        else:
            return False
        return True


def _attempt(size: int, lr: float, probe: Probe) -> Attempt:
    return Attempt(size, float(f"{lr:.3g}"), probe.evaluations[-1], probe)


def probe_config(config: Config, design: Design, size: int, lr: float, steps: int) -> Config:
    """A trial's config. Its rate is constant, as a decay would favour one that reaches the target near its end."""
    changes = {
        "training.global_batch_size": size,
        "training.per_worker_batch_size": None,
        "training.duration": f"{first_step(design, size) + steps} steps",
        "training.noise_scale": None,
        "optimizer.lr": lr,
        "optimizer.scale_lr": None,
        "optimizer.warmup": f"{design.warmup_examples} examples",
        **CONSTANT_SCHEDULE,
        "evaluation.early_stopping": None,
        "checkpoints.every": "100%",
        "output": str(SearchFolder(config.output).path),
    }
    if design.start_examples:
        changes["task.init_from"] = None
    return replace_settings(config, changes)


def first_step(design: Design, size: int) -> int:
    """The step at which a trial from a checkpoint finds the examples that come next."""
    return design.batching(size).first_step_reaching(design.start_examples)
