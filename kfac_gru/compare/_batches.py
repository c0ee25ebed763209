"""Streams of batches, split among ranks and moved to a device."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from .. import _torch
from ._errors import SetupError
from ._task import Task


def stream(task: Task, seed: int) -> Iterator[Any]:
    """The task's training batches for `seed`, without end."""
    generator = torch.Generator().manual_seed(seed)
    while True:
        empty = True
        for batch in task.batches(generator):
            empty = False
            yield batch
        if empty:
            raise SetupError(f"task {task.name}: batches() must give new batches on every call")


def epoch(count: int, batch: int, generator: torch.Generator) -> Tensor:
    """Shuffled indices below `count`, one full batch a row."""
    batch = min(batch, count)
    return torch.randperm(count, generator=generator)[: count - count % batch].view(-1, batch)


def spread(rows: Tensor, most: int) -> Tensor:
    """At most `most` of `rows`, evenly spaced."""
    count = min(most, len(rows))
    return rows[torch.arange(count) * len(rows) // count]


def place(batch: Any, device: torch.device, rank: int = 0, ranks: int = 1) -> Any:
    """Every `ranks`-th example of `batch`, from number `rank` on, on `device`.

    Tensors named as lengths stay where they are: ``pack_padded_sequence`` takes them on a CPU only.
    """

    def placed(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, Mapping):  # One that is not a dict, and so not known to torch.
            return place(dict(leaf), device, rank, ranks)
        if isinstance(leaf, PackedSequence):
            if ranks > 1:
                examples = _shard(unpack_sequence(leaf), rank, ranks)
                leaf = pack_sequence(examples, enforce_sorted=False)
            return leaf.to(device)
        if not isinstance(leaf, Tensor):
            return leaf
        if ranks > 1 and leaf.ndim:
            leaf = _shard(leaf, rank, ranks)
        return leaf if _torch.path_text(path).rstrip("']").endswith("lengths") else leaf.to(device)

    return _torch.map_with_path(placed, batch, is_leaf=lambda x: isinstance(x, PackedSequence))


def _shard(examples: Any, rank: int, ranks: int) -> Any:
    if len(examples) < ranks:
        raise SetupError(f"a batch of {len(examples)} cannot be split among {ranks} ranks")
    return examples[rank::ranks]
