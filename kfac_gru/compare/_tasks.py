"""The built-in tasks.

Each budget ends while tuned AdamW's validation loss is still falling.
"""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from . import _per_sequence, _per_step
from ._files import SOURCES, digest, read_source
from ._models import Shape
from ._task import Task

HIDDEN = {"text": 128, "chorales": 96, "etth1": 64, "vowels": 32, "adding": 48}
_BUILDERS: dict[str, Callable[..., Task]] = {
    "text": _per_step.text,
    "chorales": _per_step.chorales,
    "etth1": _per_sequence.etth1,
    "vowels": _per_sequence.vowels,
    "adding": _per_sequence.adding,
}


def load(
    name: str,
    data: Path | None = None,
    *,
    cell: str = "gru",
    hidden: int | None = None,
    layers: int = 1,
    steps: int | None = None,
    text: str | None = None,
) -> Task:
    """Build a task from the files in `data`, or from downloads; `text` replaces Shakespeare."""
    shape = Shape(cell, hidden or HIDDEN[name], layers)
    if name == "text" and text is not None:
        contents = [text]
    else:
        contents = [read_source(s, data) for key, s in SOURCES.items() if key.startswith(name)]
    task = _BUILDERS[name](shape, *contents)
    version = f"{shape} {task.version} data={digest(''.join(contents))[:16]}"
    return replace(task, steps=steps or task.steps, version=version)
