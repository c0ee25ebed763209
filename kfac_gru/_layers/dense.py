"""Captures for ``nn.Linear`` and ``nn.Embedding``."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .._capture.base import Capture
from .._capture.forms import LINEAR
from .._capture.override import StandIn
from .._capture.products import Products
from .._capture.recorder import Reader, Recorder, Tensors
from .._curvature.site import Site

_TABLE = LINEAR._replace(bias=None)


def read_linear(recorder: Recorder, site: Site, saved: Tensors, grads: Tensors) -> None:
    """Add the rows of a product: every position along the leading dimensions is one."""
    (x,), (dy,) = saved, grads
    assert x is not None
    assert dy is not None
    a, g, total = recorder.sample(site, *torch.atleast_2d(x, dy))
    site.add({"a": a.unsqueeze(1), "g": g.unsqueeze(1)}, total, "direct")


class LinearCapture(Capture):
    """Declares the block, with its bias. The rows come as those of any other product do."""

    modules = (nn.Linear,)

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        # Attention never calls its output layer, and so captures it by itself.
        attention = nn.modules.linear.NonDynamicallyQuantizableLinear
        return super().accepts(module) and not isinstance(module, attention)

    @property
    def stand_in(self) -> StandIn:
        return Products(self.recorder)

    def declare(self, module: nn.Linear, name: str, free: set[Tensor]) -> None:
        self.add_site(module, Site(name, name), "dense", [LINEAR], free)

    def plain_reader(self, module: nn.Linear, site: Site) -> Reader:
        return partial(read_linear, self.recorder, site)


class EmbeddingCapture(Capture):
    """A look-up is a product with one-hot rows, so ``A`` is diagonal: the words' frequencies."""

    modules = (nn.Embedding,)

    @property
    def function(self) -> Callable[..., Any]:
        return functional.embedding

    def declare(self, module: nn.Embedding, name: str, free: set[Tensor]) -> None:
        self.add_site(module, Site(name, name), "embedding", [_TABLE], free)

    def call(
        self, input: Tensor, weight: Tensor, padding_idx: int | None = None, **options: Any
    ) -> Tensor:
        output = functional.embedding(input, weight, padding_idx, **options)
        for site in self.sites_of("embedding", [_TABLE], {"weight": weight}):
            read = partial(self._read, site, padding_idx)
            (output,) = self.recorder.tap([site], [output], [input], read)
        return output

    def plain_reader(self, module: nn.Embedding, site: Site) -> Reader:
        return partial(self._read, site, module.padding_idx)

    def _read(self, site: Site, padding: int | None, saved: Tensors, grads: Tensors) -> None:
        (words,), (dy,) = saved, grads
        assert words is not None
        assert dy is not None
        a, g, total = self.recorder.sample(site, *torch.atleast_2d(words.unsqueeze(-1), dy))
        if padding is not None:
            g = g.masked_fill(a == padding, 0)
        site.add({"a": a[:, 0], "g": g.unsqueeze(1)}, total, "direct")
