"""Runs that are looked up in a journal, or else made and recorded."""

from pathlib import Path

import torch

from kfac_gru import KFAC

from ._curve import Curve
from ._journal import Journal, Key
from ._optimizers import Entrant, describe
from ._progress import progress_bar
from ._search import Point
from ._task import Task
from ._train import Conditions, train


class Runner:
    """Makes the runs of one comparison. Rank 0 alone reads, writes and shows progress."""

    def __init__(
        self, conditions: Conditions, journal: Path | None, rivals: Path | None, progress: bool
    ) -> None:
        self.conditions, ranks = conditions, conditions.ranks
        self._shown = progress and ranks.rank == 0

        def opened(path: Path | None) -> Journal:
            return ranks.on_all(lambda: Journal(path if ranks.rank == 0 else None))

        self._journal = opened(journal)
        self._rivals = self._journal if rivals is None else opened(rivals)
        device = ranks.device
        self.settings: Key = {
            "schedule": conditions.schedule,
            "clip": conditions.clip,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
            "threads": torch.get_num_threads(),
            "ranks": ranks.size,
            "torch": str(torch.__version__),
        }

    def run(
        self, task: Task, entrant: Entrant, point: Point | None, seed: int, steps: int
    ) -> Curve:
        """One run. It holds no times, so its key leaves out what only changes speed or rounding."""
        build, ranks = entrant.at(point), self.conditions.ranks
        optimizer = build(task.model().to(ranks.device))
        key = {
            "task": task.name,
            "optimizer": entrant.name,
            "rate": None if point is None else point.rate,
            "weight_decay": None if point is None else point.decay,
            "seed": seed,
            "steps": steps,
            "task_steps": task.steps,
            "task_version": task.version,
            "optimizer_settings": describe(optimizer),
            "device": ranks.device.type,
            **{name: self.settings[name] for name in ("schedule", "clip", "ranks")},
        }
        journal = self._journal if isinstance(optimizer, KFAC) else self._rivals
        saved = ranks.share(journal.get(key))
        if saved is not None:
            return saved
        shown = ("rate", "weight_decay", "seed")
        details = " ".join(f"{name} {key[name]:g}" for name in shown if key[name] is not None)
        with progress_bar(f"{task.name} {entrant.name} {details}", steps, self._shown) as show:
            curve = train(task, build, self.conditions, seed=seed, steps=steps, progress=show)
        curve = ranks.share(curve)
        ranks.on_first(lambda: journal.add(key, curve))
        return curve
