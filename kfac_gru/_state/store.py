"""Keep an engine and torch's ``state`` and ``param_groups`` in step.

The engine works on the very tensors that lie in ``state``. Other libraries rekey, move, convert and
clear what is there, and replace parameters and groups: any such change is noticed by identity at
the next step, and the engine then reads everything anew.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from dataclasses import fields
from typing import Any

from torch import Tensor

from .._capture.forms import Findings
from .._model.plan import Plan, shaped
from .._recipe import Ramp, Recipe
from .._step.engine import Engine
from .._update import means
from .._update.rule import State
from . import header, layout, migration
from .counts import Counts

Groups = Sequence[dict[str, Any]]
Loader = Callable[[State, Groups], None]


def _parameters(groups: Groups) -> list[Any]:
    return [parameter for group in groups for parameter in group["params"]]


def _values(state: State, parameters: Sequence[Tensor]) -> list[Any]:
    values: list[Any] = []
    for entry in filter(None, map(state.get, parameters)):
        values += entry.values()
    return values


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class _Snapshot:
    """Which tensors a state holds, and where: ``.data =`` replaces memory under a kernel."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self._tensors = [value for value in values if isinstance(value, Tensor)]
        self._addresses = [*map(Tensor.data_ptr, self._tensors)]

    def matches(self, values: list[Any]) -> bool:
        same = _are_same(values, self.values) or _are_same(
            _Snapshot(values)._tensors, self._tensors
        )
        return same and [*map(Tensor.data_ptr, self._tensors)] == self._addresses


