"""The mpi4py back end. Collectives on a GPU's data block: non-blocking ones can crash there."""

import os
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from . import _overlap
from ._communicator import Communicator
from ._routes import Router

_MAX_COUNT = 2**27  # Elements in one call, so that even its bytes fit a 32-bit integer.
# Where Open MPI, MPICH, MVAPICH and Slurm put a rank's place on its node.
_LOCAL_RANKS = (
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "MPI_LOCALRANKID",
    "MV2_COMM_WORLD_LOCAL_RANK",
    "SLURM_LOCALID",
)


def _import_mpi() -> Any:
    try:
        from mpi4py import MPI
    except ImportError as error:
        raise ImportError('MPI needs the "mpi" extra: pip install ".[mpi]"') from error
    except RuntimeError as error:
        raise ImportError(
            "mpi4py found no MPI library: load yours, or pip install mpich"
        ) from error
    return MPI


def local_device(comm: Any = None) -> torch.device:
    """Select and return this rank's GPU by its rank on the node, or the CPU if there is none.

    Collective over ``comm``, which defaults to ``MPI.COMM_WORLD``. With more ranks than GPUs,
    ranks share them in turn. Call it before you import ``mpi4py.MPI``, which starts MPI: by then
    UCX has chosen the network card, which should be the one next to the GPU.
    """
    for name in _LOCAL_RANKS if comm is None else ():
        if name in os.environ:
            _select(int(os.environ[name]))
            break
    mpi = _import_mpi()
    node = (mpi.COMM_WORLD if comm is None else comm).Split_type(mpi.COMM_TYPE_SHARED)
    rank = node.Get_rank()
    node.Free()
    return _select(rank)


def _select(rank: int) -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    torch.cuda.synchronize(device)  # Creates the context, which is what MPI looks for.
    return device


def _is_cuda_aware() -> bool:
    """Take the user's word alone. Open MPI 4 reports CUDA support even where it is switched off."""
    setting = os.environ.get("KFAC_GRU_CUDA_AWARE_MPI", "0")
    if setting not in ("0", "1"):
        raise ValueError(f"KFAC_GRU_CUDA_AWARE_MPI must be 0 or 1, not {setting!r}")
    return setting == "1"


def _abort_job(report: Callable[..., object], mpi: Any, *error: object) -> None:
    """An exception hook that ends all ranks, which would else wait for this one for ever."""
    try:
        report(*error)
        sys.stdout.flush()
        sys.stderr.flush()
    finally:
        mpi.COMM_WORLD.Abort(1)


class MPICommunicator(Communicator):
    """An mpi4py communicator."""

    def __init__(self, comm: Any) -> None:
        super().__init__()
        mpi = _import_mpi()
        if not isinstance(comm, mpi.Intracomm):
            raise TypeError(
                f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, not {comm!r}; "
                "for torch.distributed, pass the DistributedDataParallel model and no comm"
            )
        self._comm = comm
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self.owns_gradients = self.size > 1
        self._cuda_aware, self._router = _is_cuda_aware(), Router()
        self._mirrors: dict[str, Tensor] = {}
        self._overlap: _overlap.Overlap | None = None
        self._key: object = []
        if self.size > 1:
            self.transport = "chosen at the first step"
            if getattr(sys.excepthook, "func", None) is not _abort_job:
                sys.excepthook = partial(_abort_job, sys.excepthook, mpi)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_overlap": None, "_key": []}

    def sum_gradients(self, grads: dict[Tensor, Tensor], weight: float, totals: Tensor) -> None:
        if (key := [(id(p), p.shape, p.dtype, p.device) for p in grads]) != self._key:
            if self._overlap is not None:
                self._overlap.abandon()
            self._overlap = None  # Frees its buffers and its group for the next.
            mpi, self._key = _import_mpi(), key
            flight, self.transport = self._router.choose([*grads], self._comm, mpi)
            self._overlap = None if flight is None else _overlap.Overlap([*grads], flight, mpi)
        if self._overlap is None:
            return super().sum_gradients(grads, weight, totals)

        def on_any_rank(flag: bool) -> bool:
            flags = totals.new_full((1,), flag)
            self.sum("gradients", [totals, flags])
            return bool(flags)

        return self._overlap.sum(grads, weight, on_any_rank)

    def gather_objects(self, value: Any) -> list[Any]:
        return list(self._comm.allgather(value))

    def broadcast_exactly(self, tensor: Tensor) -> None:
        """Give ``tensor``, of any type, the bytes that it has on rank 0."""
        host = tensor.detach().to("cpu", copy=True).contiguous()
        self._broadcast("weights", host.view(-1).view(torch.uint8), 0)
        tensor.detach().copy_(host)

    def _allreduce(self, purpose: str, flat: Tensor) -> None:
        self._exchange(purpose, flat, partial(self._comm.Allreduce, _import_mpi().IN_PLACE))

    def _broadcast(self, purpose: str, flat: Tensor, root: int) -> None:
        self._exchange(purpose, flat, partial(self._comm.Bcast, root=root))

    def _needs_mirror(self, flat: Tensor) -> bool:
        return not (flat.is_cpu or (flat.is_cuda and self._cuda_aware))

    def _exchange(self, purpose: str, flat: Tensor, collective: Callable[[Any], None]) -> None:
        """Run a collective on ``flat``, as messages in memory that this MPI can reach."""
        reachable = flat
        if self._needs_mirror(flat):
            mirror = self._mirrors.get(purpose)
            if mirror is None or len(mirror) < len(flat) or mirror.dtype != flat.dtype:
                mirror = torch.empty_like(flat, device="cpu", pin_memory=flat.is_cuda)
                self._mirrors[purpose] = mirror
            reachable = mirror[: len(flat)].copy_(flat)
        elif flat.is_cuda:
            torch.cuda.current_stream(flat.device).synchronize()  # MPI knows no streams.
        mpi = _import_mpi()
        kind = {torch.uint8: mpi.BYTE, torch.float32: mpi.FLOAT, torch.float64: mpi.DOUBLE}
        for chunk in filter(len, reachable.split(_MAX_COUNT)):
            collective((mpi.buffer.fromaddress(chunk.data_ptr(), chunk.nbytes), kind[flat.dtype]))
        if reachable is not flat:
            flat.copy_(reachable)
