"""Send the calls of a model's recurrent layers to the native CPU kernels."""

from collections.abc import Iterable
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ..kernels._cell import STOCK
from ..kernels._layer_stack import Pass, Stack, run_direction
from ..kernels.cpu import library
from ..kernels.cpu.library import DTYPES, serves
from . import override
from .override import Function

_Model = TypeVar("_Model", bound=nn.Module)


def _stack(name: str, *args: Any) -> Any:
    stack = Stack.parse(*args)
    if serves(stack.x, (*stack.states, *stack.flat)):
        return stack.run_fused(STOCK[name])
    return getattr(torch, name)(*args)


def _direction(call: Pass) -> tuple[Tensor, ...]:
    return run_direction(call._replace(fused=serves(call.x, (*call.initial, *call.weights))))


_STAND_INS: dict[Function, Function] = {getattr(torch, n): partial(_stack, n) for n in STOCK}
_STAND_INS[run_direction] = _direction
_STOCK_FORWARDS = (nn.GRU.forward, nn.LSTM.forward, nn.RNN.forward)


class Fuser:
    """The handler that turns torch's calls into fused passes, which a capture then sees."""

    rank: ClassVar[int] = 1

    @staticmethod
    def stand_in(function: Function) -> Function:
        return _STAND_INS.get(function, function)

    def wants(self, module: Any, args: tuple[Any, ...]) -> bool:
        """Leave other devices to torch, and a single time step, which cannot repay the packing."""
        if type(module).forward not in _STOCK_FORWARDS or not args or type(args[0]) is not Tensor:
            return True
        x = args[0]
        return x.is_cpu and x.dim() > 1 and x.shape[module.batch_first and x.dim() == 3] > 1

    def traceable(self, module: nn.Module) -> None:
        return None


_FOR_GOOD = Fuser()


def is_recurrent(module: nn.Module) -> bool:
    """Tell whether the kernels can run a module."""
    return isinstance(module, nn.RNNBase)


def describe(modules: Iterable[nn.Module]) -> str:
    """Say what runs the recurrent layers among ``modules``."""
    fused = any(
        isinstance(handler, Fuser)
        and all(p.is_cpu and p.dtype in DTYPES for p in module.parameters())
        for module in filter(is_recurrent, modules)
        for handler in override.handlers(module)
    )
    loaded = library.load() if fused else None
    return "torch" if loaded is None else f"native {loaded.instruction_set}"


def fuse(model: _Model) -> _Model:
    """Run the model's recurrent layers on the native CPU kernels, and return the model.

    ``KFAC(model)`` does this by itself; with this call, any optimizer gets the same speed. The
    model's class, parameters and ``state_dict`` stay as they are, and its copies and pickles are
    stock: call ``fuse`` on those again. ``docs/kernels.md`` lists the calls that stay with torch.

    >>> model = fuse(torch.nn.GRU(3, 5))
    >>> model(torch.zeros(7, 2, 3))[0].shape
    torch.Size([7, 2, 5])
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse needs a torch.nn.Module, not {type(model).__name__}")
    for module in filter(is_recurrent, model.modules()):
        override.attach(module, _FOR_GOOD)
    return model
