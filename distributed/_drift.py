"""Notice replicas that have parted."""

import sys
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from ._communicator import Communicator
from ._packing import as_real

_TOLERANCE = 1e-4  # Of a parameter's norm: unlike processors may round differently.


def _fingerprints(tensors: Sequence[Tensor]) -> Tensor:
    """Return each tensor's norm and sum, as ``[tensors, 2]``."""
    wide = (as_real(t.detach().to(torch.promote_types(t.dtype, torch.float32))) for t in tensors)
    return torch.stack([torch.stack([t.norm(), t.sum()]).to(tensors[0].device) for t in wide])


def identity(parameter: Tensor, with_gradient: bool) -> list[object]:
    """Return what is equal on all ranks for a parameter that they keep equal."""
    grad = parameter.grad if with_gradient else None
    tensors = [parameter] if grad is None else [parameter, grad.to_dense()]
    return [tuple(parameter.shape), _fingerprints(tensors).nan_to_num().tolist()]


def require_same_weights(group: Communicator, weights: dict[str, Tensor]) -> None:
    """Raise on every rank if any rank's weights differ from those of rank 0. Collective."""
    ours = _fingerprints(list(weights.values()))
    first = ours.clone()
    group.share("checks", [first], [0])
    slack = ours.new_tensor([max(_TOLERANCE, torch.finfo(w.dtype).eps) for w in weights.values()])
    parted = ((ours - first).abs().amax(1) > slack * first[:, 0]).to(ours)
    group.sum("checks", [parted])
    for name, ranks in zip(weights, parted.tolist(), strict=True):
        if ranks:
            raise RuntimeError(
                f"the replicas have drifted apart: on {ranks:.0f} of {group.size} ranks, {name} "
                "differs from rank 0's. Likely causes: a rate or schedule that differs by rank; a "
                "backward pass after average_gradients(), or a step after one under no_sync(); "
                "weights or gradients that are loaded or edited on some ranks only"
            )


class Bystander:
    """Watches a ``torch.distributed`` job that the optimizer has no part in.

    Its ranks may train unrelated models, so no collective is safe. They meet in the job's store
    instead, under a key made of the gradient. Equal gradients at unequal weights mean that the
    user averages them, while each rank preconditions with factors of its own.
    """

    def __init__(self) -> None:
        self._steps = 0
        self._key: str | None = None

    def check(self, parameters: Sequence[Tensor]) -> None:
        """Compare at steps 2, 4, 8 and so on, and raise a step later, when all have done so."""
        self._steps += 1
        store = _torch.default_store()
        key, self._key = self._key, None
        if key is not None and store.check([f"{key}/parted"]):
            raise RuntimeError(
                "the replicas have drifted apart: the ranks share their gradients, but the "
                "optimizer does not know the ranks, so each has used curvature of its own. Wrap "
                "the model in DistributedDataParallel instead of averaging the gradients by hand"
            )
        grads = [p.grad for p in parameters if p.grad is not None and not p.grad.is_sparse]
        if self._steps > 1 and self._steps.bit_count() == 1 and grads:
            prints = _fingerprints(grads)
            if prints.isfinite().all() and prints.any():
                self._key = f"kfac_gru/drift/{self._steps}/{_digest(prints)}"
                weights = _digest(_fingerprints(parameters))
                if store.compare_set(self._key, "", weights) != weights.encode():
                    store.add(f"{self._key}/parted", 1)


def _digest(values: Tensor) -> str:
    return str(hash(tuple(values.nan_to_num().flatten().tolist())))


def mpi_world_size() -> int:
    """Count the job's MPI ranks, without starting MPI if the program has not."""
    mpi = sys.modules.get("mpi4py.MPI")
    running = mpi is not None and mpi.Is_initialized() and not mpi.Is_finalized()
    return int(mpi.COMM_WORLD.Get_size()) if mpi is not None and running else 1
