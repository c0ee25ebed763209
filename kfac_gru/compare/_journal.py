"""An append-only record of finished runs, one JSON object a line."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ._curve import Curve

Key = dict[str, Any]


class Journal:
    """Curves by key, kept in the file `path` if there is one. Processes may share the file."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._curves: dict[str, Curve] = {}
        if self._path is None:
            return
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._path.open("a+b") as file:
            file.seek(0)
            lines = file.readlines()
            if lines and not lines[-1].endswith(b"\n"):
                file.write(b"\n")
        for line in lines:
            try:
                key = json.loads(line)
                curve = Curve(**key.pop("curve"))
            except (ValueError, KeyError, TypeError, AttributeError):
                continue  # Cut short by an interruption: that run is made again.
            self._curves[_canonical(key)] = curve

    def get(self, key: Key) -> Curve | None:
        return self._curves.get(_canonical(key))

    def add(self, key: Key, curve: Curve) -> None:
        self._curves[_canonical(key)] = curve
        if self._path is not None:
            with self._path.open("ab", buffering=0) as file:
                file.write(f"{json.dumps({**key, 'curve': asdict(curve)})}\n".encode())


def _canonical(key: Key) -> str:
    return json.dumps(key, sort_keys=True)
