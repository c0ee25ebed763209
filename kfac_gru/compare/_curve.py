"""The validation losses of one run, and which of them count."""

import math
from dataclasses import dataclass, field
from itertools import pairwise

_LATE = 0.8


@dataclass
class Curve:
    """The validation loss at each evaluation of a run.

    Attributes:
        annealed: The run ended with its rate at zero, so that a next evaluation would be the same.
    """

    steps: list[int] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    diverged: bool = False
    annealed: bool = False

    @property
    def held(self) -> list[float]:
        """The worse of each loss and the next, so that one lucky dip counts for nothing."""
        stands_alone = self.annealed or (len(self.losses) == 1 and not self.diverged)
        return [*map(max, pairwise(self.losses)), *(self.losses[-1:] if stands_alone else [])]

    @property
    def best(self) -> float:
        return min(self.held, default=math.inf)

    @property
    def score(self) -> float:
        """What tuning minimizes."""
        return math.inf if self.diverged else self.best

    @property
    def peaked_early(self) -> bool:
        """Whether more steps would not help: it diverged, or peaked before its last fifth."""
        return self.diverged or self.steps[self.held.index(self.best)] < _LATE * self.steps[-1]

    def reach(self, target: float) -> int | None:
        """The steps after which the loss was first held at or below `target`."""
        points = zip(self.steps, self.held, strict=False)
        return next((step for step, loss in points if loss <= target), None)
