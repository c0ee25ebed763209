"""The stored form of the curvature. ``docs/checkpoints.md`` specifies it."""

from collections.abc import Callable
from dataclasses import asdict, fields
from typing import Any

from torch import Tensor

from .._curvature.block import Side
from .._curvature.factor import Factor, real_type
from .._engine import Engine
from .._recipe import Recipe
from .._settings import Ramp
from ..distributed._replicas import first_difference

VERSION = 2  # It only adds to version 1, whose states therefore load as they are.
_FUNCTION = "function"  # Stands for a schedule that is the user's code.


def _factors(engine: Engine) -> dict[str, tuple[Factor, Tensor]]:
    return {
        f.name: (f, site.blocks[0].weight) for site in engine.sites for f in site.factors.values()
    }


def _sides(engine: Engine) -> dict[str, tuple[Side, Tensor]]:
    return {
        f"{block.names[0]}:{letter}": (side, block.weight)
        for block in engine.blocks
        for letter, side in (("A", block.inputs), ("G", block.gradients))
    }


def _parameters(engine: Engine) -> list[str]:
    return [f"{engine.plan.names[p]} {list(p.shape)}" for p in engine.parameters]


def _plain(value: Any) -> Any:
    """Reduce a setting to what ``torch.load(weights_only=True)`` accepts."""
    if isinstance(value, Ramp):
        return {name: _plain(number) for name, number in asdict(value).items()}
    if callable(value):
        return _FUNCTION
    return value.item() if hasattr(value, "item") else value


def save(engine: Engine) -> dict[str, Any]:
    """Return the engine's state as tensors and plain values."""
    return {
        "version": VERSION,
        "recipe": {f.name: _plain(getattr(engine.recipe, f.name)) for f in fields(Recipe)},
        "parameters": _parameters(engine),
        "step": engine.recorder.step,
        "next_factors": engine.next_factors,
        "next_roots": engine.next_roots,
        "skipped": engine.guard.count(),
        "rooted": sorted(engine.rooted),
        "factors": {
            name: {"shape": list(factor.shape), "average": factor.average, "seen": factor.seen}
            for name, (factor, _) in _factors(engine).items()
        },
        "gains": {block.names[0]: block.gain for block in engine.blocks},
        "roots": {name: side.roots for name, (side, _) in _sides(engine).items()},
    }


def prepare_load(engine: Engine, state_dict: dict[str, Any]) -> Callable[[], None]:
    """Check ``state_dict["kfac"]``, changing nothing, and return the function that applies it."""
    saved = state_dict.get("kfac")
    if not isinstance(saved, dict) or not isinstance(saved.get("version"), int):
        raise ValueError("this is not a kfac_gru state: it has no 'kfac' entry with a version")
    if saved["version"] > VERSION:
        raise ValueError(
            f"this state has format version {saved['version']}, but this release reads up to "
            f"{VERSION}: upgrade kfac_gru"
        )
    try:
        return _prepare(engine, saved)
    except KeyError as error:
        raise ValueError(f"this state is incomplete: it has no {error}") from None


def _prepare(engine: Engine, saved: dict[str, Any]) -> Callable[[], None]:
    _require_same("another model", saved["parameters"], _parameters(engine))
    factors, sides = _factors(engine), _sides(engine)
    _require_same(
        "a model with other blocks (compare exclude= and max_dense=)",
        sorted(f"{name} {entry['shape']}" for name, entry in saved["factors"].items()),
        sorted(f"{name} {list(factor.shape)}" for name, (factor, _) in factors.items()),
    )
    recipe = _recipe(saved["recipe"], engine.recipe)
    changes: list[tuple[object, str, Any]] = [
        (engine.recorder, "recipe", recipe),
        (engine.recorder, "step", saved["step"]),
        (engine, "rooted", set(saved["rooted"])),
        (engine, "next_factors", saved["next_factors"]),
        (engine, "next_roots", saved["next_roots"]),
        (engine.guard, "skipped", saved["skipped"]),
        *(
            (block, "gain", restore(saved["gains"][block.names[0]], block.weight))
            for block in engine.blocks
        ),
    ]
    for name, (factor, weight) in factors.items():
        for part in ("average", "seen"):
            changes.append((factor, part, restore(saved["factors"][name][part], weight)))
    for name, (side, weight) in sides.items():
        changes.append((side, "roots", restore(saved["roots"][name], weight)))

    def apply() -> None:
        engine.guard.count()
        for owner, attribute, value in changes:
            setattr(owner, attribute, value)
        engine.recorder.clear()
        engine.arm()

    return apply


def restore(value: Any, parameter: Tensor) -> Any:
    """Copy a stored tensor to ``parameter``'s device, in a type of at least float32."""
    if not isinstance(value, Tensor):
        return value
    dtype = real_type(parameter.dtype) if value.is_floating_point() else value.dtype
    return value.to(parameter.device, dtype, copy=True)


def _require_same(other: str, saved: list[str], ours: list[str]) -> None:
    if pair := first_difference(saved, ours):
        raise ValueError(
            f"this is the state of {other}: it has {pair[0]}, where this has {pair[1]}"
        )


def _recipe(saved: dict[str, Any], current: Recipe) -> Recipe:
    values: dict[str, Any] = {}
    for field in fields(Recipe):
        value = saved[field.name]
        if value == _FUNCTION:
            value = getattr(current, field.name)
            if _plain(value) != _FUNCTION:
                raise ValueError(
                    f"this state was saved with a function as {field.name}, which cannot be "
                    f"stored: pass the same {field.name}= again before loading"
                )
        values[field.name] = Ramp(**value) if isinstance(value, dict) else value
    return Recipe(**values)