class Store:
    """Remembers what it last wrote. Without ``steps``, it keeps the curvature alone.

    Attributes:
        averaged: whether the weights have changed places with their running means.
        is_torn: whether a step has begun and not ended. The next one then reads everything anew.
        is_agreed: whether the ranks have met since the parameters last changed. One rank alone
            may notice a change, as when it saves or validates.
    """

    def __init__(self, engine: Engine, steps: bool) -> None:
        self._engine, self._steps = engine, steps
        self._snapshot = _Snapshot([])
        self._header: dict[str, Any] = {}
        self._written: list[object] = []
        self._names: set[str] = set()
        self._revision, self.averaged = -1, False
        self._recipe = self._findings = ""
        self.counts = Counts([], {})
        self.is_torn = self.is_agreed = False

    def pull(self, state: State, groups: Groups) -> None:
        """Follow any change since the last :meth:`push`."""
        engine, parameters = self._engine, shaped(_parameters(groups))
        stored = groups[0].get("kfac", self._header)
        untouched = not self.is_torn and self._snapshot.matches(_values(state, parameters))
        if engine.plan.fits(parameters) and untouched and stored == self._header:
            return
        head = None if stored == self._header else header.parse(stored)
        recipe = engine.recipe if head is None else header.decode(head.recipe, engine.recipe)
        is_ours = head is None or head.findings == self._findings
        findings = None if head is None or is_ours else Findings.decode(head.findings, parameters)
        plan = engine.plan.revised(parameters, engine.recorder, recipe, findings)
        stays = head is None or (is_ours and head.averaged)
        with self._training_weights(state) if stays else nullcontext():
            self._adopt(plan, recipe, head, self._fitting(plan, recipe, state), state, groups)
        self.is_torn = False

    def replan(self, findings: Findings, state: State, groups: Groups, search: bool) -> None:
        """Go on with what watching the model has shown."""
        engine, recipe = self._engine, self._engine.recipe
        plan = engine.plan.revised(_parameters(groups), engine.recorder, recipe, findings, search)
        with self._training_weights(state):
            self._adopt(plan, recipe, None, self._fitting(plan, recipe, state), state, groups)

    @contextmanager
    def _training_weights(self, state: State) -> Iterator[None]:
        """Leave ``eval()`` meanwhile: an entry that a new plan drops would take them with it."""
        engine = self._engine
        held = [
            p for p in engine.plan.parameters if self.averaged and "average" in state.get(p, ())
        ]
        held = [p for p in held if not layout.misfit("", p, state[p])]
        means.swap(held[::-1], engine.blocks, state)
        try:
            yield
        finally:
            means.swap(held, engine.blocks, state)

    def _fitting(self, plan: Plan, recipe: Recipe, state: State) -> State:
        """Return the entries of ``state``, but ours anew where a block has come or gone."""
        unfit = set(layout.check(plan, recipe, self._steps, state))
        known = self._engine.plan.catalog
        for weight, form in plan.findings.forms.items():
            if weight in known.bare and not form.is_bare:
                unfit.add(weight)
            is_new = weight in known.bare or weight not in self._engine.plan.findings.forms
            if is_new and form.bias is not None and "square" in state.get(form.bias, ()):
                unfit.add(form.bias)
        entries = {p: state.get(p, {}) for p in plan.parameters}
        entries |= {p: layout.foreign(entries[p], self._names) for p in unfit}
        return {p: layout.restore(entry, p, False) for p, entry in entries.items()}

    def synchronize(self, groups: Groups) -> None:
        """Compare the ranks' plans and settings, and under MPI share new weights. Collective."""
        engine = self._engine
        values = {field.name: getattr(engine.recipe, field.name) for field in fields(Recipe)}
        opaque = {n for n, value in values.items() if callable(value) and type(value) is not Ramp}
        lines = [f"{n}={'a function' if n in opaque else value}" for n, value in values.items()]
        local = set(_parameters([group for group in groups if group.get("local")]))
        self.is_agreed = True
        engine.ranks.synchronize(engine.plan, lines, local)

    def push(self, state: State, groups: Groups, whole: bool = False) -> None:
        """Write what has changed in the engine, or with ``whole`` all of it."""
        engine = self._engine
        if whole or self._revision != engine.revision:
            written = layout.signature(engine.plan)
            if whole or written != self._written:
                self._names |= layout.write(engine.plan, engine.recipe, self._steps, state)
            self._revision, self._written = engine.revision, written
        values = _values(state, engine.plan.parameters)
        if not _are_same(values, self._snapshot.values):
            self._snapshot = _Snapshot(values)
        self._header = header.Header(
            version=header.VERSION,
            recipe=self._recipe,
            step=engine.recorder.step,
            next_factors=engine.statistics.next_factors,
            next_roots=engine.statistics.next_roots,
            skipped=engine.guard.skipped,
            findings=self._findings,
            averaged=self.averaged,
        )._asdict()
        for group in groups:
            group["kfac"] = self._header

    def prepare(self, saved: dict[str, Any], groups: Groups) -> tuple[Groups, Loader]:
        """Check a ``state_dict``, changing nothing. Return its groups, and what loads the rest."""
        try:
            return self._prepare(saved, _parameters(groups))
        except KeyError as error:
            raise ValueError(f"this state is incomplete: it has no {error}") from None

    def _prepare(self, saved: dict[str, Any], parameters: list[Tensor]) -> tuple[Groups, Loader]:
        engine, past = self._engine, migration.Past.of(saved)
        groups = past.groups if past else saved.get("param_groups", ())
        head = header.parse(past.header if past else groups[0].get("kfac") if groups else None)
        recipe = header.decode(head.recipe, engine.recipe)
        findings = Findings.decode(head.findings, shaped(parameters))
        plan = engine.plan.revised(parameters, engine.recorder, recipe, findings)
        keys = _parameters(groups)
        if groups and len(keys) != len(parameters):
            raise ValueError(
                f"this is the state of another model, or of other groups: it has {len(keys)} "
                f"parameters, where this has {len(parameters)}"
            )
        entries = {p: saved["state"].get(key, {}) for key, p in zip(keys, parameters, strict=False)}
        entries = {p: layout.unpacked(entries.get(p, {})) for p in plan.parameters}
        if past is not None:
            entries = past.entries(entries, plan, recipe, self._steps)
        for problem in layout.check(plan, recipe, self._steps, entries).values():
            raise ValueError(problem)
        copies = {p: layout.restore(entry, p, True) for p, entry in entries.items()}
        others = deepcopy({key: saved["state"][key] for key in saved["state"].keys() - keys})

        def apply(state: State, groups: Groups) -> None:
            engine.recorder.clear()
            state.clear()
            state.update(others)
            self._adopt(plan, recipe, head, copies, state, groups)

        return groups, apply

    def _adopt(
        self,
        plan: Plan,
        recipe: Recipe,
        head: header.Header | None,
        entries: State,
        state: State,
        groups: Groups,
    ) -> None:
        engine = self._engine
        self.is_agreed &= engine.plan.fits(shaped(_parameters(groups)))
        state.update(entries)
        for parameter in [key for key in state if isinstance(key, Tensor) and key not in entries]:
            del state[parameter]
        self.counts = Counts(plan.parameters if self._steps else [], state)
        layout.read(plan, state)
        engine.adopt(plan, recipe)
        if head is not None:
            engine.guard.count()
            self.averaged = head.averaged
            engine.recorder.step, engine.guard.skipped = head.step, head.skipped
            engine.statistics.next_factors = head.next_factors
            engine.statistics.next_roots = head.next_roots
        engine.arm()
        self._findings = plan.findings.encode(plan.parameters)
        self._recipe, self._snapshot = header.encode(recipe), _Snapshot([])
        self.push(state, groups, whole=True)
