"""Every private name of torch that the package uses.

A torch release may drop any of them. Each then has a fallback that gives the same results more
slowly, or it raises, when it is first needed, an error that names it and the torch version.
"""

import pkgutil
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cache, partial
from operator import attrgetter
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn

_T = TypeVar("_T")


def _lacking(name: str, *_: Any, **__: Any) -> NoReturn:
    raise ImportError(
        f"kfac_gru needs {name}, which torch {torch.__version__} does not have: upgrade "
        "kfac_gru, or install a torch release that its README lists as tested"
    )


def _function(name: str, fallback: Callable[..., Any] | None = None) -> Callable[..., Any]:
    try:
        return pkgutil.resolve_name(name)  # type: ignore[no-any-return]
    except (ImportError, AttributeError):
        return fallback or partial(_lacking, name)


def _attribute(name: str) -> Callable[[Any], Any]:
    get = attrgetter(name)

    def read(owner: Any) -> Any:
        try:
            return get(owner)
        except AttributeError:
            _lacking(f"{type(owner).__name__}.{name}")

    return read


def _class(name: str) -> type:
    """Without the class, nothing is an instance of it."""
    return _function(name, type("Absent", (), {}))  # type: ignore[return-value]


def _always(value: bool) -> Callable[..., bool]:
    return lambda *_: value


def _one_by_one(method: str) -> Callable[..., Any]:
    def run(tensors: Sequence[Tensor], *others: Any) -> list[Tensor]:
        columns = [o if isinstance(o, Sequence) else [o] * len(tensors) for o in others]
        return [getattr(t, method)(*rest) for t, *rest in zip(tensors, *columns, strict=True)]

    return run


# Arithmetic on lists of tensors.
each_norm = _function("torch._foreach_norm", _one_by_one("norm"))
each_copy_ = _function("torch._foreach_copy_", _one_by_one("copy_"))
each_add_ = _function("torch._foreach_add_", _one_by_one("add_"))
each_div_ = _function("torch._foreach_div_", _one_by_one("div_"))

# What native code may touch. Without an answer, the call is left to torch.
has_storage = _function("torch._C._has_storage", _always(False))
is_lazy_zero = _function("torch.Tensor._is_zerotensor", _always(True))
_dispatch_modes = _function("torch._C._len_torch_dispatch_stack", _always(True))


def is_intercepted() -> bool:
    """Tell whether a dispatch mode or forward-mode differentiation must see each operation."""
    return bool(_dispatch_modes()) or getattr(torch.autograd.forward_ad, "_current_level", 0) >= 0


def extension_file() -> str:
    """Return the library through which torch's OpenMP runtime can be found."""
    return _attribute("_C.__file__")(torch)  # type: ignore[no-any-return]


# Tracing.
_is_tracing = _function("torch._C._is_tracing", torch.jit.is_tracing)  # type: ignore[attr-defined]
_in_functorch = _function("torch._C._are_functorch_transforms_active")
_pre_dispatch_modes = _function("torch._ops._len_torch_dispatch_stack_pre_dispatch")
_proxy_mode = _function("torch.fx.experimental.proxy_tensor.get_proxy_mode")
_function_modes = _function("torch.overrides._get_current_function_mode_stack")
_DeviceMode = _class("torch.utils._device.DeviceContext")
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")


def is_transformed() -> bool:
    """Tell whether a tracer or ``torch.func`` is at work."""
    if _is_tracing() or _in_functorch() or _pre_dispatch_modes():
        return True
    return bool(_dispatch_modes()) and _proxy_mode() is not None


def function_modes() -> list[Any]:
    """Return the function modes at work, but for those that only choose a device."""
    return [mode for mode in _function_modes() if not isinstance(mode, _DeviceMode)]


