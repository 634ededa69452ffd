"""How much a search may spend."""

import math
from dataclasses import dataclass

from orchestrator.config.durations import PERCENT, Duration
from orchestrator.planning.timetable import Units
from orchestrator.store.records import Plan
from orchestrator.words import counted

_SHARE_OF_A_LONG_RUN = 0.04
# Thirty trials cannot be had for a few percent of a short run. It gets several times itself, up to these.
_TIMES_A_SHORT_RUN, _SHORT_EXAMPLES, _SHORT_TOKENS = 8, 3_000_000, 40_000_000


@dataclass(frozen=True)
class Budget:
    examples: float = math.inf
    trials: float = math.inf
    seconds: float = math.inf

    @classmethod
    def of(cls, duration: Duration, plan: Plan) -> "Budget":
        if duration.seconds is not None:
            return cls(seconds=duration.seconds)
        if duration.unit == "trials":
            return cls(trials=int(duration.amount))
        if duration.unit == PERCENT:
            return cls(examples=int(plan.total_examples * duration.amount / 100))
        if duration.unit == "examples":
            return cls(examples=int(duration.amount))
        return cls(examples=plan.batching.examples_after(Units.of(plan).steps(duration, "tune.budget")))

    def in_words(self, plan: Plan) -> str:
        if math.isfinite(self.examples):
            return amount_of_work(int(self.examples), plan)
        return counted(self.trials, "trial") if math.isfinite(self.trials) else counted(self.seconds / 60, "minute")


def usual_examples(plan: Plan) -> int:
    """The automatic budget of the search for a batch size."""
    short = _SHORT_TOKENS // plan.tokens_per_example if plan.tokens_per_example else _SHORT_EXAMPLES
    return max(int(_SHARE_OF_A_LONG_RUN * plan.total_examples), min(_TIMES_A_SHORT_RUN * plan.total_examples, short))


def amount_of_work(examples: int, plan: Plan) -> str:
    tokens, share = plan.tokens_per_example, examples / plan.total_examples
    amount = counted(examples * tokens, "token") if tokens else counted(examples, "example")
    return f"{amount} ({f'{share:.1%} of' if share < 1 else f'{share:.1f} times'} the run)"
