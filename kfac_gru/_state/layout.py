"""The tensors in ``state[parameter]``. ``docs/checkpoints.md`` specifies them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._curvature.block import Block, Side, as_real
from .._curvature.factor import Factor
from .._curvature.refresh import root_count
from .._curvature.site import Site
from .._model.plan import Plan
from .._recipe import Recipe
from .._update import rule_of
from .._update.rule import Shapes, State, owners
from ..kernels._memory import real_type, require_backed

Entry = dict[str, Tensor]
_NO_ROOT = -1
_ROOTS = frozenset(("A_root", "G_root"))
_PACKED = "packed"
_FLAGS = ("is_head", "from_gradient")
_ON_HOST = ("status", "shape", *_FLAGS)
_BARE = frozenset(("shape", "step"))  # All that a parameter has until it is trained.
NOTHING = torch.tensor([True, 0, False, _NO_ROOT, _NO_ROOT], device="cpu")  # A new "status".


def sides(block: Block) -> dict[str, Side]:
    """Return a block's sides by the letters under which they are stored."""
    return {"A": block.inputs, "G": block.gradients}


def _moments(block: Block) -> dict[str, Factor]:
    found = {letter: side.factor for letter, side in sides(block).items()}
    return found | {f"{a}_{b}": own for a in found for b, own in found[a].companions.items()}


def curvature_shapes(block: Block, recipe: Recipe) -> Shapes:
    """Name the tensors that hold a block's curvature, under its weight."""
    shapes: Shapes = {"status": (5,), "gain": (len(block.names), 1, 1)}
    for name, factor in _moments(block).items():
        shapes[name], shapes[f"{name}_seen"] = factor.shape, factor.shape[:1]
    for letter, side in sides(block).items():
        cut = side.factor.bias and not recipe.precondition_bias
        sizes = [size - cut for size in side.factor.shape[1:]]
        if len(sizes) == 2:
            sizes[0] = 0 if side.roots is None else side.roots.shape[1]
        shapes[f"{letter}_root"] = (root_count(side, recipe), *sizes)
    if recipe._is_default:
        shapes["scales"], shapes["decay"] = (block.shape[0], 1, block.shape[2]), shapes["gain"]
        shapes |= dict.fromkeys(_FLAGS, ())
    return shapes


def curvature_entry(site: Site, block: Block) -> Entry:
    """Return those of a block's tensors that exist so far."""
    ranks = [_NO_ROOT if side.roots is None else side.rank for side in sides(block).values()]
    status = [site.pending, site.load, block.gain is not None, *ranks]
    found = {"status": torch.tensor(status, device="cpu"), "gain": block.gain}
    found |= {"scales": block.scales, "decay": block.decay}
    found |= {name: torch.tensor(int(getattr(site, name)), device="cpu") for name in _FLAGS}
    found |= {f"{letter}_root": side.roots for letter, side in sides(block).items()}
    for name, factor in _moments(block).items():
        found[name], found[f"{name}_seen"] = factor.average, factor.seen
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def signature(plan: Plan) -> list[object]:
    """Return what changes whenever :func:`write` has something new to write for the same plan."""
    found: list[object] = [parameter.requires_grad for parameter in plan.parameters]
    for site in plan.sites:
        found += site.pending, site.load, site.is_head, site.from_gradient
        found += [id(factor.average) for factor in site.moments]
        for block in site.blocks:
            found += map(id, (block.gain, block.inputs.roots, block.gradients.roots))
    return found


