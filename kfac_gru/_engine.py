"""The machinery under both ``KFAC`` and ``Preconditioner``: from a backward pass to fresh roots."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, cast

from torch import Tensor, nn

from . import _report
from ._capture.recorder import Recorder, plain_arithmetic
from ._capture.watcher import Watcher
from ._checks import require_choice, require_number
from ._curvature import averaging
from ._curvature.block import Block, Site
from ._curvature.factor import real_type
from ._curvature.refresh import refresh
from ._guard import Checked, Gradients, Guard
from ._plan import Exclusion, Plan
from ._recipe import Recipe
from ._settings import Schedule
from ._update.rule import Step
from .distributed import _replicas
from .distributed._placement import PLACEMENTS, assign

_LOG = logging.getLogger("kfac_gru")


class Engine:
    """Keeps the factors and roots of a model up to date.

    Attributes:
        next_factors, next_roots: the steps at which each is next due.
        rooted: the names of the sites that have had roots.
        seconds: this rank's time in each stage.
    """

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        *,
        exclude: Exclusion | Iterable[Exclusion],
        capture: str,
        comm: Any,
        placement: str,
        share_preconditioning: bool,
        scaler: Any,
        loss_terms: Schedule,
    ) -> None:
        require_choice("capture", capture, ("auto", "gradients", "gates", "recompute"))
        require_choice("placement", placement, PLACEMENTS)
        if not callable(loss_terms):
            require_number("loss_terms", loss_terms, above=True)
        self.plan = Plan(model, exclude)
        self.recorder = Recorder(recipe, capture)
        self.watcher = Watcher()
        self.group = _replicas.connect(model, comm)
        self.recorder.has_ddp = _replicas.find_ddp(model) is not None
        self.placement, self.share_preconditioning = placement, share_preconditioning
        self.scaler, self.loss_terms = scaler, loss_terms
        self.parameters: list[Tensor] = []
        self.next_factors = self.next_roots = 0
        self.guard = Guard()
        self.rooted: set[str] = set()
        self.seconds = {"factors": 0.0, "roots": 0.0}
        self._share: float | None = None  # This rank's part of the gradient, once averaged.
        self._unseen: set[Site] = set()

    @property
    def recipe(self) -> Recipe:
        return cast(Recipe, self.recorder.recipe)

    @property
    def sites(self) -> list[Site]:
        return self.recorder.sites

    @property
    def blocks(self) -> list[Block]:
        return [block for site in self.sites for block in site.blocks]

    def adopt(self, parameters: Sequence[Tensor]) -> None:
        """Start to train ``parameters``. Collective."""
        known = set(self.plan.names)
        for module, capture in self.plan.extend(self.recorder).items():
            self.watcher.captures[module] = capture
            self.sites.extend(capture.sites)
        for parameter in parameters:
            self.plan.names.setdefault(parameter, f"(parameter {len(self.plan.names)})")
            if parameter.is_complex():
                raise TypeError(f"{self.plan.names[parameter]} is complex; store it as real pairs")
        self.parameters += parameters
        self.recorder.trained.update(parameters)
        if self.group.size > 1:
            tensors = {name: p for p, name in self.plan.names.items() if p not in known}
            buffers = {} if known else dict(self.plan.model.named_buffers())
            _replicas.synchronize(self.group, tensors | buffers, _report.settings(self))
        self.arm()

    def arm(self) -> None:
        """Watch the coming forward passes if, and only if, this step gathers statistics."""
        self.watcher.switch(self.recorder.step >= self.next_factors)

    def average_gradients(self, weight: float) -> None:
        """Average the gradients over MPI ranks. Collective."""
        require_number("weight", weight)
        if self.group.owns_gradients:
            self._share = _replicas.average_gradients(
                self.group, self.parameters, weight, self.recorder.step
            )
        elif self.group.size > 1 and weight != 1:
            raise ValueError("DistributedDataParallel weighs ranks equally: scale the loss instead")

    def gradients_cleared(self) -> None:
        """Forget what belongs to gradients that were dropped without a step."""
        self.recorder.gradients_cleared()
        self._share = None

    def arithmetic(self) -> AbstractContextManager[None]:
        """Return the context for a step's arithmetic: no autograd, no autocast."""
        return plain_arithmetic(self.parameters[0])

    def begin(self, grad_scale: Tensor | None = None, wait: bool = False) -> Checked | None:
        """Start a step: return its dense gradients, or ``None`` if it is to be skipped. Collective.

        ``grad_scale`` is a loss scale that is still in the gradients. With ``wait``, a bad step
        is always skipped here and never left for the caller to mask.
        """
        try:
            if grad_scale is not None:
                for parameter in self.parameters:
                    if parameter.grad is not None:
                        parameter.grad.div_(grad_scale.to(parameter.device))
            if self._share is None:
                self.average_gradients(1.0)
            return self._begin(grad_scale, wait)
        finally:
            self.recorder.clear()
            self._share = None
            self.arm()

    def _begin(self, grad_scale: Tensor | None, wait: bool) -> Checked | None:
        step, rule = self.recorder.step, self.recipe._rule
        terms = self.loss_terms(step) if callable(self.loss_terms) else self.loss_terms
        require_number("loss_terms", terms, above=True)
        grads = {
            p: p.grad.to_dense().to(real_type(p.dtype))
            for p in self.parameters
            if p.grad is not None
        }
        if not grads:
            return None
        if terms != 1:
            grads = {parameter: grad / terms for parameter, grad in grads.items()}
        sites = [site for site in self.sites if self.recorder.trained_weight(site) is not None]
        roots_due = step >= self.next_roots
        first_rows = any(site.rows and site.name not in self.rooted for site in sites)
        checked = self.guard.check(grads, wait or roots_due or first_rows or self.group.size > 1)
        if checked is None:
            return None

        if self.watcher.on:
            start = perf_counter()
            share = 1 / self.group.size if self._share is None else self._share
            scale = share / terms / self._loss_scale(grad_scale)
            fed = averaging.fold(sites, self.recipe, rule.RELATIVE, self.group, scale, checked.live)
            self._warn_of_unseen(sites, fed, grads)
            roots_due |= any(site.name not in self.rooted for site in fed)
            self.rooted.update(site.name for site in fed)
            self.next_factors = step + int(self.recipe._at("factor_interval", step))
            self.seconds["factors"] += perf_counter() - start
        if roots_due:
            start = perf_counter()
            averaging.agree(sites, self.group)
            refresh(sites, self.recipe, rule.RELATIVE, step, self.group, self.placement)
            for block in (block for site in sites for block in site.blocks):
                block.gain = rule.gain(block)
            self.next_roots = step + int(self.recipe._at("inverse_interval", step))
            self.seconds["roots"] += perf_counter() - start
            _report.log_roots(_LOG, self)
        self.recorder.step += 1
        return checked

    def _loss_scale(self, grad_scale: Tensor | None) -> float:
        if grad_scale is not None:
            return float(grad_scale)
        return 1.0 if self.scaler is None else float(self.scaler.get_scale())

    def _warn_of_unseen(self, sites: list[Site], fed: list[Site], grads: Gradients) -> None:
        for site in sites:
            trained = any(block.weight in grads for block in site.blocks)
            if trained and not (site in fed or site.name in self.rooted or site in self._unseen):
                self._unseen.add(site)
                warnings.warn(
                    f"{site.name or 'the model'} has a gradient, but no call of it was seen, so it "
                    "trains without curvature. Call it as module(x), not as module.forward(x), "
                    "or name it in exclude= to give it the Adam-style update.",
                    stacklevel=2,
                )

    def describe(self, checked: Checked, groups: dict[Tensor, dict[str, Any]]) -> Step:
        """Gather what a rule needs for the step that :meth:`begin` has started."""
        blocks = [block for block in self.blocks if block.weight in checked.grads]
        return Step(self.recipe, self.recorder.step - 1, checked, blocks, self.precondition, groups)

    def precondition(self, plain: dict[Block, Tensor]) -> dict[Block, Tensor]:
        """Multiply each block's matrices by its roots. Collective."""
        with_bias = self.recipe.precondition_bias
        if not self.share_preconditioning:
            return {block: block.precondition(m, with_bias) for block, m in plain.items()}
        layers = {block: site.layer for site in self.sites for block in site.blocks}
        costs = [m.numel() * (m.shape[1] + m.shape[2]) for m in plain.values()]
        owners = assign(self.placement, costs, [layers[block] for block in plain], self.group.size)
        results = {
            block: block.precondition(m, with_bias).contiguous()
            if owner == self.group.rank
            else m.new_empty(m.shape)
            for (block, m), owner in zip(plain.items(), owners, strict=True)
        }
        self.group.share("directions", list(results.values()), owners)
        return results
