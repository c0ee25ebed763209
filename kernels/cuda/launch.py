"""Compile the ``.cu`` files with CuPy, and launch them on torch's memory and stream."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import resources, util
from typing import Any

import numpy as np
import torch
from torch import Tensor

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
WARP = 32
_THREADS = 256
_MAX_BLOCKS = 65535  # The kernels stride over whatever the grid does not cover.

Launch = Callable[..., None]


@cache
def _cupy_works(device: torch.device) -> bool:
    if util.find_spec("cupy") is None:
        extra = f"cuda{str(torch.version.cuda).partition('.')[0]}"
        if torch.version.cuda is not None:
            warnings.warn(
                "without CuPy a step is over a thousand small operations on the GPU. The results "
                f'are the same, but for speed run: pip install "kfac-gru[{extra}]"',
                stacklevel=2,
            )
        return False
    try:
        with _on_torch_stream(device):
            _compile("get_g", torch.float32).compile()
    except Exception as error:  # CuPy's failures share no base class.
        warnings.warn(
            f"CuPy cannot build kernels here ({error!r}), so their torch twins run instead. "
            "It must be version 14 or later, and match torch's CUDA version.",
            stacklevel=2,
        )
        return False
    return True


def serves(tensor: Tensor) -> bool:
    """Tell whether ``tensor`` goes to a CUDA kernel rather than to its torch twin."""
    return tensor.is_cuda and tensor.dtype in DTYPES and _cupy_works(tensor.device)


def multiprocessors(like: Tensor) -> int:
    """Count those of a tensor's GPU. Any other device is one."""
    if not like.is_cuda:
        return 1
    return int(torch.cuda.get_device_properties(like.device).multi_processor_count)


_PROVEN: dict[tuple[str, torch.device, torch.dtype], bool] = {}


def proven(name: str, like: Tensor, trial: Callable[[bool], Tensor]) -> bool:
    """Tell whether a kernel agrees with its twin on this device and type, and warn once if not.

    At the first use, ``trial(True)`` runs a small problem with the kernel, and ``trial(False)``
    with the twin.
    """
    key = name, like.device, like.dtype
    if key not in _PROVEN:
        try:
            torch.testing.assert_close(trial(True), trial(False), rtol=1e-2, atol=1e-3)
            _PROVEN[key] = True
        except Exception as error:  # CuPy's failures share no base class.
            _PROVEN[key] = False
            warnings.warn(
                f"the CUDA kernel {name!r} failed its check on {like.device} ({error!r}), so its "
                "torch twin runs instead: the result is the same, but a step takes longer",
                stacklevel=2,
            )
    return _PROVEN[key]


def source(name: str, dtype: torch.dtype) -> str:
    """Return the self-contained source of kernel ``name`` for one storage type."""
    here, above = (resources.files(p) for p in (__package__, __package__.rpartition(".")[0]))
    files = [(here / file).read_text(encoding="utf-8") for file in ("scalar.cuh", f"{name}.cu")]
    text = "\n".join([f"#define SCALAR {str(dtype).removeprefix('torch.')}", *files])
    for header in ("step.h", "fold.h", "records.h"):
        text = text.replace(f'#include "{header}"', (above / header).read_text(encoding="utf-8"))
    return text


@cache
def _compile(name: str, dtype: torch.dtype) -> Any:
    import cupy

    return cupy.RawKernel(source(name, dtype), name)


@contextmanager
def _on_torch_stream(device: torch.device) -> Iterator[None]:
    import cupy

    stream = torch.cuda.current_stream(device)
    # CuPy's own Device would set the previous GPU when it ends, which creates a context there.
    with torch.cuda.device(device), cupy.cuda.Stream.from_external(stream):
        yield


def _by_value(argument: Any) -> Any:
    if isinstance(argument, np.ndarray):
        return argument
    if isinstance(argument, Tensor):
        return np.uint64(argument.data_ptr())
    return np.int64(argument or 0)


@contextmanager
def kernel(name: str, like: Tensor) -> Iterator[Launch]:
    """Yield ``launch(count, *arguments)``, which runs kernel ``name`` over ``count`` elements.

    The type and device are those of ``like``. Tensor arguments must be contiguous and are passed
    as addresses, ``None`` as a null pointer, integers as 64 bits, and a NumPy record as a struct.
    """
    with _on_torch_stream(like.device):
        compiled = _compile(name, like.dtype)

        def launch(count: int, *arguments: Any) -> None:
            if count:
                blocks = min(-(-count // _THREADS), _MAX_BLOCKS)
                compiled((blocks,), (_THREADS,), tuple(map(_by_value, arguments)))

        yield launch
