"""Reach the functional calls inside one module, and leave every other module alone.

While a module has handlers, an instance attribute ``forward`` runs its own ``forward`` under a
``TorchFunctionMode`` for each. Copies and pickles of the module leave that attribute out.
"""

import functools
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FunctionType, MethodType
from typing import Any, ClassVar, Protocol

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from .. import _torch
from .compiled import Tap, Traceable

Function = Callable[..., Any]


class Handler(Protocol):
    """Stands in for some torch functions. One of a higher ``rank`` sees a call first."""

    rank: ClassVar[int]

    def stand_in(self, function: Function) -> Function:
        """Return what is to run in the place of ``function``, which may be itself."""

    def wants(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Tell whether it may have anything to do in a call with these positional arguments."""

    def traceable(self, module: nn.Module) -> Traceable | None:
        """Return what does the same under ``torch.compile``, if anything can."""


class _Mode(TorchFunctionMode):
    def __init__(self, stand_in: Callable[[Function], Function]) -> None:
        self.stand_in = stand_in

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return self.stand_in(func)(*args, **(kwargs or {}))


class _Override:
    """The instance attributes of one module, and its handlers."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.inner = module, module.forward
        self.handlers: tuple[Handler, ...] = ()
        self.tap: Tap | None = None  # Stands in for the handlers under torch.compile.
        self.foreign = "forward" in vars(module)  # Another library has put its own there.
        self.forward = MethodType(_disguise(type(module).forward), module)
        vars(module).update(
            {name: _Copier(self, name) for name in _torch.COPIERS}, forward=self.forward
        )

    def use(self, handlers: Iterable[Handler]) -> None:
        """Replace the handlers."""
        self.handlers = tuple(sorted(handlers, key=lambda handler: handler.rank))
        parts = [part for h in self.handlers if (part := h.traceable(self.module))]
        whole = parts and len(parts) == len(self.handlers) and not self.foreign
        self.tap = Tap(parts) if whole else None

    def restore(self, attributes: dict[str, Any]) -> dict[str, Any]:
        """Take all trace of this object out of a module's attributes."""
        for name in _torch.COPIERS:
            attributes.pop(name, None)
        if attributes.get("forward") is self.forward:
            del attributes["forward"]
            if self.foreign:
                attributes["forward"] = self.inner
        return attributes


class _Copier:
    """Stands in for a method through which a module's attributes are copied."""

    def __init__(self, override: _Override, name: str) -> None:
        self.override, self._name = override, name

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.override.module, self._name)

    def __call__(self) -> Any:
        module = self.override.module
        copy = getattr(type(module), self._name)(module)
        if isinstance(copy, dict):
            return self.override.restore(dict(copy))
        if isinstance(copy, nn.Module):
            self.override.restore(vars(copy))
        return copy


def _find(module: nn.Module) -> _Override | None:
    # Another library may have wrapped ``forward`` since, so that attribute does not tell.
    copier = module.__dict__.get("__getstate__")
    return copier.override if isinstance(copier, _Copier) else None


def _disguise(stock: Function) -> Function:
    """Return :func:`_run` with the source and the globals of ``stock``, which TorchScript reads."""
    run = _run

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run(self, args, kwargs)

    names = getattr(stock, "__globals__", {})
    return functools.wraps(stock)(
        FunctionType(forward.__code__, names, None, None, forward.__closure__)
    )


def _run(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    override = _find(module)
    if override is None:  # A copy, made by a class that copies its attributes by itself.
        return type(module).forward(module, *args, **kwargs)
    if _torch.is_exporting():
        return override.inner(*args, **kwargs)
    if torch.compiler.is_compiling() and override.tap is not None:
        return override.tap.forward(override.tap, module, *args, **kwargs)
    if not any(handler.wants(module, args) for handler in override.handlers):
        return override.inner(*args, **kwargs)
    return _run_eagerly(override, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _run_eagerly(override: _Override, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    with ExitStack() as modes:
        if not _torch.is_transformed():
            wanted = (h.stand_in for h in override.handlers if h.wants(override.module, args))
            for stand_in in dict.fromkeys(wanted):  # `fuse` and each optimizer bring the same one.
                modes.enter_context(_Mode(stand_in))
        return override.inner(*args, **kwargs)


def handlers(module: nn.Module) -> tuple[Handler, ...]:
    """Return the handlers of a module."""
    override = _find(module)
    return () if override is None else override.handlers


def attach(module: nn.Module, handler: Handler) -> None:
    """Give a module a handler, unless it has that one."""
    override = _find(module) or _Override(module)
    if handler not in override.handlers:
        override.use([*override.handlers, handler])


def detach(module: nn.Module, handler: Handler) -> None:
    """Take a handler away, if it is there. With the last one, the module is stock again."""
    if (override := _find(module)) is not None:
        override.use(other for other in override.handlers if other is not handler)
        outermost = vars(module).get("forward", override.forward) is override.forward
        if outermost and not override.handlers:
            override.restore(vars(module))
