"""Choose the way by which the gradients of MPI ranks travel, the same on all of them."""

import os
import socket
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._flights import Flight, take
from ._overlap import cut
from ._own_group import StartError

_KINDS = {"nccl": "NCCL", "gloo": "Gloo", "mpi": "MPI"}


class _Place(NamedTuple):
    """What a rank asks for, and where its parameters are."""

    kind: str
    types: list[str]
    gpus: list[str]


def _place(parameters: Sequence[Tensor], kind: str) -> _Place:
    devices = {parameter.device for parameter in parameters}
    # An index would not tell: each rank may see another GPU as its number 0.
    ids = [torch.cuda.get_device_properties(d).uuid for d in devices if d.type == "cuda"]
    return _Place(kind, [d.type for d in devices], [f"{socket.gethostname()}/{own}" for own in ids])


def _obstacle(places: Sequence[_Place]) -> str:
    """Return why these ranks cannot form the group that the first asks for, if they cannot."""
    first, gpus = places[0], [gpu for place in places for gpu in place.gpus]
    if any(place.kind != first.kind for place in places):
        return "KFAC_GRU_TRANSPORT differs between ranks"
    if any(len(place.types) > 1 for place in places):
        return "a rank has several devices"
    if any(place.types != first.types for place in places):
        return "the ranks have different kinds of device"
    if first.kind == "NCCL" and len(set(gpus)) < len(gpus):
        return "ranks share a GPU"
    return ""


class Router:
    """Chooses anew for each set of parameters, and remembers a group that did not start."""

    def __init__(self) -> None:
        setting = os.environ.get("KFAC_GRU_TRANSPORT", "nccl")
        if setting not in _KINDS:
            raise ValueError(f"KFAC_GRU_TRANSPORT must be nccl, gloo or mpi, not {setting!r}")
        self._kind, self._failure = _KINDS[setting], ""

    def choose(self, parameters: list[Tensor], comm: Any, mpi: Any) -> tuple[Flight | None, str]:
        """Return what carries the buckets, or ``None`` for one blocking MPI sum. Collective.

        The words name that way, and the reason if it is a fallback.
        """
        places: list[_Place] = comm.allgather(_place(parameters, self._kind))
        device = parameters[0].device
        wants_group = any(p.kind == "Gloo" or (p.kind == "NCCL" and p.gpus) for p in places)
        obstacle = (_obstacle(places) or self._failure) if wants_group else ""
        if wants_group and not obstacle:
            try:
                return take(comm, mpi, self._kind, device), self._kind
            except StartError as error:
                obstacle = self._failure = f"{self._kind} did not start"
                warnings.warn(
                    f"{obstacle} ({error}), so gradients travel over MPI, which on GPUs is "
                    "slower. Set KFAC_GRU_TRANSPORT=mpi to go that way at once",
                    stacklevel=2,
                )
        overlaps = all(place.types == ["cpu"] for place in places) and len(cut(parameters)) > 1
        flight = take(comm, mpi, "MPI", device) if overlaps else None
        return flight, f"MPI ({obstacle})" if obstacle else "MPI"
