"""What the two ways of searching share: results by point, and an allowance to plan within."""

import math
from collections.abc import Iterator, Sequence

from orchestrator.search.model.results import Point, Round, Run, mean_value


class Planner:
    """Decides each round from the results of those before it, and from nothing else.

    So the answer is the same however many trials run side by side, and a resume only has to replay them.
    """

    def __init__(self, allowance: float) -> None:
        """`allowance` is the examples that all points together may take, each counted for one repeat."""
        self.allowance = allowance
        self.results: dict[Point, Sequence[Run]] = {}
        self.is_cut_short = False
        """Whether the budget had no room for something that the answer needs."""

    def rounds(self) -> Iterator[Round]:
        """Yield each round. Its needed points must be in `results` before the next is asked for."""
        raise NotImplementedError

    def value(self, point: Point) -> float:
        return mean_value(self.results[point])

    def is_flat(self, points: Sequence[Point]) -> bool:
        """Whether several points all gave the same value, as when a model learns nothing."""
        values = [*map(self.value, points)]
        return len(values) > 1 and math.isfinite(max(values)) and math.isclose(min(values), max(values), rel_tol=1e-6)

    @property
    def spent(self) -> int:
        return sum(max(run.examples for run in runs) for runs in self.results.values())

    @property
    def left(self) -> float:
        return self.allowance - self.spent

    def affordable(self, points: Sequence[Point], reserve: float = 0) -> list[Point]:
        """The points that have no result yet, as far as running them leaves `reserve` of the allowance."""
        new, left = [], self.left - reserve
        for point in dict.fromkeys(points):
            if point not in self.results and (left := left - point.examples) >= 0:
                new.append(point)
        return new
