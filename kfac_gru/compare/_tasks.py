"""Load a built-in task by its name."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from torch import Generator

from . import _built_in
from ._errors import SetupError
from ._files import SOURCES, digest, read_source
from ._models import Shape
from ._task import Task

HIDDEN = {"text": 128, "chorales": 96, "etth1": 64, "vowels": 32, "adding": 48}


def load(
    name: str,
    data: str | PathLike[str] | None = None,
    *,
    cell: str = "gru",
    hidden: int | None = None,
    layers: int = 1,
    steps: int | None = None,
    text: str | None = None,
    batch: int | None = None,
) -> Task:
    """Build a task from the files in `data`, or from downloads; `text` replaces Shakespeare."""
    if name not in HIDDEN:
        raise SetupError(f"unknown task '{name}'; choose from {', '.join(HIDDEN)}")
    if batch is not None and batch < 1:
        raise SetupError(f"batch must be at least 1, got {batch}")
    shape = Shape(cell, hidden or HIDDEN[name], layers)
    if name == "text" and text is not None:
        contents = [text]
    else:
        folder = None if data is None else Path(data)
        contents = [read_source(s, folder) for key, s in SOURCES.items() if key.startswith(name)]
    task: Task = getattr(_built_in, name)(shape, *contents, **({"batch": batch} if batch else {}))
    if batch is not None:
        first = next(iter(task.batches(Generator())))
        if (most := len(first[-1] if isinstance(first, tuple) else first)) < batch:
            raise SetupError(f"task {name} has {most} examples, too few for a batch of {batch}")
    version = f"{shape} {task.version} data={digest(''.join(contents))[:16]}"
    return replace(task, steps=steps or task.steps, version=version)
