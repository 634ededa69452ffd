"""What a trial of the search for a batch size is to measure."""

from dataclasses import dataclass
from typing import Literal

from orchestrator.search.curves import Curve, is_hopeless, steps_to
from orchestrator.storage.paths import StoragePath


@dataclass(frozen=True)
class Probe:
    """Steps count from the trial's own start, and values are negated where higher is better."""

    evaluations: tuple[int, ...] = ()
    target: float | None = None
    leader: Curve = ()
    """The curve to keep up with."""
    steps_to_beat: float | None = None
    validation_examples: int = 0
    checkpoint: StoragePath | None = None
    first_step: int = 0
    """Where in the data order the checkpoint stood."""

    def verdict(self, curve: Curve) -> Literal["reached", "pruned"] | None:
        """None while the trial should go on."""
        step, value = curve[-1]
        if self.target is not None:
            if steps_to(curve, self.target) is not None:
                return "reached"
            if self.steps_to_beat is not None and step >= self.steps_to_beat and value > self.target:
                return "pruned"
        if not self.leader:
            return None
        return "pruned" if is_hopeless(curve, self.leader, self.leader[-1][1]) else None
