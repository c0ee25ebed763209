"""Reach the functional calls inside one module, and leave every other module alone.

While a module has handlers, its ``forward`` runs under a ``TorchFunctionMode`` for each.
"""

import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import filterfalse
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from . import binding
from .compiled import Tap, Traceable

Function = Callable[..., Any]
StandIn = Callable[[Function], Function]


class Handler(Protocol):
    """Stands in for some torch functions. One of a higher ``rank`` sees a call first."""

    rank: ClassVar[int]

    @property
    def stand_in(self) -> StandIn:
        """Returns what is to run in the place of a function, which may be itself."""

    def wants(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Tell whether it may have anything to do in a call with these positional arguments."""

    def around(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """Make the call of a module."""
        return call()

    def traceable(self, module: nn.Module) -> Traceable | None:
        """Return what does the same under ``torch.compile``, if anything can."""
        return None


class _Active(threading.local):
    stand_ins: tuple[StandIn, ...] = ()
    #: In a recomputation, the handlers of each module's calls that are still to come.
    recalled: Mapping[nn.Module, Iterator[list[Handler]]] = {}


_ACTIVE = _Active()


class _Mode(TorchFunctionMode):
    def __init__(self, stand_in: StandIn) -> None:
        self.stand_in, self._frame = stand_in, _torch.checkpoint_frame()
        self._depth = len(_ACTIVE.stand_ins)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        run = self.stand_in(func)
        if run is not func and _torch.is_transformed():  # Such as torch.func inside a forward.
            run = func
        if run is not func and (frame := _torch.checkpoint_frame()) not in (None, self._frame):
            _Record.of(frame).outer[self._depth] = self.stand_in
        return run(*args, **(kwargs or {}))


class _StandingIn:
    """Enters a mode for each stand-in that is not at work already."""

    def __init__(self, stand_ins: Iterable[StandIn]) -> None:
        self._stand_ins, self._before = stand_ins, _ACTIVE.stand_ins
        self._modes: list[Any] = []

    def __enter__(self) -> None:
        for stand_in in self._stand_ins:
            if stand_in not in _ACTIVE.stand_ins:
                self._modes.append(_Mode(stand_in))
                self._modes[-1].__enter__()
                _ACTIVE.stand_ins += (stand_in,)

    def __exit__(self, *error: Any) -> None:
        _ACTIVE.stand_ins = self._before
        for mode in reversed(self._modes):
            mode.__exit__(*error)


class _Record:
    """What a checkpointed pass has used, so that its recomputation takes the same path.

    A step between the two, or a mode around only one, changes which handlers would run. They save
    other tensors than torch does, and checkpointing insists on the same ones.

    Attributes:
        calls: for each module, the handlers of each of its calls.
        outer: the stand-ins that were at work when the pass began, by their depth.
    """

    def __init__(self, recompute: Function) -> None:
        self._recompute = recompute
        self.calls = defaultdict[nn.Module, list[list[Handler]]](list)
        self.outer: dict[int, StandIn] = {}

    @staticmethod
    def of(frame: Any) -> "_Record":
        """Return a checkpoint's record, which takes the place of its recomputation."""
        if not isinstance(recompute := _torch.recomputation(frame), _Record):
            _torch.set_recomputation(frame, recompute := _Record(recompute))
        return recompute

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bare = [module for module in self.calls if binding.route(module) is None]
        for module in bare:
            binding.bind(module, _Override(module, ()))
        before = _ACTIVE.stand_ins, _ACTIVE.recalled
        _ACTIVE.stand_ins, _ACTIVE.recalled = (), {m: iter(own) for m, own in self.calls.items()}
        try:
            with _StandingIn(stand_in for _, stand_in in sorted(self.outer.items())):
                return self._recompute(*args, **kwargs)
        finally:
            _ACTIVE.stand_ins, _ACTIVE.recalled = before
            for module in filterfalse(handlers, bare):
                binding.unbind(module)


def is_traced() -> bool:
    """Tell whether a function mode of others would see the calls that a stand-in replaces."""
    return any(not isinstance(mode, _Mode) for mode in _torch.function_modes())


class _Override:
    """The handlers of one module, and the ``tap`` that stands in for them under torch.compile."""

    def __init__(self, module: nn.Module, handlers: Iterable[Handler]) -> None:
        self.handlers = tuple(sorted(handlers, key=lambda handler: handler.rank))
        parts = [part for handler in self.handlers if (part := handler.traceable(module))]
        is_whole = parts and len(parts) == len(self.handlers)
        self.tap = Tap(parts, binding.stock_forward(type(module))) if is_whole else None

    def __call__(
        self, inner: Function, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call a ``forward`` of the module's classes, or all that calling the module does."""
        is_needless = inner.__name__ == _torch.CALL and "forward" not in module.__dict__
        if is_needless or _torch.is_exporting():
            return inner(module, *args, **kwargs)
        if torch.compiler.is_compiling():
            if (tap := self.tap) is not None and tap.stock is inner:
                if torch.is_grad_enabled():
                    return tap.forward(tap, module, *args, **kwargs)
                return inner(module, *args, **kwargs)
            if not any(handler.wants(module, args) for handler in self.handlers):
                return inner(module, *args, **kwargs)
        return _run_eagerly(self, inner, module, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(
    override: _Override,
    inner: Function,
    module: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if _torch.is_transformed():
        wanted = []
    elif _torch.is_recomputing():
        wanted = next(_ACTIVE.recalled.get(module, iter(())), [])
    else:
        wanted = [handler for handler in override.handlers if handler.wants(module, args)]
        if (frame := _torch.checkpoint_frame()) is not None:
            _Record.of(frame).calls[module].append(wanted)
    call = functools.partial(inner, module, *args, **kwargs)
    for handler in wanted:
        call = functools.partial(handler.around, module, call)
    with _StandingIn([handler.stand_in for handler in wanted]):
        return call()


def handlers(module: nn.Module) -> tuple[Handler, ...]:
    """Return the handlers of a module."""
    override = binding.route(module)
    return override.handlers if isinstance(override, _Override) else ()


def attach(module: nn.Module, handler: Handler) -> None:
    """Give a module a handler, unless it has that one. The handler must not refer to the module."""
    if handler not in (own := handlers(module)):
        binding.bind(module, _Override(module, [*own, handler]))


def detach(module: nn.Module, handler: Handler) -> None:
    """Take a handler away, if it is there."""
    if rest := [other for other in handlers(module) if other != handler]:
        binding.bind(module, _Override(module, rest))
    else:
        binding.unbind(module)
