"""Runs that are looked up in the journal, or else made and recorded."""

from pathlib import Path

import torch

from ._journal import Journal, Key
from ._optimizers import Entrant, describe
from ._progress import progress_bar
from ._ranks import Ranks
from ._task import Task
from ._train import Curve, train, warm_up


class Runner:
    """Makes the runs of one comparison. Rank 0 alone reads, writes and shows progress."""

    def __init__(self, schedule: str, ranks: Ranks, out: Path | None, progress: bool) -> None:
        self._schedule, self._ranks = schedule, ranks
        self._shown = progress and ranks.rank == 0
        self._journal = ranks.on_all(lambda: Journal(out if ranks.rank == 0 else None))
        self._warm: set[tuple[str, str]] = set()
        device = ranks.device
        self.settings: Key = {
            "schedule": schedule,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
            "threads": torch.get_num_threads(),
            "ranks": ranks.size,
            "torch": str(torch.__version__),
        }

    def run(
        self, stage: str, task: Task, entrant: Entrant, rate: float | None, seed: int, steps: int
    ) -> Curve:
        """One run. Its `stage` is in the key, so a tuning run never supplies a reported time."""
        build, ranks = entrant.at(rate), self._ranks
        key = {
            "stage": stage,
            "task": task.name,
            "optimizer": entrant.name,
            "rate": rate,
            "seed": seed,
            "steps": steps,
            "task_version": task.version,
            "optimizer_settings": describe(build(task.model().to(ranks.device))),
            **self.settings,
        }
        saved = ranks.share(self._journal.get(key))
        if saved is not None:
            return saved
        if stage == "measure" and (task.name, entrant.name) not in self._warm:
            self._warm.add((task.name, entrant.name))
            warm_up(task, build, ranks)
        at_rate = "" if rate is None else f" rate {rate:g}"
        label = f"{stage} {task.name} {entrant.name}{at_rate} seed {seed}"
        with progress_bar(label, steps, self._shown) as show:
            curve = train(
                task,
                build,
                seed=seed,
                steps=steps,
                schedule=self._schedule,
                ranks=ranks,
                progress=show,
            )
        curve = ranks.share(curve)
        ranks.on_first(lambda: self._journal.add(key, curve))
        return curve
