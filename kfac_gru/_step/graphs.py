"""Keep the memory that a captured CUDA graph reads, and notice when the optimizer has left it."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor


class Graphs:
    """Replays run no Python, so nothing here learns of them, or of a graph's end."""

    def __init__(self) -> None:
        self._kept: list[Any] = []
        self._places: list[int] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Graphs, ()

    @property
    def is_captured(self) -> bool:
        """Whether a graph may be replaying the step."""
        return self._places is not None

    def capture(self, tensors: Sequence[Tensor], stepper: object) -> None:
        """Keep for good what the step that was just captured has used."""
        self._kept.append(([tensor.untyped_storage() for tensor in tensors], stepper))
        self._places = _places(tensors, stepper)

    def check(self, tensors: Sequence[Tensor], stepper: object) -> None:
        """Raise, once, if a step no longer uses what the graph does."""
        if self._places != _places(tensors, stepper):
            self._places = None
            raise RuntimeError(
                "the optimizer's state, its blocks or the parameters have been replaced since a "
                "step was captured, so that CUDA graph would go on with the old ones. This call "
                "has taken effect: run a few steps, and capture a new graph"
            )


def _places(tensors: Sequence[Tensor], stepper: object) -> list[int]:
    return [id(stepper), *map(Tensor.data_ptr, tensors)]
