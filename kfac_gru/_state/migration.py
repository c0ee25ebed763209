"""Turn a checkpoint of an earlier format into one of today's.

Formats 1 and 2 keep the curvature in an entry ``"kfac"`` beside ``state``. Each of 1 to 5 had a
default rule of its own, which later formats up to 6 can hold too. All of those become today's.
"""

import json
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor

from .._capture.forms import Findings
from .._curvature.block import Block
from .._curvature.factor import diagonal
from .._model.plan import Plan
from .._recipe import Ramp, Recipe
from .._update import rule_of
from .._update.rule import Shapes
from .header import VERSION
from .layout import NOTHING, Entry, curvature_shapes, misfit, restore, sides

# Each earlier default's own settings, which give way to today's.
_FIRST = {
    **{"momentum": 0.78, "anneal_steps": 150, "input_damping": 0.01, "gradient_damping": 0.01},
    **{"factor_decay": 0.75, "max_dense": 2048, "pi_damping": True},
    **{"factor_interval": asdict(Ramp(1, 13, 48)), "inverse_interval": asdict(Ramp(1, 39, 76))},
}
_FORMAT_1 = {"momentum": 0.83, "anneal_steps": 100, "input_damping": 0.003, "sample_rows": None}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "normalized": _FIRST,
    "adaptive": _FIRST,
    "whitened": _FIRST | {"momentum": 0.8, "gradient_damping": 0.1},
    "tempered": _FIRST | {"momentum": 0.8, "gradient_damping": 0.1},
    "balanced": _FIRST
    | {"momentum": 0.85, "input_damping": 0.03, "gradient_damping": 0.1}
    | {"factor_interval": asdict(Ramp(1, 29, 200)), "inverse_interval": asdict(Ramp(1, 87, 287))},
    "standard": {"max_dense": 2048, "pi_damping": True}
    | {"anneal_steps": 240}
    | {"factor_interval": asdict(Ramp(1, 47, 300)), "inverse_interval": asdict(Ramp(1, 141, 441))},
}
_GONE = {"mean", "count", "level", "rows", "trend", "squares", "visited"}
_GONE |= {"warmth", "age", "is_dropped"}
_REBUILT = {"status", "gain", "A_root", "G_root", "momentum", "square", "row_square"}


