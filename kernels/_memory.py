"""Which tensors native code may read through their address."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from .. import _torch


def real_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which the state of a ``dtype`` parameter is kept: at least float32."""
    return dtype if dtype == torch.float64 else torch.float32


def is_strided(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether ``tensor`` is mere strided memory, of this type and on this device."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype == dtype
        and tensor.device == device
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_neg() or _torch.is_lazy_zero(tensor))
        and _torch.has_storage(tensor)  # The wrappers of vmap have none.
        and is_backed(tensor)
    )


def _extent(tensor: Tensor) -> int:
    """Count the bytes from a tensor's first value to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.itemsize


def is_backed(tensor: Tensor) -> bool:
    """Tell whether a strided tensor's storage holds all its values, as a freed one does not."""
    extent = tensor.nbytes if tensor.is_contiguous() else _extent(tensor)
    start = (offset := tensor.storage_offset()) and offset * tensor.itemsize
    return start + extent <= tensor.untyped_storage().nbytes() or not extent


def require_backed(tensors: Iterable[Tensor | None], what: str) -> None:
    """Raise where even torch's own code might read or write past the end of a storage."""
    for tensor in tensors:
        is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided  # type: ignore[union-attr]
        if tensor is not None and is_dense and _torch.has_storage(tensor) and not is_backed(tensor):
            raise RuntimeError(
                f"{what} of shape {list(tensor.shape)} has a storage that is too small for it: "
                "if it was freed for offloading, bring it back first"
            )


def overlapping(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Return those of ``tensors`` whose span of memory meets another's."""
    found: set[Tensor] = set()
    last, end = None, 0
    for tensor in sorted(tensors, key=Tensor.data_ptr):
        if last is not None and tensor.data_ptr() < end:
            found |= {last, tensor}
        if (own := tensor.data_ptr() + _extent(tensor)) > end:
            last, end = tensor, own
    return found


def is_plain(tensor: Tensor, like: Tensor) -> bool:
    """Tell whether ``tensor`` is a contiguous array of the type and device of ``like``."""
    return is_strided(tensor, like.dtype, like.device) and tensor.is_contiguous()


def address(tensor: Tensor | None) -> int:
    """Return where a tensor's memory starts, and for none the null pointer."""
    return 0 if tensor is None else tensor.data_ptr()
