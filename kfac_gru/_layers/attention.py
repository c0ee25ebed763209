"""The capture for ``nn.MultiheadAttention``."""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .._capture.base import Capture
from .._capture.compiled import Tap, Traceable
from .._capture.forms import LINEAR, Matrix, join
from .._capture.recorder import Tensors
from .._curvature.host import send
from .._curvature.site import Site
from .dense import read_linear

_PARTS = ("q", "k", "v")
_IN, _OUT = range(2)  # Where a compiled call is tapped.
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

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        # A subclass's own forward tends to apply the weights in some other way.
        return cls.is_stock(module)

    def wants(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        """Leave inference to torch's fast path, which alone takes nested tensors."""
        return torch.is_grad_enabled() and not (args and args[0].is_nested)

    def traceable(self, module: Any) -> Traceable:
        readers = {}
        for site in self.sites:
            last = site.name != site.layer
            read = partial(read_linear, self.recorder, site) if last else partial(self._read, site)
            readers[_OUT if last else _IN] = partial(self.recorder.read_now, site, read)
        return Traceable(_traced, readers)

    @property
    def function(self) -> Callable[..., Any]:
        return functional.multi_head_attention_forward

    def declare(self, module: nn.MultiheadAttention, name: str, free: set[Tensor]) -> None:
        if self.recorder.recipe._is_default:
            matrices = [_STACKED] if module.kdim == module.vdim == module.embed_dim else _APART
            self.add_site(module, Site(name, name), "attention", matrices, free)
            output = Site(join(name, "out_proj"), name)
            self.add_site(module.out_proj, output, "attention", [LINEAR], free)

    def call(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None]:
        given = _SIGNATURE.bind(*args, **kwargs).arguments
        names = _PARTS if given.get("use_separate_proj_weight") else ["in"]
        weights = [given[f"{name}_proj_weight"] for name in names]
        inputs = given["query"], given["key"], given["value"]
        parts: Sequence[Tensor] = _project(inputs, weights, given["in_proj_bias"])
        for site in self.sites_of("attention", [_STACKED] if len(weights) == 1 else _APART, given):
            saved = [x.to(parts[0].dtype).contiguous() for x in inputs]
            parts = self.recorder.tap([site], parts, saved, partial(self._read, site))

        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        identity = torch.eye(parts[0].shape[-1], dtype=weight.dtype, device=weight.device)
        given |= dict(zip(("query", "key", "value"), parts, strict=True))
        given |= {f"{part}_proj_weight": identity for part in (*_PARTS, "out")}
        given |= {"use_separate_proj_weight": True, "in_proj_bias": None, "out_proj_bias": None}
        mixed, attention = self.function(**given)
        output = functional.linear(mixed, weight, bias)
        for site in self.sites_of("attention", [LINEAR], {"weight": weight, "bias": bias}):
            read = partial(read_linear, self.recorder, site)
            (output,) = self.recorder.tap([site], [output], [mixed], read)
        return output, attention

    def _read(self, site: Site, saved: Tensors, grads: Tensors) -> None:
        """Read equally many rows of all three: the shorter sequence's rows come round again."""
        inputs = [x.flatten(0, -2) for x in saved if x is not None]
        like = next(g for g in grads if g is not None)
        total = max(map(len, inputs))
        chosen = self.recorder.choose(site, total)
        index = send(np.arange(total) if chosen is None else chosen, like)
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


def _project(inputs: Sequence[Tensor], weights: list[Tensor], bias: Tensor | None) -> list[Tensor]:
    """Return the query, key and value, from three weights or from one that stacks them."""
    matrices = weights if len(weights) == 3 else weights[0].chunk(3)
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [functional.linear(*three) for three in zip(inputs, matrices, biases, strict=True)]


class _Linear(NamedTuple):
    weight: Tensor
    bias: None


class _Unprojected:
    """An attention layer with identity matrices for its weights, no biases, and time first."""

    in_proj_weight = in_proj_bias = None
    batch_first = _qkv_same_embed_dim = False

    def __init__(self, module: Any) -> None:
        self._module, weight = module, module.out_proj.weight
        identity = torch.eye(module.embed_dim, dtype=weight.dtype, device=weight.device)
        self.q_proj_weight = self.k_proj_weight = self.v_proj_weight = identity
        self.out_proj = _Linear(identity, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def _traced(
    tap: Tap, module: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """Do as :meth:`AttentionCapture.call` does, but around the whole of torch's ``forward``."""
    if not torch.is_grad_enabled():
        return nn.MultiheadAttention.forward(module, query, key, value, *args, **kwargs)
    turn = int(module.batch_first and query.dim() == 3)
    inputs = [x.transpose(0, turn) for x in (query, key, value)]
    if module.in_proj_weight is None:
        weights = [module.q_proj_weight, module.k_proj_weight, module.v_proj_weight]
    else:
        weights = [module.in_proj_weight]
    q, k, v = tap(_IN, inputs, _project(inputs, weights, module.in_proj_bias))
    bare: Any = _Unprojected(module)
    mixed, attention = nn.MultiheadAttention.forward(bare, q, k, v, *args, **kwargs)
    output = functional.linear(mixed, module.out_proj.weight, module.out_proj.bias)
    return tap(_OUT, [mixed], [output])[0].transpose(0, turn), attention
