"""The methods that ``KFAC`` and ``Preconditioner`` have in common."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from . import _report
from ._curvature import averaging
from ._curvature.block import Factors
from ._engine import Engine
from ._recipe import Recipe
from .distributed._replicas import find_ddp


class Controls:
    """Inspection, curvature from another loss, and explicit collectives."""

    _engine: Engine
    _FALLBACK: str

    @property
    def recipe(self) -> Recipe:
        """The settings in force. After ``load_state_dict`` they are the checkpoint's."""
        return self._engine.recipe

    def factors(self) -> dict[str, Factors]:
        """Return copies of the undamped running averages, by block name, such as ``gru.l0.Rh``.

        ``A`` has the bias coordinate last. With several ranks, each holds its own estimate until
        roots are taken or :meth:`flush` is called.
        """
        blocks = self._engine.blocks
        return {name: pair for block in blocks for name, pair in block.factors().items()}

    def summary(self) -> str:
        """Return a table of each parameter's block, or why it has none, and totals."""
        return _report.summary(self._engine, self._FALLBACK)

    def average_gradients(self, weight: float = 1.0) -> None:
        """Average the gradients over MPI ranks now, rather than in ``step()``. Collective.

        Call it after the last backward pass, and before clipping or ``GradScaler.unscale_``.
        ``weight`` is this rank's part in the mean, such as the size of its shard.
        """
        self._engine.average_gradients(weight)

    def flush(self) -> None:
        """Give all ranks the same factors, so that any rank's checkpoint is whole. Collective."""
        averaging.agree(self._engine.sites, self._engine.group)

    @contextmanager
    def curvature(self) -> Iterator[bool]:
        """Let the backward passes in this block feed the factors, and leave ``.grad`` as it is.

        Their rows replace those of the step's ordinary backward passes. The value is whether this
        step gathers statistics at all; if not, the extra backward pass can be left out.
        """
        engine = self._engine
        ddp = find_ddp(engine.plan.model)
        with engine.recorder.curvature(), nullcontext() if ddp is None else ddp.no_sync():
            grads = {parameter: parameter.grad for parameter in engine.plan.names}
            for parameter in grads:
                parameter.grad = None
            try:
                yield engine.watcher.on
            finally:
                for parameter, grad in grads.items():
                    parameter.grad = grad