class Past:
    """A checkpoint of an earlier format.

    Attributes:
        header, groups: in today's format.
    """

    def __init__(self, saved: dict[str, Any], stored: dict[str, Any]) -> None:
        self._stored, self._version = stored, int(stored["version"])
        recipe = json.loads(str(stored["recipe"])) if self._version > 2 else stored["recipe"]
        self._rule, self._anneal_steps = recipe["update"], recipe["anneal_steps"]
        self._is_retired = self._rule not in ("standard", "natural")
        theirs = _DEFAULTS.get(self._rule, {})
        if self._rule == "normalized" and (
            self._version == 1 or recipe.items() >= _FORMAT_1.items()
        ):
            theirs = theirs | _FORMAT_1
        kept = {name: v for name, v in recipe.items() if name not in theirs or v != theirs[name]}
        self.header = {"findings": Findings().encode([])} | stored
        self.header |= {"version": VERSION, "averaged": False}
        self.groups = [dict(group) for group in saved.get("param_groups", ())]
        self._groups = [group for group in saved.get("param_groups", ()) for _ in group["params"]]
        if theirs:
            kept["update"] = Recipe.update
            self.header |= {"next_factors": stored["step"], "next_roots": stored["step"]}
        self.header["recipe"] = json.dumps(kept)
        for group in self.groups if theirs else ():
            if "momentum" in theirs and group.get("momentum") == theirs["momentum"]:
                group["momentum"] = Recipe.momentum
            if self._version == 1 and group.get("weight_decay") == 0.01:
                group["weight_decay"] = 0.0

    @staticmethod
    def of(saved: dict[str, Any]) -> "Past | None":
        """Return what migrates a ``state_dict``, unless it needs nothing or is none of ours."""
        stored = saved.get("kfac") or (saved.get("param_groups") or [{}])[0].get("kfac")
        is_old = isinstance(stored, dict) and int(stored.get("version", VERSION)) < VERSION
        return Past(saved, stored) if is_old else None

    def entries(
        self, saved: dict[Tensor, Any], plan: Plan, recipe: Recipe, steps: bool
    ) -> dict[Tensor, Entry]:
        """Return today's ``state``."""
        old = {p: restore(saved.get(p, {}), p, copy=False) for p in plan.parameters}
        if self._version <= 2:
            _spread_curvature(self._stored, old, plan)
        for parameter, own in old.items():
            if problem := misfit(plan.names[parameter], parameter, own):
                raise ValueError(problem)
        blocks = {p: b for site in plan.sites for b in site.blocks for p in (b.weight, b.bias)}
        groups = dict(zip(plan.parameters, self._groups, strict=False))
        for parameter in (p for p, own in old.items() if "mean" in own):
            old[parameter] |= _unbiased(old[parameter], float(groups[parameter]["momentum"]))
        if self._rule in ("normalized", "adaptive"):
            _split_momentum(old, blocks.values())
        new = {p: {n: v for n, v in own.items() if n not in _GONE} for p, own in old.items()}
        for parameter, own in ((p, own) for p, own in old.items() if own.keys() - {"shape"}):
            block, entry = blocks.get(parameter), new[parameter]
            if block and parameter is block.bias and "square" in own:
                block = block if block.weight.requires_grad else None  # It follows Adam meanwhile.
            if self._is_retired:
                self._convert(own, entry, parameter, block, groups[parameter])
            elif "warmth" in own:  # Today's default, as format 6 has it.
                entry |= self._by_row(own["steps"], own["age"], own["row_steps"], groups[parameter])
                entry["warmup"] = own["warmth"]
            if "status" in own and recipe._is_default:
                entry["from_gradient"] = torch.tensor(0)
            if block and parameter is block.weight and (self._is_retired or self._version <= 2):
                entry |= _zeros(curvature_shapes(block, recipe), entry)
            if steps:
                entry |= _zeros(rule_of(recipe).shapes(parameter, block), entry)
        return new

    def _convert(
        self,
        own: Entry,
        entry: Entry,
        parameter: Tensor,
        block: Block | None,
        group: dict[str, Any],
    ) -> None:
        """Make ``entry`` the default rule's, from the state of an earlier default."""
        for name in _REBUILT & entry.keys() if block else ():
            del entry[name]
        if block and parameter is block.weight:
            entry |= _curvature(own, block)
        if "momentum" in own:
            entry["momentum"] = own["momentum"]
            if block is None or parameter is block.weight:
                entry |= self._progress(own, block, group)

    def _progress(self, own: Entry, block: Block | None, group: dict[str, Any]) -> Entry:
        """Return the counts and the running squares that go with a momentum."""
        trend = own.get("trend")
        steps = own.get("steps", torch.tensor(float(self._stored["step"])))
        age = steps / (self._anneal_steps or torch.inf)
        if trend is not None and trend.dim() == 2:
            steps, square, age = (trend[:, column].reshape(-1, 1, 1) for column in (0, 2, 6))
        else:
            level = own.get("level", trend)
            square = own["square"].sum().view(1, 1, 1) if level is None else level[:, :1] ** 2
        if block is None:
            return {"steps": steps.view(1, 1, 1), "gradient_square": square}
        gates, rows, columns = block.shape
        ones = square.new_ones(gates, 1, 1)
        last = own.get("visited", (steps * ones).repeat(1, rows, 1)).reshape(gates, rows, 1)
        found = {"steps": steps * ones, "warmup": ones, **self._by_row(steps, age, last, group)}
        found["gradient_square"] = square * ones * len(square) / gates
        found["entries"], found["row_square"] = rows * columns * ones, ones.repeat(1, rows, 1)
        if "A" in own and own["status"][1]:
            inputs = diagonal(own["A"])[list(block.inputs.index)].unsqueeze(1)
            if block.kind == "embedding":  # Only the words of a batch have a gradient.
                words = (1 - (1 - inputs) ** int(own["status"][1])).sum(2, keepdim=True)
                found["entries"] = columns * words.clamp(min=1)
            else:  # Today's squares are those of inputs that have been scaled down to 1.
                share = inputs.clamp(max=1).sum(2, keepdim=True) / inputs.sum(2, keepdim=True)
                found["gradient_square"] *= share.nan_to_num(1)
        return found

    def _by_row(self, steps: Tensor, age: Tensor, last: Tensor, group: dict[str, Any]) -> Entry:
        """Give each row that has ever had a gradient the past of its gate.

        An age used to grow more slowly at a lower rate, and now counts for less there.
        """
        slowed = min(1, float(group["lr"]) / Recipe.lr) ** 2
        age = (age / slowed).fmin(steps / (self._anneal_steps or torch.inf))
        return {"row_steps": last, "row_age": age * (last > 0), "row_visits": steps * (last > 0)}


