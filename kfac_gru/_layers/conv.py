"""The capture for ``nn.Conv1d`` and ``nn.Conv2d``."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._capture.base import Capture
from .._capture.forms import Matrix
from .._capture.recorder import Reader, Tensors
from .._curvature.site import Site


class ConvCapture(Capture):
    """A row is one output position: its patch of the input, and its gradient.

    Each group of a grouped convolution is a matrix with factors of its own.
    """

    modules = (nn.Conv1d, nn.Conv2d)

    @property
    def function(self) -> Callable[..., Any]:
        return torch.conv1d if len(self._kernel) == 1 else torch.conv2d

    def declare(self, module: nn.Conv1d | nn.Conv2d, name: str, free: set[Tensor]) -> None:
        self._kernel, self._groups = module.kernel_size, module.groups
        index = tuple(range(module.groups))
        gates = ("",) if module.groups == 1 else tuple(f"group{group}" for group in index)
        self._matrix = Matrix("weight", "bias", gates, ("a", index), ("g", index))
        self.add_site(module, Site(name, name), "dense", [self._matrix], free)

    def call(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        output: Tensor = self.function(input, weight, bias, stride, padding, dilation, groups)
        if (weight.shape[2:], groups) != (self._kernel, self._groups):
            return output  # Another layer's call, inside a module that holds both.
        for site in self.sites_of("dense", [self._matrix], {"weight": weight, "bias": bias}):
            read = partial(self._read, site, stride, padding, dilation)
            (output,) = self.recorder.tap([site], [output], [input.to(output.dtype)], read)
        return output

    def plain_reader(self, module: nn.Conv1d | nn.Conv2d, site: Site) -> Reader | None:
        read = partial(self._read, site, module.stride, module.padding, module.dilation)
        return read if module.padding_mode == "zeros" else None

    def _read(
        self, site: Site, stride: Any, padding: Any, dilation: Any, saved: Tensors, grads: Tensors
    ) -> None:
        (x,), (dy,) = saved, grads
        assert x is not None
        assert dy is not None
        if x.dim() == len(self._kernel) + 1:
            x, dy = x.unsqueeze(0), dy.unsqueeze(0)
        patches = _patches(x, self._kernel, stride, padding, dilation)
        # The factors of many groups are small and need few rows, while each row costs as much.
        thinning = min(self._groups, 16) if self.recorder.recipe._is_default else 1
        a, g, total = self.recorder.sample(site, patches, dy.movedim(1, -1), thinning)
        shape = (len(g), self._groups, -1)
        site.add({"a": a.reshape(shape), "g": g.reshape(shape)}, total, "direct")


def _patches(x: Tensor, kernel: Sequence[int], stride: Any, padding: Any, dilation: Any) -> Tensor:
    """View ``[batch, channels, *space]`` as ``[batch, *positions, channels, *kernel]``."""
    rank = len(kernel)
    strides, gaps = (np.broadcast_to(value, rank).tolist() for value in (stride, dilation))
    reaches = [gap * (size - 1) for gap, size in zip(gaps, kernel, strict=True)]
    if padding == "same":
        margins = [(reach // 2, reach - reach // 2) for reach in reaches]
    else:
        margins = [(p, p) for p in np.broadcast_to(0 if padding == "valid" else padding, rank)]
    x = nn.functional.pad(x, [int(side) for margin in reversed(margins) for side in margin])
    for axis in range(rank):
        x = x.unfold(2 + axis, reaches[axis] + 1, strides[axis])[..., :: gaps[axis]]
    return x.movedim(1, 1 + rank)