def write(plan: Plan, recipe: Recipe, steps: bool, state: State) -> set[str]:
    """Bring ``state`` up to date, with zeros for all that a trained parameter has yet to get.

    So a new optimizer has the keys and shapes of an old one, which is how
    ``torch.distributed.checkpoint`` learns what to load. ``steps`` adds the rule's tensors.
    Returns the names that are ours.
    """
    blocks = {block.weight: (site, block) for site in plan.sites for block in site.blocks}
    trained = {parameter for parameter in plan.parameters if parameter.requires_grad}
    held_by = owners((block for _, block in blocks.values()), trained)
    names = {"shape"}
    for parameter in plan.parameters:
        entry = state[parameter]
        if "shape" not in entry:
            entry["shape"] = torch.tensor(parameter.shape, dtype=torch.int64, device="cpu")
        if not parameter.requires_grad and entry.keys() <= _BARE:
            continue
        block, shapes = held_by.get(parameter), {}
        if parameter in blocks:
            site, block = blocks[parameter]
            shapes = curvature_shapes(block, recipe)
            entry |= {n: own for n, own in curvature_entry(site, block).items() if n in shapes}
        shapes |= rule_of(recipe).shapes(parameter, block) if steps else {}
        names |= shapes.keys()
        for name, shape in shapes.items():
            if name not in entry or (name in _ROOTS and entry[name].shape != shape):
                device = "cpu" if name in _ON_HOST else parameter.device
                entry[name] = torch.zeros(shape, dtype=_dtype(name, parameter), device=device)
    for weight, (_, block) in blocks.items():
        block.warmup = state.get(weight, {}).get("warmup")
    return names


def on_device(plan: Plan, state: State) -> list[Tensor]:
    """Return the tensors that a step may read on the parameters' devices."""
    entries = (_tensors(state.get(parameter, {})) for parameter in plan.parameters)
    return [tensor for own in entries for name, tensor in own.items() if name not in _ON_HOST]


def foreign(entry: Mapping[str, Any], ours: set[str]) -> Entry:
    """Return what other code keeps in a parameter's entry."""
    return {name: value for name, value in entry.items() if name not in ours}


