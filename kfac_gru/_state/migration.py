"""Read formats 1 and 2, which keep the curvature in an entry ``"kfac"`` beside ``state``."""

import json
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._plan import Plan
from .._recipe import Recipe
from .layout import curvature_shapes


def header(saved: dict[str, Any]) -> dict[str, Any]:
    """Return the entry of format 3's groups."""
    return saved | {"recipe": json.dumps(saved["recipe"])}


def entries(
    saved: dict[str, Any], state: dict[Tensor, dict[str, Any]], plan: Plan, recipe: Recipe
) -> dict[Tensor, dict[str, Any]]:
    """Return format 3's ``state``, from the old one and the old ``"kfac"`` entry."""
    if len(saved["parameters"]) != len(plan.parameters):
        raise ValueError(
            f"this is the state of another model: it has {len(saved['parameters'])} parameters, "
            f"where this has {len(plan.parameters)}"
        )
    found: dict[Tensor, dict[str, Any]] = {}
    for parameter, described in zip(plan.parameters, saved["parameters"], strict=True):
        shape = json.loads(described[described.rindex("[") :])
        found[parameter] = {"shape": torch.tensor(shape), **state.get(parameter, {})}
    blocks = [block for site in plan.sites for block in site.blocks]
    factors = _matched(saved["factors"], (f.name for s in plan.sites for f in s.factors.values()))
    roots = _matched(saved["roots"], (f"{b.names[0]}:{x}" for b in blocks for x in "AG"))
    gains = _matched(saved["gains"], (block.names[0] for block in blocks))
    for block in (block for block in blocks if block.weight in found):
        entry: dict[str, Any] = {}
        for letter, side in (("A", block.inputs), ("G", block.gradients)):
            factor = factors[side.factor.name]
            entry[letter], entry[f"{letter}_seen"] = factor["average"], factor["seen"]
            entry[f"{letter}_root"] = roots[f"{block.names[0]}:{letter}"]
        if (gain := gains[block.names[0]]) is not None:
            entry["gain"] = torch.as_tensor(gain, dtype=torch.float64).expand(block.shape[0], 1, 1)
        fed, ranks = entry["A"] is not None, [-(entry[f"{x}_root"] is None) for x in "AG"]
        entry["status"] = torch.tensor([not fed, fed, gain is not None, *ranks])
        shapes = curvature_shapes(block, recipe) | recipe._rule.shapes(block.weight, block)
        own = found[block.weight]
        own |= {name: value for name, value in entry.items() if value is not None}
        own |= {name: torch.zeros(shape) for name, shape in shapes.items() if name not in own}
    return found


def _matched(saved: dict[str, Any], ours: Iterable[str]) -> dict[str, Any]:
    """Pair by name or, as layers found from bare parameters have other names, by place."""
    names = list(ours)
    if len(names) != len(saved):
        raise ValueError("this is the state of a model with other blocks (compare exclude=)")
    return saved if saved.keys() == set(names) else dict(zip(names, saved.values(), strict=True))
