"""The preconditioner, for use in front of another optimizer."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from ._base import SharedMethods
from ._curvature.block import as_real
from ._model.plan import Exclusion, Scope
from ._recipe import Recipe, Schedule, resolve
from ._step.engine import Engine
from ._step.ranks import Ranks
from ._update import rule_of
from ._update.rule import unless_pruned

_OF_THE_STEP = {"lr", "momentum", "anneal_steps", "shrinkage", "fallback_rate"}


class Preconditioner(SharedMethods):
    """Rewrite ``.grad`` in place, so that any optimizer can step after it, as in LBANN.

    With the default recipe each matrix keeps the norm of its gradient, so the optimizer's rate
    keeps its meaning. Other gradients are only divided by ``loss_terms``.

    Args:
        optimizer: the one that steps afterwards. A recipe's KL clip reads its rates, and is off
            without it. The other arguments are those of :class:`KFAC`.
    """

    _FALLBACK = "unchanged"

    def __init__(
        self,
        model: nn.Module,
        *,
        recipe: str | Recipe = "default",
        optimizer: Optimizer | None = None,
        exclude: Exclusion | Iterable[Exclusion] = (),
        capture: str = "auto",
        kernels: bool = True,
        comm: Any = None,
        placement: str = "all",
        share_preconditioning: bool = False,
        scaler: Any = None,
        loss_terms: Schedule = 1,
        **settings: Any,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError("write Preconditioner(model), not Preconditioner(model.parameters())")
        for name in sorted(settings.keys() & _OF_THE_STEP):
            raise TypeError(f"{name} belongs to the optimizer that steps after the Preconditioner")
        if next(model.parameters(), None) is None:
            raise ValueError("the model has no parameters")
        self._optimizer = optimizer
        self.state = defaultdict(dict)
        self.param_groups = [{"params": list(model.parameters())}]
        engine = Engine(
            Scope.of(model, exclude),
            resolve(recipe, settings),
            Ranks(comm, placement, share_preconditioning),
            capture=capture,
            kernels=kernels,
            scaler=scaler,
            loss_terms=loss_terms,
        )
        self._model = model
        self._start(engine, model, steps=False)

    def step(self) -> bool:
        """Precondition the gradients. Collective.

        Returns:
            False if a gradient was not finite. All are then ``None``, which optimizers skip.
        """
        self.param_groups[0]["params"] = list(self._model.parameters())
        engine = self._pull_for_step()
        with engine.arithmetic():
            groups = self._optimizer.param_groups if self._optimizer else []
            step = engine.begin({p: group for group in groups for p in group["params"]}, wait=True)
            self._push_after_step()
            self._store.is_torn = False
            if step is None:
                self._model.zero_grad()
                return False
            checked = step.checked
            for parameter, value in (checked.grads | rule_of(self.recipe).directions(step)).items():
                assert parameter.grad is not None
                value = unless_pruned(value, as_real(parameter), checked.grads[parameter])
                if parameter.is_complex():
                    value = torch.view_as_complex(value.contiguous())
                if parameter.grad.is_sparse:
                    parameter.grad = value.to(parameter.dtype).to_sparse(1)
                else:
                    parameter.grad.copy_(value)
        return True

    def state_dict(self) -> dict[str, Any]:
        """Return the curvature, in the format that :class:`KFAC` uses."""
        self._push_all()
        (group,) = self.param_groups
        state = self._exported({place: self.state[p] for place, p in enumerate(group["params"])})
        return {"state": state, "param_groups": [group | {"params": list(state)}]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from ``state_dict``, with its recipe. One that does not fit changes nothing."""
        _, load = self._store.prepare(state_dict, self.param_groups)
        load(self.state, self.param_groups)