def padded(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return an entry whose roots have the shape of whole ones, whatever the batch has been."""
    entry = dict(state)
    for name in _ROOTS & entry.keys():
        if (roots := entry[name]).dim() == 3 and (lacking := roots.shape[2] - roots.shape[1]):
            entry[name] = torch.nn.functional.pad(roots, (0, 0, 0, lacking))
    return entry


def packed(plan: Plan, entries: dict[Tensor, Entry]) -> dict[Tensor, dict[str, Any]]:
    """Make one value of each entry whose keys and shapes a new optimizer cannot know.

    Which of these parameters have blocks, and in what form, shows only in a step.
    """
    declared = (b for capture in plan.captures.values() for s in capture.sites for b in s.blocks)
    others = entries.keys() - {p for block in declared for p in (block.weight, block.bias)}
    if not any(parameter.dim() > 1 for parameter in others):
        return entries
    return {p: {_PACKED: (*own.items(),)} if p in others else own for p, own in entries.items()}


def unpacked(entry: Mapping[str, Any]) -> Mapping[str, Any]:
    """Undo :func:`packed`."""
    return dict(entry[_PACKED]) if _PACKED in entry else entry


def check(
    plan: Plan, recipe: Recipe, steps: bool, saved: Mapping[Tensor, Mapping[str, Any]]
) -> dict[Tensor, str]:
    """Return what is wrong with each entry of ``saved`` that does not fit its parameter."""
    blocks = {p: b for site in plan.sites for b in site.blocks for p in (b.weight, b.bias)}
    problems = {}
    for parameter in plan.parameters:
        entry = _tensors(saved.get(parameter, {}))
        name, block = plan.names[parameter], blocks.get(parameter)
        if problem := _problem(name, parameter, block, recipe, steps, entry):
            problems[parameter] = problem
    return problems


def misfit(name: str, parameter: Tensor, entry: Entry) -> str:
    """Say so if an entry is that of a parameter of another shape."""
    ours = list(parameter.shape)
    if "shape" in entry and (theirs := entry["shape"].tolist()) != ours:
        return f"this is the state of another model: its {name} is {theirs}, where this is {ours}"
    return ""


def _problem(
    name: str, parameter: Tensor, block: Block | None, recipe: Recipe, steps: bool, entry: Entry
) -> str:
    if (problem := misfit(name, parameter, entry)) or entry.keys() <= _BARE:
        return problem
    is_weight = block is not None and block.weight is parameter
    needed = allowed = rule_of(recipe).shapes(parameter, block) if steps else {}
    if block is not None and is_weight:
        needed = allowed = needed | curvature_shapes(block, recipe)
    elif block is not None:  # A bias follows Adam while its weight is frozen.
        allowed = rule_of(recipe).shapes(parameter, None) | needed
        allowed.pop("lead", None)  # It has the spans of either.
        needed = {}
    if is_weight != ("A" in entry or "status" in entry):
        return (
            "this is the state of a model with other blocks (compare exclude=): "
            f"{name} has {'none' if is_weight else 'one'} there"
        )
    for key in sorted(needed.keys() - entry.keys()):
        return f"this state is incomplete: it has no {key!r} for {name}"
    for key, rank in zip(sorted(_ROOTS), entry.get("status", NOTHING)[3:].tolist(), strict=False):
        if len(allowed.get(key, ())) == 3 and entry[key].dim() == 3:
            count, _, size = allowed[key]
            least = 0 if rank == _NO_ROOT else rank if 0 < rank < size else size
            allowed[key] = count, size if entry[key].shape[1] == size else least, size
    for key in allowed.keys() & entry.keys():
        if entry[key].shape != allowed[key]:
            shapes = f"{list(entry[key].shape)}, not {list(allowed[key])}"
            return f"this state does not fit: {key!r} of {name} has the shape {shapes}"
        if not entry[key].is_meta and not entry[key].isfinite().all():
            return f"this state is damaged: {key!r} of {name} holds NaN or infinity"
    if block is not None and is_weight:
        ranks = zip(entry["status"][3:].tolist(), sides(block).values(), strict=True)
        if not all(_NO_ROOT <= rank < side.factor.shape[1] for rank, side in ranks):
            return f"this state is damaged: 'status' of {name} has an impossible rank"
    return ""


def restore(entry: Mapping[str, Any], parameter: Tensor, copy: bool) -> Entry:
    """Give stored values the device of ``parameter``, and a type of at least float32."""
    restored = dict(entry)
    for name, value in _tensors(entry).items():
        device = "cpu" if name in _ON_HOST else parameter.device
        is_foreign = not (value.is_floating_point() or name in _ON_HOST or name.endswith("_seen"))
        dtype = value.dtype if is_foreign else _dtype(name, parameter)
        restored[name] = value.to(device, dtype, copy=copy)
    return restored


def _tensors(entry: Mapping[str, Any]) -> Entry:
    """Leave out whatever else a wrapper of the optimizer keeps in its state."""
    require_backed(entry.values(), "a tensor of the optimizer's state")
    return {n: torch.as_tensor(v) for n, v in entry.items() if isinstance(v, Tensor | np.ndarray)}


def _dtype(name: str, parameter: Tensor) -> torch.dtype:
    if name in _ON_HOST:
        return torch.int64
    return torch.bool if name.endswith("_seen") else real_type(as_real(parameter).dtype)


def read(plan: Plan, state: State) -> None:
    """Make the curvature of ``plan`` that of ``state``. A block with none starts anew."""
    for site in plan.sites:
        site.pending, site.load = True, 0
        site.is_head = site.from_gradient = False
        site.folded_at = site.rooted_at = None
        for factor in site.moments:
            factor.average = factor.seen = None
        for block in site.blocks:
            entry = state.get(block.weight, {})
            pending, load, gained, *ranks = entry.get("status", NOTHING).tolist()
            block.gain = entry["gain"] if gained else None
            block.scales = entry.get("scales") if gained else None
            block.decay = entry.get("decay") if gained else None
            site.is_head |= bool(entry.get("is_head", False))
            site.from_gradient |= bool(entry.get("from_gradient", False))
            for (letter, side), rank in zip(sides(block).items(), ranks, strict=True):
                side.roots = None if rank == _NO_ROOT else entry[f"{letter}_root"]
                side.rank = max(rank, 0)
                if side.roots is not None and side.rank:
                    side.roots = (
                        side.roots[:, :rank].clone() if side.roots.shape[1] > rank else side.roots
                    )
            for name, factor in _moments(block).items():
                if load and factor.average is None:
                    factor.average, factor.seen = entry[name], entry[f"{name}_seen"]
            if load:
                site.pending, site.load = bool(pending), load
        trained = [b for b in site.blocks if b.weight in state and b.weight.requires_grad]
        if any(block.inputs.factor.average is None for block in trained):
            site.pending = True  # One weight of this layer is new.