def _zeros(shapes: Shapes, entry: Entry) -> Entry:
    return {name: torch.zeros(shape) for name, shape in shapes.items() if name not in entry}


def _unbiased(own: Entry, beta: float) -> Entry:
    """Return Adam's state. The earlier one had a second beta of 0.99, and left the bias in."""
    count = own["count"].clamp(min=1)
    momentum, square = own["mean"] / (1 - beta**count), own["square"] / (1 - 0.99**count)
    return {"momentum": momentum, "square": square, "steps": own["count"].reshape(1, 1, 1)}


def _split_momentum(old: dict[Tensor, Entry], blocks: Iterable[Block]) -> None:
    """Give a bias its own momentum, which was the last column of its weight's."""
    for block in set(blocks):
        if (own := old.get(block.weight, {})).keys() & {"level", "trend"}:
            for parameter, part in block.split(own["momentum"]).items():
                old.get(parameter, {})["momentum"] = part


def _curvature(own: Entry, block: Block) -> Entry:
    """Return the averages in today's forms, with no roots and no gain."""
    load, found = own["status"][1] if "A" in own else 0, {}
    for letter, side in sides(block).items():
        average = own[letter] if load else torch.zeros(side.factor.shape)
        is_dense = len(side.factor.shape) == 3
        if is_dense != (average.dim() == 3):
            average = average.diag_embed() if is_dense else diagonal(average)
        found[letter] = average.contiguous()
    return found | {"status": torch.tensor([True, load, *NOTHING[2:]])}


def _spread_curvature(stored: dict[str, Any], old: dict[Tensor, Entry], plan: Plan) -> None:
    """Move the curvature of formats 1 and 2 into each weight's entry."""
    if len(stored["parameters"]) != len(plan.parameters):
        raise ValueError(
            f"this is the state of another model: it has {len(stored['parameters'])} parameters, "
            f"where this has {len(plan.parameters)}"
        )
    for own, described in zip(old.values(), stored["parameters"], strict=True):
        own["shape"] = torch.tensor(json.loads(described[described.rindex("[") :]))
    # Those formats had no blocks for attention or pruned weights, nor behind a container.
    sites = [site for site in plan.sites if "mean" not in old.get(site.blocks[0].weight, {})]
    sites = [site for site in sites if site.blocks[0].kind != "attention" and stored["factors"]]
    blocks = [block for site in sites for block in site.blocks]
    factors = _matched(stored["factors"], (f.name for s in sites for f in s.factors.values()))
    roots = _matched(stored["roots"], (f"{b.names[0]}:{x}" for b in blocks for x in "AG"))
    for block in (block for block in blocks if block.weight in old):
        entry: dict[str, Any] = {}
        for letter, side in sides(block).items():
            factor = factors[side.factor.name]
            entry[letter], entry[f"{letter}_seen"] = factor["average"], factor["seen"]
            entry[f"{letter}_root"] = roots[f"{block.names[0]}:{letter}"]
        fed, ranks = entry["A"] is not None, [-(entry[f"{x}_root"] is None) for x in "AG"]
        entry["status"] = torch.tensor([not fed, fed, False, *ranks])
        old[block.weight] |= {name: value for name, value in entry.items() if value is not None}
    for block in (b for site in plan.sites for b in site.blocks if b.weight in old):
        old[block.weight].setdefault("status", NOTHING.clone())


def _matched(saved: dict[str, Any], ours: Iterable[str]) -> dict[str, Any]:
    """Pair by name or, as layers found from bare parameters have other names, by place."""
    names = list(ours)
    if len(names) != len(saved):
        raise ValueError("this is the state of a model with other blocks (compare exclude=)")
    return saved if saved.keys() == set(names) else dict(zip(names, saved.values(), strict=True))
