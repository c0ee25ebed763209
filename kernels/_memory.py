"""Which tensors native code may read through their address."""

import torch
from torch import Tensor, nn

from .. import _torch


def is_strided(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> bool:
    """Tell whether ``tensor`` is mere strided memory, of this type and on this device."""
    return (
        type(tensor) in (Tensor, nn.Parameter)
        and tensor.dtype == dtype
        and tensor.device == device
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_neg() or _torch.is_lazy_zero(tensor))
        and _torch.has_storage(tensor)  # The wrappers of vmap have none.
    )


def is_plain(tensor: Tensor, like: Tensor) -> bool:
    """Tell whether ``tensor`` is a contiguous array of the type and device of ``like``."""
    return is_strided(tensor, like.dtype, like.device) and tensor.is_contiguous()


def address(tensor: Tensor | None) -> int:
    """Return where a tensor's memory starts, and for none the null pointer."""
    return 0 if tensor is None else tensor.data_ptr()
