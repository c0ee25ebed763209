"""Intercept the calls of chosen modules, and put nothing on them.

Whatever lies in a module's attributes reaches its copies. So the chosen modules are known by their
identity, in a table, and the ``forward`` of their *class* looks there first. For any other
instance it only calls the function whose place it has taken.

Hooks would not do: they miss a direct call of ``forward``, TorchScript compiles them, and global
ones slow every module.
"""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from .. import _torch

Function = Callable[..., Any]
#: Takes the function that was to run, the module, and the arguments. It may not hold the module.
Route = Callable[[Function, nn.Module, tuple[Any, ...], dict[str, Any]], Any]

#: While any of these lives, the classes stay as they are, and so compiled graphs stay valid.
USERS: weakref.WeakSet[object] = weakref.WeakSet()
_ROUTES: dict[int, Route] = {}
_MORTALS: dict[int, weakref.ref[nn.Module]] = {}
#: For each function of ours, its class and name, and what that class had under the name.
_PLACES: dict[Function, tuple[type, str, Function | None]] = {}
_LOOKUP = "_kfac_gru_route"


def route(module: nn.Module) -> Route | None:
    """Return where a module's calls go, if it is chosen."""
    return _ROUTES.get(id(module))


def bind(module: nn.Module, own: Route) -> None:
    """Send a module's calls to ``own``, until :func:`unbind` or the module's end."""
    key = id(module)
    _ROUTES[key], _MORTALS[key] = own, weakref.ref(module, lambda _: _forget(key))
    if _LOOKUP not in vars(nn.Module):
        setattr(nn.Module, _LOOKUP, _torch.opaque(_ROUTES))
    reach(module)


def unbind(module: nn.Module) -> None:
    """Leave a module's calls alone."""
    _forget(id(module))


def _forget(key: int) -> None:
    _ROUTES.pop(key, None)
    _MORTALS.pop(key, None)
    tidy()


def reach(module: nn.Module) -> None:
    """See to it that a module's calls come here, whatever others have done to ``forward``."""
    # One that others have put on the instance may never call the class's, and is met from outside.
    for name in ("forward", _torch.CALL) if "forward" in vars(module) else ("forward",):
        if getattr(type(module), name) in _PLACES:
            continue
        owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
        stock = inspect.getattr_static(owner, name)
        if isinstance(stock, FunctionType) and stock not in _PLACES:
            _PLACES[ours := _disguise(stock)] = owner, name, vars(owner).get(name)
            setattr(owner, name, ours)
            _torch.forget_compiled()  # A graph does not notice a change to a class.


def tidy() -> None:
    """With no chosen module and no user left, make all classes stock again."""
    if _ROUTES or USERS:
        return
    if _LOOKUP in vars(nn.Module):
        delattr(nn.Module, _LOOKUP)
    while _PLACES:
        ours, (owner, name, before) = _PLACES.popitem()
        if vars(owner).get(name) is ours:
            delattr(owner, name) if before is None else setattr(owner, name, before)


def stock_forward(kind: type[nn.Module]) -> Function:
    """Return the ``forward`` that a class would have without this package."""
    forward: Any = kind.forward
    return forward.__wrapped__ if forward in _PLACES else forward  # type: ignore[no-any-return]


def _traced_route(module: Any) -> Route | None:
    """A graph that went by a module's identity would serve no other, however like it."""
    return getattr(module, _LOOKUP, None) if isinstance(module, nn.Module) else None


def _disguise(stock: Function) -> Function:
    """Return our function with the source and the names of ``stock``, which TorchScript reads."""
    is_traced, traced_route, routes = is_dynamo_compiling, _traced_route, _ROUTES

    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        own = traced_route(self) if is_traced() else routes.get(id(self))
        return stock(self, *args, **kwargs) if own is None else own(stock, self, args, kwargs)

    _torch.never_compile_alone(forward)
    names = stock.__globals__
    if stock.__closure__:
        names = {**names, **inspect.getclosurevars(stock).nonlocals}
    return functools.wraps(stock)(
        FunctionType(forward.__code__, names, None, None, forward.__closure__)
    )
