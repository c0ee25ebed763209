"""Build the .cu sources with the host's C++ compiler, and launch them the way CuPy does."""

import ctypes
import subprocess
import sys
from contextlib import nullcontext
from functools import cache
from pathlib import Path
from types import SimpleNamespace

from kfac_gru.kernels.cuda import launch as _launch

PRELUDE = """
#define __device__
#define __global__
#define __launch_bounds__(...)
#define WARP 1
#define __syncwarp()
#define __shfl_xor_sync(mask, value, lanes) 0
#include <math.h>
struct { unsigned int x; } blockIdx, blockDim, threadIdx, gridDim;
extern "C" void place(unsigned block, unsigned blocks, unsigned thread, unsigned threads) {
  blockIdx.x = block; gridDim.x = blocks; threadIdx.x = thread; blockDim.x = threads;
}
"""


@cache
def build(source, folder, prelude=PRELUDE, level="-O1"):
    library = folder / f"{abs(hash(prelude + source))}.so"
    command = [
        "c++",
        level,
        "-Wall",
        "-Wno-unknown-pragmas",
        "-Werror",
        "-shared",
        "-fPIC",
        "-xc++",
        "-",
        "-o",
        library,
    ]
    subprocess.run(command, input=prelude + source, text=True, check=True)
    return ctypes.CDLL(str(library))


class Words(ctypes.Structure):
    _fields_ = (("word", ctypes.c_int64 * 480),)


def _argument(value):
    assert value.size == 1
    return ctypes.c_int64(int(value)) if value.nbytes == 8 else Words.from_buffer_copy(value)


def run_in_warps(source, folder, blocks, threads, arguments, backwards, name="step"):
    library = build(source, folder, Path(__file__).with_name("warps.h").read_text(), "-O0")
    values = (ctypes.c_int64 * 11)(*map(int, arguments))
    parted = library.run_warps(getattr(library, name), values, blocks, threads, backwards)
    assert not parted, "the lanes stopped at different places"


def install(monkeypatch, folder, lanes=1, backwards=False):
    """Route CPU tensors through the launcher, with a CuPy whose threads run one after another."""

    def raw_kernel(source, name):
        if lanes > 1 and "__shfl" in source:
            return lambda grid, block, own: run_in_warps(
                source, folder, *grid, *block, own, backwards, name
            )
        library = build(source, folder)

        def run(grid, block, arguments):
            values = [_argument(argument) for argument in arguments]
            for index in range(grid[0] * block[0]):
                library.place(index // block[0], grid[0], index % block[0], block[0])
                getattr(library, name)(*values)

        return run

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(RawKernel=raw_kernel))
    monkeypatch.setattr(_launch, "_compile", _launch._compile.__wrapped__)
    monkeypatch.setattr(_launch, "serves", lambda tensor: True)
    monkeypatch.setattr(_launch, "_on_torch_stream", lambda device: nullcontext())
    monkeypatch.setattr(_launch, "_PROVEN", {})
    # So few threads that each must stride over several elements.
    monkeypatch.setattr(_launch, "_THREADS", max(4, 2 * lanes))
    monkeypatch.setattr(_launch, "_MAX_BLOCKS", 3)
