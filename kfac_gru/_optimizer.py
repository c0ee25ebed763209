"""The optimizer."""

import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from . import _torch
from ._adam_keys import AdamKeys, first_beta
from ._base import SharedMethods
from ._capture.recorder import in_graph_capture
from ._checks import require_choice, require_number
from ._model.plan import Exclusion, Scope
from ._recipe import Recipe, Schedule, resolve
from ._step.engine import Engine
from ._step.ranks import Ranks
from ._update import means, rule_of

_ADAMS_RATE = 0.001


@_torch.unscales_by_itself
class KFAC(SharedMethods, Optimizer):
    """Train every parameter of ``model``, with Kronecker-factored curvature where a layer has it.

    >>> model = nn.GRU(3, 5)
    >>> optimizer = KFAC(model)
    >>> model(torch.randn(7, 2, 3))[0].square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.factors()["l0.Rh"].A.shape
    torch.Size([6, 6])

    Args:
        model: a module; or parameters or groups, as for Adam, whose layers are then looked up.
        lr, momentum: the recipe's by default.
        betas: Adam's. The first is the momentum, unless that is given; the second has no effect.
        eps, amsgrad, foreach, fused, decoupled_weight_decay: Adam's, which have no effect.
        weight_decay: decoupled, as in AdamW, and on top of the default recipe's own.
        maximize: climb the gradient.
        capturable: allow a step to be captured in a CUDA graph.
        recipe: ``"default"``, ``"natural"``, ``"lbann"`` or a :class:`Recipe`.
        params: parameters or groups, as for any optimizer; all of the model's by default.
        exclude: modules, module paths or module types that get the Adam-style update, with all
            inside them.
        capture: ``"auto"``, or the fastest GRU path to use: ``"gradients"``, ``"gates"`` or
            ``"recompute"``.
        kernels: whether native kernels run the recurrent layers, the statistics and the step.
        comm: an mpi4py communicator to average over.
        placement: which ranks take roots: ``"all"``, one for each ``"layer"``, or the ``"root"``.
        share_preconditioning: share out the products with the roots as well.
        scaler: the ``GradScaler``, if you call ``unscale_``. The default recipe does not need it.
        loss_terms: for a summed loss, the number of its terms, or a function of the step that
            gives it. The default recipe does not need it.
        **settings: fields of the recipe to change.
    """

    _FALLBACK = "Adam-style"

    def __init__(
        self,
        model: nn.Module | ParamsT | None = None,
        lr: float | Tensor | None = None,
        betas: Sequence[float] | None = None,
        eps: float | None = None,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        momentum: float | None = None,
        recipe: str | Recipe = "default",
        params: ParamsT | None = None,
        exclude: Exclusion | Iterable[Exclusion] = (),
        capture: str = "auto",
        kernels: bool = True,
        comm: Any = None,
        placement: str = "all",
        share_preconditioning: bool = False,
        scaler: Any = None,
        loss_terms: Schedule = 1,
        maximize: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        differentiable: bool = False,
        decoupled_weight_decay: bool = True,
        **settings: Any,
    ) -> None:
        module, params = _model_and_parameters(model, params)
        if momentum is None and betas is not None:
            momentum = first_beta(betas)
        given = {"lr": lr.item() if isinstance(lr, Tensor) else lr, "momentum": momentum}
        recipe = resolve(recipe, settings | {n: v for n, v in given.items() if v is not None})
        require_choice("differentiable", differentiable, (False,))
        if capturable and not recipe._is_default:
            raise ValueError(f"update={recipe.update!r} is not capturable: use the default recipe")
        defaults = {
            "lr": recipe.lr if lr is None else lr,
            "momentum": recipe.momentum,
            "weight_decay": weight_decay,
            "maximize": maximize,
        }
        flags = {"amsgrad": amsgrad, "capturable": capturable, "foreach": foreach, "fused": fused}
        self._adam_keys = AdamKeys(betas, eps, **flags)
        Optimizer.__init__(self, params, defaults)
        self._capturable = capturable
        engine = Engine(
            Scope.of(module, exclude),
            recipe,
            Ranks(comm, placement, share_preconditioning),
            capture=capture,
            kernels=kernels,
            scaler=scaler,
            loss_terms=loss_terms,
        )
        self._start(engine, module)
        # Frameworks pass parameters, and a rate that was chosen for Adam.
        rate = max(float(group["lr"]) for group in self.param_groups)
        if module is None and recipe._is_default and 0 < rate <= _ADAMS_RATE:
            _notice_low_rate()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Train more parameters. Layers added to the model since construction get blocks too."""
        if isinstance(param_group, dict):
            if "betas" in param_group:
                param_group.setdefault("momentum", first_beta(param_group["betas"]))
            _check_group(self.defaults | param_group)
        super().add_param_group(param_group)
        self._adam_keys.reconcile(self.param_groups)
        if hasattr(self, "_engine"):
            try:
                self._store.pull(self.state, self.param_groups)
                self._store.synchronize(self.param_groups)
            except (TypeError, ValueError):
                self.param_groups.pop()
                raise
            self._mind_graphs()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step, unless a gradient is not finite. Collective."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._adam_keys.reconcile(self.param_groups)
        engine = self._pull_for_step()
        if self._store.averaged:
            raise RuntimeError(
                "the model holds the averaged weights of optimizer.eval(): call optimizer.train() "
                "before the forward pass of a training step"
            )
        if in_graph_capture() and not (self._capturable and "stepper" in engine.workspace):
            raise RuntimeError(
                "to capture a step in a CUDA graph, write KFAC(model, capturable=True) and take "
                "a few steps before the capture"
            )
        groups = {p: group for group in self.param_groups for p in group["params"]}
        if (exempt := engine.workspace.get("exempt")) is None:
            exempt = engine.workspace["exempt"] = [
                *filter(_torch.is_exempt, engine.plan.parameters)
            ]
        for parameter in (p for p in exempt if groups[p]["weight_decay"]):
            groups[parameter] = groups[parameter] | {"weight_decay": 0.0}
        climbing = [p for g in self.param_groups if g.get("maximize") for p in g["params"]]
        scale, overflow = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        try:
            with engine.arithmetic():
                if step := engine.begin(groups, scale, overflow):
                    grads = step.checked.raw
                    if climbing:
                        grads |= {p: -grads[p] for p in grads.keys() & climbing}
                    rule_of(self.recipe).step(step, self.state)
                    self._store.counts.advance(step.checked, self.state)
        finally:
            self._push_after_step()
        self._store.is_torn = False
        return loss

    def eval(self) -> None:
        """Put the running mean of the weights into the model, to validate or to save it.

        With no scheduler, that is a better model than the last weights. Call :meth:`train` before
        the next forward pass that you train on. Buffers stay as they are. So do weights that you
        have loaded or stopped training, and those under the textbook rule, which keeps no mean.
        """
        self._use_averages(True)

    def train(self) -> None:
        """Undo any :meth:`eval` bit for bit. Weights that you have loaded since then stay."""
        self._use_averages(False)

    @torch.inference_mode(False)
    def _use_averages(self, wanted: bool) -> None:
        engine, store = self._engine, self._store
        if self.param_groups[0].get("kfac", {}).get("averaged", store.averaged) == wanted:
            return
        store.pull(self.state, self.param_groups)
        means.swap(engine.plan.parameters[:: 1 if wanted else -1], engine.blocks, self.state)
        store.averaged = wanted
        store.push(self.state, self.param_groups)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and any statistics that came with them."""
        super().zero_grad(set_to_none)
        self._engine.recorder.gradients_cleared()
        self._engine.ranks.share = None
        self._follow_model()

    def state_dict(self) -> dict[str, Any]:
        """Return ``state`` and ``param_groups``, which hold all that a run needs to resume."""
        self._adam_keys.reconcile(self.param_groups)
        self._push_all()
        saved = super().state_dict()
        return saved | {"state": self._exported(saved["state"])}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Resume from ``state_dict``, with its recipe. One that does not fit changes nothing."""
        prepared = []

        def check(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            if not all("lr" in group for group in saved.get("param_groups", [{}])):
                raise ValueError("this state has no rates: is it a model's, or a Preconditioner's?")
            groups, load = self._store.prepare(saved, self.param_groups)
            prepared.append(load)
            groups = [{"maximize": False} | group for group in groups]
            for group in groups:
                _check_group(self.defaults | group)
            # torch would cast the state to each parameter's type, which may have 16 bits.
            return {"state": {}, "param_groups": groups}

        def apply(_: Optimizer) -> None:
            prepared[0](self.state, self.param_groups)
            self._adam_keys.reconcile(self.param_groups)

        with (
            self.register_load_state_dict_pre_hook(check),
            self.register_load_state_dict_post_hook(apply, prepend=True),
        ):
            super().load_state_dict(state_dict)
        self._mind_graphs()

    def __getstate__(self) -> dict[str, Any]:
        own = {
            name: getattr(self, name) for name in ("_engine", "_store", "_capturable", "_adam_keys")
        }
        return super().__getstate__() | own


def _model_and_parameters(first: Any, params: ParamsT | None) -> tuple[nn.Module | None, ParamsT]:
    if isinstance(first, nn.Module):
        return first, first.parameters() if params is None else params
    if (first is None) == (params is None):
        raise TypeError(
            "KFAC needs a model, its parameters, or a model and params=: "
            "write KFAC(model) or KFAC(model.parameters())"
        )
    return None, first if params is None else params


@cache
def _notice_low_rate() -> None:
    logging.getLogger("kfac_gru").warning(
        "KFAC was given a rate of %g or less, as is usual for Adam. Its own default is %g. Try "
        "both: the default is usually faster from scratch, and the lower rate can end better on "
        "little data or from pretrained weights",
        _ADAMS_RATE,
        Recipe.lr,
    )


def _check_group(group: dict[str, Any]) -> None:
    lr = group["lr"]
    require_number("lr", lr.item() if isinstance(lr, Tensor) else lr)
    require_number("momentum", group["momentum"], 0, 1)
    require_number("weight_decay", group["weight_decay"])
