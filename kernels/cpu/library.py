"""Load the build of the library that suits this processor, and call it."""

import ctypes
import platform
import warnings
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from .._memory import address, is_strided

CPU, DTYPES = torch.device("cpu"), (torch.float32, torch.float64)


class Library(NamedTuple):
    """The functions that the sources mark ``EXPORT``, and the name of their instruction set."""

    functions: ctypes.CDLL
    instruction_set: str


class _Threads(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("count", ctypes.c_int64), ("bfloat16", ctypes.c_int64))


def builds() -> dict[str, Path]:
    """Return the file of each instruction set that torch uses here, the widest first."""
    baseline = "NEON" if platform.machine() in ("aarch64", "arm64") else "baseline"
    names = {"AVX512": "avx512", "AVX2": "avx2", baseline: "baseline"}
    first = {"AVX512": 0, "AVX2": 1}.get(torch.backends.cpu.get_cpu_capability(), 2)
    folder = Path(__file__).parent
    return {name: folder / f"lib{stem}.so" for name, stem in list(names.items())[first:]}


@cache
def load() -> Library | None:
    """Return the library, or warn once and return ``None`` if it was not built."""
    for name, path in builds().items():
        try:
            return Library(ctypes.CDLL(str(path)), name)
        except OSError as error:
            problem = error
    warnings.warn(
        f"kfac_gru's CPU kernels are missing ({problem}), so recurrent layers run on torch's own "
        "code: the results are the same, but a step takes several times as long. To build them, "
        "install GCC or Clang and then kfac_gru again, with pip's --no-cache-dir.",
        stacklevel=2,
    )
    return None


@cache
def _team_starter() -> int | None:
    """Find the entry point of the OpenMP runtime that torch itself is linked to, if it has one."""
    start = getattr(ctypes.CDLL(_torch.extension_file()), "GOMP_parallel", None)
    return None if start is None else ctypes.cast(start, ctypes.c_void_p).value


def fits(x: Tensor, others: Iterable[Tensor | None], contiguous: bool = False) -> bool:
    """Tell whether the library can take a call's tensors, which otherwise belong to torch."""
    tensors, dtype = [t for t in (x, *others) if t is not None], x.dtype
    return (
        dtype in DTYPES
        and all(is_strided(t, dtype, CPU) and t.numel() for t in tensors)
        and (not contiguous or all(map(Tensor.is_contiguous, tensors)))
        and load() is not None
    )


def serves(x: Tensor, others: Iterable[Tensor | None], contiguous: bool = False) -> bool:
    """Tell whether it :func:`fits`, and no mode must see each of torch's operations."""
    return not _torch.is_intercepted() and fits(x, others, contiguous)


def pointer(tensor: Tensor | None) -> ctypes.c_void_p:
    """Return a pointer argument."""
    return ctypes.c_void_p(address(tensor))


def call(name: str, dtype: torch.dtype, *arguments: Any) -> None:
    """Run ``kfac_<name>`` on torch's threads. Every function takes those first, then the type.

    With bfloat16 the arrays hold floats, which products round where that is faster.
    """
    loaded = load()
    threads = _Threads(_team_starter(), torch.get_num_threads(), dtype == torch.bfloat16)
    assert loaded is not None
    function = getattr(loaded.functions, f"kfac_{name}")
    if function(ctypes.byref(threads), dtype == torch.float64, *arguments):
        raise MemoryError(f"no memory is left for the buffers of the CPU kernel {name!r}")
