"""The optimizer."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from ._checks import require_number
from ._controls import Controls
from ._engine import Engine
from ._plan import Exclusion, require_model
from ._recipe import Recipe, resolve
from ._settings import Schedule
from ._state import checkpoint


class KFAC(Controls, Optimizer):
    """Train every parameter of ``model``, with Kronecker-factored curvature where a layer has it.

    >>> model = nn.GRU(3, 5)
    >>> optimizer = KFAC(model)
    >>> model(torch.randn(7, 2, 3))[0].square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.factors()["l0.Rh"].A.shape
    torch.Size([6, 6])

    Args:
        model: the model itself, not its parameters. It is not modified.
        lr, momentum: the recipe's by default.
        weight_decay: decoupled, as in AdamW.
        recipe: ``"default"``, ``"natural"``, ``"lbann"`` or a :class:`Recipe`.
        params: parameters or groups, as for any optimizer; all of the model's by default.
        exclude: modules, module paths or module types that get the Adam-style update.
        capture: ``"auto"``, or the fastest GRU path to use: ``"gradients"``, ``"gates"`` or
            ``"recompute"``.
        comm: an mpi4py communicator to average over.
        placement: which ranks take roots: ``"all"``, one for each ``"layer"``, or the ``"root"``.
        share_preconditioning: share out the products with the roots as well.
        scaler: the ``GradScaler`` in use. The default recipe does not need it.
        loss_terms: for a summed loss, the number of its terms. The default recipe does not need it.
        **settings: fields of the recipe to change.
    """

    _FALLBACK = "Adam-style"

    def __init__(
        self,
        model: nn.Module,
        lr: float | None = None,
        *,
        momentum: float | None = None,
        weight_decay: float = 0.0,
        recipe: str | Recipe = "default",
        params: ParamsT | None = None,
        exclude: Exclusion | Iterable[Exclusion] = (),
        capture: str = "auto",
        comm: Any = None,
        placement: str = "all",
        share_preconditioning: bool = False,
        scaler: Any = None,
        loss_terms: Schedule = 1,
        **settings: Any,
    ) -> None:
        require_model(model, "KFAC")
        recipe = resolve(recipe, settings)
        defaults = {
            "lr": recipe.lr if lr is None else lr,
            "momentum": recipe.momentum if momentum is None else momentum,
            "weight_decay": weight_decay,
        }
        Optimizer.__init__(self, model.parameters() if params is None else params, defaults)
        self._engine = Engine(
            model,
            recipe,
            exclude=exclude,
            capture=capture,
            comm=comm,
            placement=placement,
            share_preconditioning=share_preconditioning,
            scaler=scaler,
            loss_terms=loss_terms,
        )
        self._engine.adopt([p for group in self.param_groups for p in group["params"]])

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """Under MPI, have ``GradScaler`` call ``step()`` even on a rank that overflowed."""
        return self._engine.group.owns_gradients

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters. Layers added to the model since construction get blocks too."""
        settings = self.defaults | param_group
        lr = settings["lr"]
        require_number("lr", lr.item() if isinstance(lr, Tensor) else lr)
        require_number("momentum", settings["momentum"], 0, 1)
        require_number("weight_decay", settings["weight_decay"])
        super().add_param_group(param_group)
        if hasattr(self, "_engine"):
            self._engine.adopt(self.param_groups[-1]["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, unless a gradient is not finite. Collective."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = {p: group for group in self.param_groups for p in group["params"]}
        with self._engine.arithmetic():
            if checked := self._engine.begin(getattr(self, "grad_scale", None)):
                self.recipe._rule.step(self._engine.describe(checked, groups), self.state)
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and any statistics that came with them."""
        super().zero_grad(set_to_none)
        self._engine.gradients_cleared()

    def state_dict(self) -> dict[str, Any]:
        """Return torch's ``state`` and ``param_groups``, and the curvature under ``"kfac"``."""
        return super().state_dict() | {"kfac": checkpoint.save(self._engine)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from ``state_dict``, with its recipe. One that does not fit changes nothing."""
        apply = checkpoint.prepare_load(self._engine, state_dict)
        if "state" not in state_dict or "param_groups" not in state_dict:
            raise ValueError("this state has no momentum or groups: is it a Preconditioner's?")
        super().load_state_dict(state_dict)
        # torch has just cast the state to each parameter's type, which may have 16 bits.
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        for key, parameter in zip(keys, self._engine.parameters, strict=True):
            for name, value in state_dict["state"].get(key, {}).items():
                self.state[parameter][name] = checkpoint.restore(value, parameter)
        apply()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_engine": self._engine}
