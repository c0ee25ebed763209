"""The methods that ``KFAC`` and ``Preconditioner`` have in common."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from . import _torch
from ._capture.recorder import in_graph_capture
from ._curvature import averaging
from ._curvature.block import Factors
from ._model.plan import shaped
from ._recipe import Recipe
from ._report import diagnostics, summary
from ._state import layout
from ._state.store import Store
from ._step.engine import Engine


class SharedMethods:
    """Inspection, curvature from another loss, and explicit collectives."""

    state: Any
    param_groups: list[dict[str, Any]]
    _FALLBACK: str

    def _start(self, engine: Engine, model: nn.Module | None, steps: bool = True) -> None:
        """Plan for the groups, and meet the other ranks. Collective."""
        self._engine, self._store = engine, Store(engine, steps)
        self._store.pull(self.state, self.param_groups)
        self._store.synchronize(self.param_groups)
        if engine.ranks.connect(self, engine.plan, model):  # type: ignore[arg-type]
            self._join_wrapper()

    def _join_wrapper(self) -> None:
        self._engine.recorder.has_ddp = True
        self._store.synchronize(self.param_groups)

    def _pull(self) -> Engine:
        """Return the engine, once it follows the groups, their state and DDP. Collective."""
        engine, plan = self._engine, self._engine.plan
        self._store.pull(self.state, self.param_groups)
        engine.late |= engine.plan is not plan
        if not self._store.is_agreed:
            engine.late = True
            self._store.synchronize(self.param_groups)
        if not engine.ranks.settled and engine.ranks.settle(self, engine.plan):  # type: ignore[arg-type]
            self._join_wrapper()
        return engine

    def _pull_for_step(self) -> Engine:
        """Do as :meth:`_pull` does, and give blocks to the weights just found. Collective."""
        engine = self._pull()
        self._store.is_torn = True
        if findings := engine.news():
            self._store.replan(findings, self.state, self.param_groups, search=False)
        return engine

    def _push_after_step(self) -> None:
        """Write the state, and look again for the layers whose rows have stopped coming."""
        engine = self._engine
        self._store.push(self.state, self.param_groups)
        if engine.lost or engine.plan.is_rewired():
            known, lost, engine.lost = engine.plan.findings, engine.lost, []
            sought = known.sought | {block.weight for site in lost for block in site.blocks}
            self._store.replan(replace(known, sought=sought), self.state, self.param_groups, True)
        self._mind_graphs()

    def _mind_graphs(self) -> None:
        """Keep what a step under capture has used. After that, raise if it has been replaced."""
        engine, is_capturing = self._engine, in_graph_capture()
        if is_capturing or engine.graphs.is_captured:
            tensors = [*engine.plan.parameters, *layout.on_device(engine.plan, self.state)]
            mind = engine.graphs.capture if is_capturing else engine.graphs.check
            mind(tensors, engine.workspace.get("stepper"))

    def _follow_model(self) -> None:
        """Before a forward pass, catch up with other code's changes to the model's modules."""
        engine = self._engine
        if engine.plan.is_rewired() and engine.plan.fits(
            shaped(p for group in self.param_groups for p in group["params"])
        ):
            self._store.pull(self.state, self.param_groups)
            self._store.replan(engine.plan.findings, self.state, self.param_groups, search=False)
        engine.watcher.repair()

    def _exported(self, state: dict[Any, Any]) -> dict[Any, Any]:
        """Copy the dictionaries of a state, which later steps would refill."""
        # That package loads into the tensors of a new optimizer, which cannot know a root's rank.
        copy = layout.padded if "torch.distributed.checkpoint" in sys.modules else dict
        state = {key: copy(own) if isinstance(own, dict) else own for key, own in state.items()}
        if _torch.is_saving_by_keys() and self.recipe._is_default:
            parameters = (p for group in self.param_groups for p in group["params"])
            places = {p: place for place, p in enumerate(parameters) if place in state}
            entries = layout.packed(self._engine.plan, {p: state[i] for p, i in places.items()})
            state |= {places[p]: entry for p, entry in entries.items()}
        return state

    def _push_all(self) -> None:
        self._store.pull(self.state, self.param_groups)
        self._engine.guard.count()
        self._store.push(self.state, self.param_groups, whole=True)

    @property
    def recipe(self) -> Recipe:
        """The settings in force. After ``load_state_dict`` they are the checkpoint's."""
        return self._engine.recipe

    def factors(self) -> dict[str, Factors]:
        """Return copies of the undamped running averages, by block name, such as ``gru.l0.Rh``.

        ``A`` has the bias coordinate last, and a diagonal factor is a vector. With several ranks,
        each holds its own estimate until roots are taken or :meth:`flush` is called.
        """
        blocks = self._engine.blocks
        return {name: pair for block in blocks for name, pair in block.factors().items()}

    def summary(self) -> str:
        """Return a table of each parameter's block, or why it has none, and totals."""
        return summary.summary(self._engine, self._FALLBACK)

    def diagnostics(self, losses: Iterable[Tensor] | None = None) -> dict[str, float]:
        """Return numbers to log, under names such as ``step_size/gru.l0.Rh``. It changes nothing.

        ``docs/troubleshooting.md`` explains them. One that is not known, or that the rule
        does not keep, is left out.

        Args:
            losses: a generator of the losses of some new batches, of which 16 are usually enough.
                Their gradients measure the noise, and give ``critical_batches``. Under DDP, take
                them from the wrapper's ``module``.
        """
        return diagnostics.collect(self._engine, self.state, losses, self._store.averaged)

    def average_gradients(self, weight: float = 1.0) -> None:
        """Average the gradients over MPI ranks now, rather than in ``step()``. Collective.

        Call it after the last backward pass, and before clipping or ``GradScaler.unscale_``.
        ``weight`` is this rank's part in the mean, such as the size of its shard.
        """
        engine = self._engine
        if engine.group.size > 1 or not engine.ranks.settled:
            self._pull()
        engine.ranks.average_gradients(engine.plan.parameters, weight, engine.recorder.step)

    def flush(self) -> None:
        """Give all ranks the same factors, so that any rank's checkpoint is whole. Collective."""
        engine = self._pull()
        averaging.agree([*filter(engine.ranks.is_shared, engine.sites)], engine.group)

    @contextmanager
    def curvature(self) -> Iterator[bool]:
        """Let the backward passes in this block feed the factors, and leave ``.grad`` as it is.

        Their rows replace those of the step's ordinary backward passes. The value is whether this
        step gathers statistics at all; if not, the extra backward pass can be left out.
        """
        engine = self._pull()
        ddp = engine.ranks.ddp
        with engine.recorder.curvature(), nullcontext() if ddp is None else ddp.no_sync():
            grads = {parameter: parameter.grad for parameter in engine.plan.names}
            for parameter in grads:
                parameter.grad = None
            try:
                yield engine.watcher.on
            finally:
                for parameter, grad in grads.items():
                    parameter.grad = grad
