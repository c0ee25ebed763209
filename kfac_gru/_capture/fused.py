"""Send the calls of a model's recurrent layers to the native CPU kernels."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from .. import _torch
from ..kernels._cell import STOCK, Weights
from ..kernels._layer_stack import Pass, Stack, run_direction
from ..kernels._memory import require_backed
from ..kernels._precision import NARROW, fits, is_mixed, result_types, rounded
from ..kernels.cpu import library, loop
from . import binding, override
from .override import Function

_Model = TypeVar("_Model", bound=nn.Module)
_WHAT = "a recurrent layer's tensor"
_LEAST_WEIGHTS, _SMALL_BATCH, _FEW_ROWS = 2**18, 8, 4


def _stack(name: str, *args: Any) -> Any:
    stack, cell = Stack.parse(*args), STOCK[name]
    x, states = stack.x, stack.states
    if not fits(x, (*states, *stack.flat)):
        require_backed((x, *states, *stack.flat), _WHAT)
        return getattr(torch, name)(*args)
    if not is_mixed(x):
        return stack.run_fused(cell)
    weights = stack.by_direction(stack.flat[: len(stack.flat) // stack.layers])[0]
    on_onednn = (
        (name, x.dtype) == ("lstm", torch.float32)
        and stack.batch_sizes is None
        and weights.weight_hr is None
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
    )
    wide = stack._replace(x=x.float(), hx=[state.float() for state in states])
    return rounded(wide.run_fused(cell), result_types(cell, x, states, weights, on_onednn))


def _cell(name: str, x: Tensor, hx: Tensor | Sequence[Tensor], *weights: Any) -> Any:
    states = [hx] if isinstance(hx, Tensor) else hx
    cell, named = STOCK[name], Weights(*weights)
    found = loop.find(cell, named) if x.dim() == 2 and fits(x, (*states, named.weight_hh)) else None
    batch, shapes = x.shape[0], [t.shape for t in (x, *states)]
    widths = (found.layer.input, *found.layer.widths) if found else ()
    if shapes != [(batch, width) for width in widths]:
        require_backed((x, *states, *weights), _WHAT)
        return getattr(torch, f"{name}_cell")(x, hx, *weights)
    initial = [state.unsqueeze(0) for state in states]
    h, _, *c = _run_fused(Pass(cell, x, [batch], initial, named, False, True, (), found))
    return (h, c[0].squeeze(0).clone()) if c else h  # A view cannot be detached in place.


def _direction(call: Pass) -> tuple[Tensor, ...]:
    if fits(call.x, (*call.initial, *call.weights)):
        return _run_fused(call._replace(fused=True))
    require_backed((call.x, *call.initial, *call.weights), _WHAT)
    return run_direction(call._replace(fused=False))


def _run_fused(call: Pass) -> tuple[Tensor, ...]:
    if not is_mixed(call.x):
        return run_direction(call)
    wide = call._replace(x=call.x.float(), initial=[state.float() for state in call.initial])
    return rounded(run_direction(wide), result_types(call.cell, call.x, call.initial, call.weights))


_STAND_INS: dict[Function, Function] = {
    **{getattr(torch, name): partial(_stack, name) for name in STOCK},
    **{getattr(torch, f"{name}_cell"): partial(_cell, name) for name in STOCK},
    run_direction: _direction,
}
_STOCK_FORWARDS = (nn.GRU.forward, nn.LSTM.forward, nn.RNN.forward)


class Fuser(override.Handler):
    """The handler that turns torch's calls into fused passes, which a capture then sees.

    Attributes:
        refusal: why it left the last call to torch, if it did.
    """

    rank: ClassVar[int] = 1
    refusal = ""

    @staticmethod
    def stand_in(function: Function) -> Function:
        return _STAND_INS.get(function, function)

    def wants(self, module: Any, args: tuple[Any, ...]) -> bool:
        if torch.compiler.is_compiling():  # It can compile a cell, but no whole layer.
            return isinstance(module, nn.RNNBase)
        self.refusal = _refusal(module, args[0] if args else None)
        return not self.refusal


class _ForGood(Fuser):
    """That of :func:`fuse`, which no optimizer takes away."""


def _refusal(module: Any, x: Any) -> str:
    if isinstance(x, Tensor) and not x.is_cpu:
        return "its input is not on the CPU"
    if _torch.is_intercepted() or override.is_traced():
        return "a mode or a tracer must see torch's operations"
    batch = x.shape[:-1].numel() if isinstance(x, Tensor) else 1
    is_step, is_short = isinstance(module, nn.RNNCellBase), False
    is_stock = binding.stock_forward(type(module)) in _STOCK_FORWARDS
    if is_stock and isinstance(x, Tensor) and x.dim() > 1:
        is_step = x.shape[module.batch_first and x.dim() == 3] == 1
        is_short = batch <= _FEW_ROWS and _weights(module) >= _LEAST_WEIGHTS
    if (is_step or is_short) and not torch.is_grad_enabled():
        return "torch is as fast for one time step or a few rows with no gradients"
    # For one time step, all that the kernels save is a pass over the weights' gradients.
    is_small = is_step and _weights(module) < _LEAST_WEIGHTS * max(1, batch / _SMALL_BATCH)
    if is_small and not torch.is_autocast_enabled("cpu"):
        return "torch is as fast for one time step of this size"
    is_narrow = is_step and any(weight.dtype in NARROW for weight in module.parameters())
    return "one time step does not repay widening its 16-bit weights" if is_narrow else ""


def _weights(module: Any) -> int:
    is_lstm, is_gru = (isinstance(module, k) for k in (nn.LSTM | nn.LSTMCell, nn.GRU | nn.GRUCell))
    gates = 4 if is_lstm else 3 if is_gru else 1
    return int(gates * module.hidden_size * (module.input_size + module.hidden_size))


def is_recurrent(module: nn.Module) -> bool:
    """Tell whether the kernels can run a module."""
    return isinstance(module, nn.RNNBase | nn.RNNCellBase)


def why_not(module: nn.Module, for_last_call: bool = True) -> str:
    """Say why a recurrent layer is not on the kernels, or nothing if it is."""
    fusers = [handler for handler in override.handlers(module) if isinstance(handler, Fuser)]
    if not fusers:
        return "kernels=False"
    for parameter in module.parameters():
        if not parameter.is_cpu or parameter.dtype not in (*library.DTYPES, *NARROW):
            return f"its weights are {parameter.dtype} on {parameter.device}"
    return (
        "the kernels were not built"
        if library.load() is None
        else fusers[0].refusal * for_last_call
    )


def describe(modules: Iterable[nn.Module]) -> str:
    """Say what runs the recurrent layers among ``modules``."""
    loaded = None if all(why_not(m, False) for m in modules if is_recurrent(m)) else library.load()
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
        if not any(type(handler) is _ForGood for handler in override.handlers(module)):
            override.attach(module, _ForGood())
    return model