def is_exporting() -> bool:
    """In torch 2.11, the public function is also true under ``torch.compile``."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


# torch.compile.
forget_compiled = _function("torch._dynamo.reset_code_caches", torch.compiler.reset)
_skip_code = _function("torch._dynamo.eval_frame.skip_code", _always(False))


def never_compile_alone(function: Callable[..., Any]) -> None:
    """Let torch.compile trace a function as a part of another, but give it no graph of its own."""
    _skip_code(function.__code__)


def opaque(by_identity: dict[int, Any]) -> property:
    """Return a look-up in a table, which torch.compile reads and guards as a plain attribute.

    It takes a property with a built-in getter for native code, which it does not trace. A class
    shows ``None`` in its place, or TorchScript would compile it.
    """

    def look_up(_: property, owner: Any, kind: Any = None) -> Any:
        return by_identity.get(id(owner))

    never_compile_alone(look_up)
    return type("Opaque", (property,), {"__get__": partial(look_up)})(id)  # type: ignore[no-any-return]


# The running backward pass. A graph that counts as retained costs only a copy.
graph_is_retained = _function(
    "torch._C._autograd._get_current_graph_task_keep_graph", _always(True)
)
backward_id = _function("torch._C._current_graph_task_id")
will_run = _function("torch._C._will_engine_execute_node")
after_backward = _function("torch.autograd.Variable._execution_engine.queue_callback")
version = _attribute("_version")
running_node = _function("torch._C._current_autograd_node")
_saved_hooks = _function("torch._C._autograd._top_saved_tensors_default_hooks", _always(True))
_force_dispatch = _function("torch._C._ForceDispatchKeyGuard")
_dispatch_sets = [_function(f"torch._C._dispatch_tls_local_{s}clude_set") for s in ("in", "ex")]


def running_node_id() -> int:
    """Return a number that is the same in each backward pass through the running node."""
    return _attribute("_sequence_nr")(running_node())()  # type: ignore[no-any-return]


def cudnn_reserve(node: Any) -> Tensor | None:
    """Return the reserve space that a node of cuDNN holds, if it can be had with no side effect.

    Under checkpointing or offloading, asking for the buffer would make another one.
    """
    return getattr(node, "_saved_result3", None) if _saved_hooks(True) is None else None


# The classes of autograd's nodes. `tests/test_private_names.py` notices one that is renamed.
_MOVING = re.compile(
    r"(T|Transpose|Permute|(Unsafe)?View|ReshapeAlias|Unsqueeze|Squeeze|Expand|Slice|Select"
    r"|(Unsafe)?Split(WithSizes)?|Unbind|Cat|Stack)Backward\d"
)
_MIXING = re.compile(
    r"Mm|Add[bm]|Bmm|Baddbmm|Linear|Matmul|Conv|Embedding|Index|Gather|_Tap|_Sweep"
)


def nature(node: Any) -> str:
    """Tell whether a node is "moving" entries, "mixing" them into an activation, or "other"."""
    name = type(node).__name__
    return "moving" if _MOVING.fullmatch(name) else "mixing" if _MIXING.match(name) else "other"


def is_product_by_entry(node: Any) -> bool:
    """Tell whether a node is that of ``a * b``."""
    return type(node).__name__ == "MulBackward0"


def is_cudnn_node(node: Any) -> bool:
    """Tell whether a node is that of cuDNN's recurrent layers."""
    return type(node).__name__.startswith("CudnnRnnBackward")


#: For each output of a node's operation, what has its ``shape``.
outputs = _attribute("_input_metadata")


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_saved_")]


def saved_arguments(node: Any) -> list[Any]:
    """Return the sizes and dimensions that the node of a view, or of a join, has kept."""
    own = [getattr(node, name) for name in _saved_names(node.__class__)]
    inputs = [None if n is None else tuple(outputs(n)[nr].shape) for n, nr in node.next_functions]
    return [*own, *inputs]


# Activation checkpointing. Where it cannot be recognized, each pass chooses its path anew.
def _unpacker(owner: str) -> Any:
    hooks = _saved_hooks(True)
    unpack = hooks[1] if isinstance(hooks, tuple) else None
    return hooks if getattr(unpack, "__qualname__", "").startswith(owner) else None


