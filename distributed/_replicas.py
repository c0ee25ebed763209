"""Keep the copies of a model identical: the same start, and the same gradients."""

from collections.abc import Sequence
from itertools import zip_longest

import torch
from torch import Tensor

from ._communicator import Communicator
from ._mpi import MPICommunicator
from ._packing import as_real

IN_GROUPS = " in its groups"
_SHARDED = (
    ". Every rank must train all parameters: in place of ZeroRedundancyOptimizer, "
    "use KFAC itself, with share_preconditioning=True to share out its work"
)


def synchronize(group: Communicator, tensors: dict[str, Tensor], settings: Sequence[str]) -> None:
    """Check that all ranks have the same tensors and settings; under MPI, copy rank 0's values."""
    described = [
        f"{name} {tuple(t.shape)} {t.dtype}{' (trained)' if t.requires_grad else ''}"
        for name, t in tensors.items()
    ]
    first, *others = group.gather_objects([*described, *settings])
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip_longest(first, other, fillvalue="nothing more"):
            if ours != theirs:
                hint = _SHARDED if ours.endswith(IN_GROUPS) or theirs.endswith(IN_GROUPS) else ""
                raise ValueError(
                    "the model or its settings differ between ranks: "
                    f"rank 0 has {ours}, where rank {rank} has {theirs}{hint}"
                )
    if isinstance(group, MPICommunicator):
        for tensor in tensors.values():
            group.broadcast_exactly(tensor)


def share_buffers(group: Communicator, buffers: Sequence[Tensor], had_batch: bool) -> None:
    """Give all ranks the ``buffers`` of the first rank that had a batch."""
    working = torch.zeros(group.size)
    working[group.rank] = had_batch
    group.sum("workers", [working])
    # The empty tensor makes the message float64, which holds a count of batches exactly.
    tensors = [*buffers, buffers[0].new_empty(0, dtype=torch.float64)]
    group.share("buffers", tensors, [int(working.argmax())] * len(tensors))


def average_gradients(
    group: Communicator, parameters: Sequence[Tensor], weight: float, step: int
) -> float:
    """Replace each ``.grad`` by its weighted mean over ranks, and return this rank's share.

    A missing gradient counts as zero, and stays missing only if no rank has one.
    """
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if not trained:
        return 1 / group.size
    phase = step % 251  # Small enough for an exact sum in float32.
    header = [phase, weight, *(float(weight > 0 and p.grad is not None) for p in trained)]
    grads = [_weighted(parameter, weight) for parameter in trained]
    totals = torch.tensor(header, dtype=grads[0].dtype.to_real(), device="cpu")
    group.sum_gradients(dict(zip(trained, map(as_real, grads), strict=True)), weight, totals)
    phases, total, *present = totals.tolist()
    if phases != phase * group.size:
        raise RuntimeError("the ranks are at different steps: load a checkpoint on every rank")
    for parameter, grad, count in zip(trained, grads, present, strict=True):
        parameter.grad = grad.div_(total).to(parameter.dtype) if count else None
    return float(weight / total) if total else 0.0


def _weighted(parameter: Tensor, weight: float) -> Tensor:
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    if parameter.grad is None or weight == 0:
        return torch.zeros_like(parameter, dtype=dtype)
    grad = parameter.grad.to_dense().to(dtype).resolve_conj()
    return grad if weight == 1 else grad.mul_(weight)
