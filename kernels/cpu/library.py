"""Load the build of the library that suits this processor."""

import ctypes
import platform
import warnings
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch


class Library(NamedTuple):
    """The functions that the sources mark ``EXPORT``, and the name of their instruction set."""

    functions: ctypes.CDLL
    instruction_set: str


class _Threads(ctypes.Structure):
    _fields_ = (("start", ctypes.c_void_p), ("count", ctypes.c_int64))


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
    start = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if start is None else ctypes.cast(start, ctypes.c_void_p).value


def threads() -> Any:
    """Return the ``const Threads*`` argument that stands for torch's threads."""
    return ctypes.byref(_Threads(_team_starter(), torch.get_num_threads()))