def checkpoint_frame() -> Any:
    """Return what belongs to the checkpoint whose first pass is running, or ``None``."""
    if (hooks := _unpacker("_checkpoint_hook.")) is None:
        return None
    cells = dict(zip(hooks[0].__code__.co_freevars, hooks[0].__closure__, strict=True))
    return cells["frame"].cell_contents if "frame" in cells else _lacking("a checkpoint's frame")


def is_recomputing() -> bool:
    """Tell whether a checkpoint is repeating its pass."""
    return _unpacker("_recomputation_hook.") is not None


recomputation = _attribute("recompute_fn")


def set_recomputation(frame: Any, function: Callable[..., Any]) -> None:
    """Replace what a checkpoint runs to get its tensors back."""
    frame.recompute_fn = function


@cache
def _plain_dispatch() -> tuple[Any, ...]:
    with ThreadPoolExecutor(1) as thread:  # A new thread is in no operator and in no mode.
        return tuple(thread.submit(read).result() for read in _dispatch_sets)


def outside_operator() -> AbstractContextManager[None]:
    """Return a context in which the code of a custom operator dispatches as plain code does."""
    return _force_dispatch(*_plain_dispatch())  # type: ignore[no-any-return]


# Modules. Unlike the public iterators, these dictionaries are cheap and keep shared entries.
own_parameters: Callable[[nn.Module], dict[str, nn.Parameter | None]] = _attribute("_parameters")
own_children: Callable[[nn.Module], dict[str, nn.Module | None]] = _attribute("_modules")
CompiledModule = _class("torch._dynamo.OptimizedModule")
#: The method that runs a module's hooks and its ``forward``.
CALL = "_call_impl"
is_joining = _attribute("_join_config.enable")
default_store = _function("torch.distributed.distributed_c10d._get_default_store")
replicated_parameters = _attribute("_module_parameters")


def is_built(module: nn.Module) -> bool:
    """Tell whether ``nn.Module.__init__`` has run."""
    return "training" in vars(module)


def is_sharded(parameter: Tensor) -> bool:
    """Tell whether FSDP or tensor parallelism holds a parameter."""
    return hasattr(parameter, "device_mesh") or hasattr(parameter, "_fsdp_flattened")


def is_exempt(parameter: Tensor) -> bool:
    """Tell whether a parameter has the mark by which state-space models ask for no decay."""
    return bool(getattr(parameter, "_no_weight_decay", False))


def list_recurrent_weights(layer: nn.RNNBase, names: Iterable[list[str]]) -> None:
    """Tell a recurrent layer the names of its parameters, for each layer and direction."""
    layer._all_weights = list(names)
    layer._flat_weights_names = [name for own in layer._all_weights for name in own]
    _attribute("_init_flat_weights")(layer)()


def is_saving_by_keys() -> bool:
    """Tell whether ``torch.distributed.checkpoint`` asks for a state, and does not flatten it."""
    frames = [frame for frame, _ in traceback.walk_stack(sys._getframe(1))]
    package = "torch.distributed.checkpoint."
    theirs = [f for f in frames if str(f.f_globals.get("__name__")).startswith(package)]
    options = (frame.f_locals.get("info") for frame in theirs)
    return bool(theirs) and not any(getattr(o, "flatten_optimizer_state_dict", 0) for o in options)


def unscales_by_itself(optimizer: type[_T]) -> type[_T]:
    """Have ``GradScaler`` leave an overflow to ``step()``: no wait for a GPU, and no rank skips.

    A torch that ignores this unscales and skips as it does for any optimizer.
    """
    optimizer._step_supports_amp_scaling = True  # type: ignore[attr-defined]
    return optimizer


# Nested containers of tensors.
map_only = _function("torch.utils._pytree.tree_map_only")
map_with_path = _function("torch.utils._pytree.tree_map_with_path")
path_text = _function("torch.utils._pytree.keystr")


#: Stands in for a weight where each example gets a gradient, and answers few questions.
ExpandedWeight = _class("torch.nn.utils._expanded_weights:ExpandedWeight")
