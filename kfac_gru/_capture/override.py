"""Reach the functional calls inside one module, and leave every other module alone.

While a module has handlers, an instance attribute ``forward`` runs its own ``forward`` under a
``TorchFunctionMode`` for each. Copies and pickles of the module leave that attribute out.

Hooks would not do: they miss a direct call of ``forward``, TorchScript compiles them, and a pickle
that holds them needs this package. Global hooks would slow every other model.
"""

import functools
import inspect
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from . import replay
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

    def traceable(self, module: nn.Module) -> Traceable | None:
        """Return what does the same under ``torch.compile``, if anything can."""


class _Active(threading.local):
    stand_ins: tuple[StandIn, ...] = ()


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
            replay.record(frame, _restored).outer[self._depth] = self.stand_in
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


@contextmanager
def _restored(record: replay.Record) -> Iterator[None]:
    """Set up a recomputation as its first pass found things."""
    bare = [module for module in record.calls if _find(module) is None]
    overrides = [_Override(module) for module in bare]
    before, _ACTIVE.stand_ins = _ACTIVE.stand_ins, ()
    try:
        with _StandingIn(stand_in for _, stand_in in sorted(record.outer.items())):
            yield
    finally:
        _ACTIVE.stand_ins = before
        for override in overrides:
            override.retire()


def is_traced() -> bool:
    """Tell whether a function mode of others would see the calls that a stand-in replaces."""
    return any(not isinstance(mode, _Mode) for mode in _torch.function_modes())


class _Override:
    """The instance attributes of one module, and its handlers."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.handlers: tuple[Handler, ...] = ()
        self.tap: Tap | None = None  # Stands in for the handlers under torch.compile.
        self.install()

    def install(self) -> None:
        """Take the place of the class's ``forward``, or of one that others have put there."""
        module, own = self.module, vars(self.module).get("forward")
        self.foreign = None if _is_disguised(own) else own
        # Tells this ``forward`` from earlier ones, and names where a copy keeps ``foreign``.
        self.mark = "" if self.foreign is None else f"_wrapped_forward_{uuid.uuid4().hex}"
        self.forward = MethodType(_disguise(type(module).forward, self.mark), module)
        copiers = {name: _Copier(self, name) for name in _COPIERS if hasattr(type(module), name)}
        vars(module).update(copiers, forward=self.forward)

    def inner(self, *args: Any, **kwargs: Any) -> Any:
        if self.foreign is not None:
            return self.foreign(*args, **kwargs)
        return type(self.module).forward(self.module, *args, **kwargs)

    def use(self, handlers: Iterable[Handler]) -> None:
        """Replace the handlers."""
        self.handlers = tuple(sorted(handlers, key=lambda handler: handler.rank))
        parts = [part for h in self.handlers if (part := h.traceable(self.module))]
        whole = parts and len(parts) == len(self.handlers) and self.foreign is None
        self.tap = Tap(parts) if whole else None

    def retire(self) -> None:
        """With no handlers, leave the module, unless others have wrapped ``forward`` since."""
        if not self.handlers and vars(self.module).get("forward", self.forward) is self.forward:
            self.restore(vars(self.module))

    def restore(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Take all trace of this object out of a module's attributes."""
        for name in _COPIERS:
            attributes.pop(name, None)
        if attributes.get("forward") is self.forward:
            del attributes["forward"]
            if self.foreign is not None:
                attributes["forward"] = self.foreign
        elif "forward" in attributes and self.foreign is not None:
            attributes.update({self.mark: self.foreign})
        return attributes


_COPIERS = (*_torch.COPIERS, "__deepcopy__")


class _Copier:
    """Stands in for a method through which a module's attributes are copied."""

    def __init__(self, override: _Override, name: str) -> None:
        self.override, self._name = override, name

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.override.module, self._name)

    def __call__(self, *args: Any) -> Any:
        """Call the class's method while the module is stock."""
        module = self.override.module
        ours = {n: vars(module)[n] for n in (*_COPIERS, "forward") if n in vars(module)}
        self.override.restore(vars(module))
        try:
            copy = getattr(type(module), self._name)(module, *args)
            return dict(copy) if copy is vars(module) else copy
        finally:
            vars(module).update(ours)
            vars(module).pop(self.override.mark, None)


def _find(module: nn.Module) -> _Override | None:
    # Another library may have wrapped ``forward`` since, so that attribute does not tell.
    copier = module.__dict__.get("__getstate__")
    # A class that copies its attributes by itself may have handed on another module's.
    is_own = isinstance(copier, _Copier) and copier.override.module is module
    return copier.override if is_own else None  # type: ignore[union-attr]


def _disguise(stock: Function, mark: str) -> Function:
    """Return :func:`_run` with the source and the names of ``stock``, which TorchScript reads."""
    run = _run

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run(self, mark, args, kwargs)

    names = getattr(stock, "__globals__", {})
    if getattr(stock, "__closure__", None):
        names = {**names, **inspect.getclosurevars(stock).nonlocals}
    return functools.wraps(stock)(
        FunctionType(forward.__code__, names, None, None, forward.__closure__)
    )


def _is_disguised(forward: Any) -> bool:
    return isinstance(forward, MethodType) and getattr(forward, "__code__", None) is _DISGUISED


def _run(module: nn.Module, mark: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    override = _find(module)
    # A wrapper of others may hold a ``forward`` of ours that was copied with it, or has retired.
    if override is None or (override.foreign is not None and mark != override.mark):
        if (wrapped := module.__dict__.get(mark)) is not None:
            return wrapped(*args, **kwargs)
        return type(module).forward(module, *args, **kwargs)
    if _torch.is_exporting():
        return override.inner(*args, **kwargs)
    if torch.compiler.is_compiling():
        if override.tap is not None:
            return override.tap.forward(override.tap, module, *args, **kwargs)
        if not any(handler.wants(module, args) for handler in override.handlers):
            return override.inner(*args, **kwargs)
    return _run_eagerly(override, args, kwargs)


_DISGUISED = _disguise(_run, "").__code__


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(override: _Override, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    module = override.module
    if _torch.is_transformed():
        wanted = []
    elif _torch.is_recomputing():
        wanted = replay.recalled(module)
    else:
        wanted = [handler for handler in override.handlers if handler.wants(module, args)]
        if (frame := _torch.checkpoint_frame()) is not None:
            replay.record(frame, _restored).calls[module].append(wanted)
    call = functools.partial(override.inner, *args, **kwargs)
    for handler in wanted:
        call = functools.partial(handler.around, module, call)
    with _StandingIn([handler.stand_in for handler in wanted]):
        return call()


def handlers(module: nn.Module) -> tuple[Handler, ...]:
    """Return the handlers of a module."""
    override = _find(module)
    return () if override is None else override.handlers


def attach(module: nn.Module, handler: Handler) -> None:
    """Give a module a handler, unless it has that one. Puts back a ``forward`` that was deleted."""
    override = _find(module) or _Override(module)
    if "forward" not in vars(module):
        override.install()
    if handler not in override.handlers:
        override.use([*override.handlers, handler])


def detach(module: nn.Module, handler: Handler) -> None:
    """Take a handler away, if it is there. With the last one, the module is stock again."""
    if (override := _find(module)) is not None:
        override.use(other for other in override.handlers if other != handler)
        override.retire()
