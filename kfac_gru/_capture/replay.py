"""Have activation checkpointing recompute a pass by the path that it first took.

A step between the two passes, or a mode around only one, changes which handlers would run. They
save other tensors than torch does, and checkpointing insists on the same ones.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from torch import nn

from .. import _torch


class _Running(threading.local):
    calls: dict[nn.Module, Iterator[Any]] | None = None


_RUNNING = _Running()


class Record:
    """What one checkpointed pass has used. It takes the place of that pass's recomputation.

    Attributes:
        calls: for each module, the handlers of each of its calls.
        outer: the stand-ins that were at work when the pass began, by their depth.
    """

    def __init__(
        self,
        recompute: Callable[..., Any],
        restored: Callable[["Record"], AbstractContextManager[Any]],
    ) -> None:
        self._recompute, self._restored = recompute, restored
        self.calls: defaultdict[nn.Module, list[Any]] = defaultdict(list)
        self.outer: dict[int, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        before, _RUNNING.calls = _RUNNING.calls, {m: iter(own) for m, own in self.calls.items()}
        try:
            with self._restored(self):
                return self._recompute(*args, **kwargs)
        finally:
            _RUNNING.calls = before


def record(frame: Any, restored: Callable[[Record], AbstractContextManager[Any]]) -> Record:
    """Return a checkpoint's record. Its recomputation will run inside ``restored(record)``."""
    if not isinstance(recompute := _torch.recomputation(frame), Record):
        _torch.set_recomputation(frame, recompute := Record(recompute, restored))
    return recompute


def recalled(module: nn.Module) -> Any:
    """In a recomputation, return the handlers of a module's next call."""
    return next((_RUNNING.calls or {}).get(module, iter(())), ())
