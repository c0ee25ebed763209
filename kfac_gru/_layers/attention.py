"""The capture for ``nn.MultiheadAttention``."""

from collections.abc import Callable
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .._capture.base import Capture, Matrix, join
from .._capture.recorder import Tensors, to_device
from .._curvature.block import Site
from .dense import LINEAR, read_linear

_PARTS = ("q", "k", "v")
_SIGNATURE = signature(functional.multi_head_attention_forward)
_STACKED = Matrix("in_proj_weight", "in_proj_bias", _PARTS, ("a", (0, 1, 2)), ("g", (0, 1, 2)))
# With inputs of different widths there are three weights, and their one bias has no block.
_APART = [Matrix(f"{p}_proj_weight", None, (p,), (f"a{p}", (0,)), (f"g{p}", (0,))) for p in _PARTS]


class AttentionCapture(Capture):
    """The projections of query, key, value and output are four linear layers.

    torch applies them inside one function, where nothing can tap them. So a watched call applies
    them itself, and hands that function identity matrices in their place.
    """

    modules = (nn.MultiheadAttention,)

    @property
    def function(self) -> Callable[..., Any]:
        return functional.multi_head_attention_forward

    def declare(self, module: nn.MultiheadAttention, name: str, free: set[Tensor]) -> None:
        if self.recorder.recipe._needs.attention:
            matrices = [_STACKED] if module.kdim == module.vdim == module.embed_dim else _APART
            self.add_site(module, Site(name, name), "attention", matrices, free)
            output = Site(join(name, "out_proj"), name)
            self.add_site(module.out_proj, output, "attention", [LINEAR], free)

    def call(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
        if given.get("use_separate_proj_weight"):
            weights = whole = [given[f"{part}_proj_weight"] for part in _PARTS]
        else:
            whole, weights = [given["in_proj_weight"]], given["in_proj_weight"].chunk(3)
        biases = [None] * 3 if given["in_proj_bias"] is None else given["in_proj_bias"].chunk(3)
        inputs = given["query"], given["key"], given["value"]
        parts = tuple(map(functional.linear, inputs, weights, biases))
        if (site := self.site_of(whole)) is not None:
            saved = [x.to(parts[0].dtype).contiguous() for x in inputs]
            parts = self.recorder.tap([site], parts, saved, partial(self._read, site))

        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = torch.eye(len(weights[0]), dtype=weight.dtype, device=weight.device)
        given |= dict(zip(("query", "key", "value"), parts, strict=True))
        given |= {f"{part}_proj_weight": identity for part in (*_PARTS, "out")}
        given |= {"use_separate_proj_weight": True, "in_proj_bias": None, "out_proj_bias": None}
        mixed, attention = self.function(**given)
        output = functional.linear(mixed, weight, bias)
        if (site := self.site_of([weight])) is not None:
            read = partial(read_linear, self.recorder, site)
            (output,) = self.recorder.tap([site], [output], [mixed], read)
        return output, attention

    def _read(self, site: Site, saved: Tensors, grads: Tensors) -> None:
        """Read equally many rows of all three: the shorter sequence's rows come round again."""
        inputs = [x.flatten(0, -2) for x in saved if x is not None]
        like = next(g for g in grads if g is not None)
        total = max(map(len, inputs))
        chosen = self.recorder.choose(site, total)
        index = to_device(np.arange(total) if chosen is None else chosen, like)
        a = [x[index % len(x)] for x in inputs]
        g = [
            like.new_zeros(len(index), like.shape[-1])
            if dy is None
            else dy.flatten(0, -2)[index % len(x)]
            for x, dy in zip(inputs, grads, strict=True)
        ]
        if "a" in site.factors:
            rows = {"a": torch.stack(a, 1), "g": torch.stack(g, 1)}
        else:
            names = (f"{side}{part}" for side in "ag" for part in _PARTS)
            rows = {name: x.unsqueeze(1) for name, x in zip(names, a + g, strict=True)}
        site.add(rows, total, "direct")
