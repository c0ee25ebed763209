"""Reach the functional call inside a module without changing the module.

Global module hooks, filtered by identity, open a ``TorchFunctionMode`` for the length of a watched
module's forward pass. The model carries nothing, and between statistics steps no hook exists.
"""

import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import nn
from torch.nn.modules import module as hooks
from torch.overrides import TorchFunctionMode, _get_current_function_mode, _pop_mode, _push_mode

from .base import Capture

# The advice does not apply: these hooks ignore the wrapper that torch.compile adds.
warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global hooks")


_Function = TypeVar("_Function", bound=Callable[..., Any])


def _eagerly(function: _Function) -> _Function:
    """Keep ``torch.compile`` from tracing ``function``."""
    return cast(_Function, torch.compiler.disable(function))


class _Interceptor(TorchFunctionMode):
    def __init__(self, module: nn.Module, capture: Capture) -> None:
        super().__init__()
        self.module, self._capture = module, capture

    @_eagerly
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is self._capture.function:
            return self._capture.call(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _close(module: nn.Module | None) -> bool:
    """Close the innermost mode if it is an interceptor for ``module``, or with ``None`` for any."""
    mode = _get_current_function_mode()
    if isinstance(mode, _Interceptor) and (module is None or mode.module is module):
        _pop_mode()
        return True
    return False


@_eagerly
def _open_eagerly(module: nn.Module, capture: Capture) -> None:
    transformed = torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
    left_open = getattr(_get_current_function_mode(), "_capture", None) is capture
    if torch.is_grad_enabled() and not transformed and not left_open:
        _push_mode(_Interceptor(module, capture))


_close_eagerly = _eagerly(_close)


class Watcher:
    """Owns the hooks. They go when it is switched off or dropped."""

    def __init__(self) -> None:
        self.captures: dict[nn.Module, Capture] = {}
        self._handles: list[Any] = []
        weakref.finalize(self, _unhook, self._handles)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (), (self.captures, self.on)

    def __setstate__(self, state: tuple[dict[nn.Module, Capture], bool]) -> None:
        self.captures, on = state
        self.switch(on)

    @property
    def on(self) -> bool:
        """Whether forward passes are being watched."""
        return bool(self._handles)

    def switch(self, on: bool) -> None:
        """Install or remove the hooks."""
        while _close(None):  # No hook runs after a KeyboardInterrupt, which leaves a mode open.
            pass
        if not on:
            _unhook(self._handles)
        elif not self.on:
            self._handles += _hook(weakref.ref(self))


def _hook(watcher: "weakref.ref[Watcher]") -> list[Any]:
    def find(module: nn.Module) -> Capture | None:
        alive = watcher()
        # In torch 2.11, is_exporting() is also true under torch.compile.
        if alive is None or torch.compiler._is_exporting_flag:
            return None
        return alive.captures.get(module)

    def before(module: nn.Module, args: Any) -> None:
        if (capture := find(module)) is not None:
            _open_eagerly(module, capture)

    def after(module: nn.Module, args: Any, output: Any) -> None:
        if find(module) is not None:
            _close_eagerly(module)

    return [
        hooks.register_module_forward_pre_hook(before),
        hooks.register_module_forward_hook(after, always_call=True),
    ]


def _unhook(handles: list[Any]) -> None:
    while handles:
        handles.pop().remove()
