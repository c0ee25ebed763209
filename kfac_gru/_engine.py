"""The machinery under both ``KFAC`` and ``Preconditioner``: from a backward pass to fresh roots."""

import logging
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from time import perf_counter
from typing import Any, cast

import torch
from torch import Tensor

from ._capture.recorder import Recorder, in_graph_capture, plain_arithmetic
from ._capture.watcher import Watcher
from ._checks import require_choice, require_number
from ._curvature import averaging
from ._curvature.block import Block, Site
from ._curvature.cost import root_interval
from ._curvature.factor import diagonal, real_type
from ._curvature.refresh import refresh
from ._guard import Checked, Gradients, Guard
from ._plan import Plan, Scope
from ._ranks import Ranks
from ._recipe import Recipe
from ._settings import Schedule
from ._update.rule import Step
from .distributed._communicator import Communicator
from .distributed._placement import assign

_LOG = logging.getLogger("kfac_gru")


class Engine:
    """Keeps the factors and roots of a model up to date.

    Attributes:
        next_factors, next_roots: the steps at which each is next due.
        revision: counts the changes to the plan, the factors and the roots.
        graphed: whether a step has been captured in a CUDA graph, whose replays are not seen here.
        late: whether this step's plan may have come after its forward pass.
        workspace: whatever the rule keeps between steps and can build again.
        seconds: this rank's time in each stage.
    """

    def __init__(
        self,
        scope: Scope,
        recipe: Recipe,
        ranks: Ranks,
        *,
        capture: str,
        kernels: bool,
        scaler: Any,
        loss_terms: Schedule,
    ) -> None:
        require_choice("capture", capture, ("auto", "gradients", "gates", "recompute"))
        require_choice("kernels", kernels, (True, False))
        if not callable(loss_terms):
            require_number("loss_terms", loss_terms, above=True)
        self.plan, self.ranks = Plan(scope), ranks
        self.recorder = Recorder(recipe, capture, kernels)
        self.watcher, self.guard = Watcher(), Guard(kernels)
        self.scaler, self.loss_terms = scaler, loss_terms
        self.next_factors = self.next_roots = self.revision = 0
        self.graphed = self.late = False
        self.workspace: dict[str, Any] = {}
        self.seconds = {"factors": 0.0, "roots": 0.0}
        self._watched: list[Site] = []
        self._unseen: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"workspace": {}, "graphed": False}

    @property
    def recipe(self) -> Recipe:
        return cast(Recipe, self.recorder.recipe)

    @property
    def group(self) -> Communicator:
        return self.ranks.group

    @property
    def sites(self) -> list[Site]:
        return self.recorder.sites

    @property
    def blocks(self) -> list[Block]:
        return [block for site in self.sites for block in site.blocks]

    def adopt(self, plan: Plan, recipe: Recipe) -> None:
        """Go on with ``plan``, which was made for ``recipe``. :meth:`arm` must follow."""
        self.plan, self.recorder.recipe = plan, recipe
        self.recorder.sites, self.recorder.trained = plan.sites, set(plan.parameters)
        self.workspace, self.revision = {}, self.revision + 1
        self.watcher.fuse(plan.modules if self.recorder.kernels else ())

    def arm(self) -> None:
        """Watch all layers if this step gathers statistics, and else those that missed the last."""
        recorder, sites = self.recorder, self.sites
        if recorder.step < self.next_factors and not self.graphed:
            sites = [s for s in sites if s.pending and recorder.trained_weight(s) is not None]
        self._watched, wanted = sites, set(sites)
        captures = self.plan.captures.items() if sites else ()
        self.watcher.watch({m: c for m, c in captures if not wanted.isdisjoint(c.sites)})

    def arithmetic(self) -> AbstractContextManager[None]:
        """Return the context for a step's arithmetic: no autograd, no autocast."""
        return plain_arithmetic(self.plan.parameters[0])

    def begin(
        self, scale: Tensor | None = None, overflow: Tensor | None = None, wait: bool = False
    ) -> Checked | None:
        """Start a step: return its gradients, or ``None`` if it is to be skipped. Collective.

        ``scale`` is a loss scale that is still in the gradients, and ``overflow`` is the scaler's
        verdict on them. With ``wait``, a bad step is always skipped here and never left for the
        caller to mask.
        """
        try:
            if scale is not None:
                _unscale([p.grad for p in self.plan.parameters if p.grad is not None], scale)
            self.ranks.begin_step(self.plan, self.recorder.step)
            # Under MPI the scaler may have seen this rank's gradient alone.
            return self._begin(scale, None if self.group.owns_gradients else overflow, wait)
        finally:
            self.recorder.clear()
            self.ranks.share, self.late = None, False
            self.arm()

    def _begin(self, scale: Tensor | None, overflow: Tensor | None, wait: bool) -> Checked | None:
        step = self.recorder.step
        terms = self.loss_terms(step) if callable(self.loss_terms) else self.loss_terms
        require_number("loss_terms", terms, above=True)
        grads = {p: _real(p.grad, terms) for p in self.plan.parameters if p.grad is not None}
        if not grads:
            return None
        if in_graph_capture():
            self.graphed, self.recorder.step = True, step + 1
            return self.guard.check(grads, False, overflow)
        factors_due = step >= self.next_factors or self.graphed
        roots_due = step >= self.next_roots or self.graphed
        read = [s for s in self._watched if any(block.weight in grads for block in s.blocks)]
        first_rows = any(site.rows and not site.load for site in read)
        wait = wait or roots_due or first_rows or self.group.size > 1
        checked = self.guard.check(grads, wait, overflow)
        if checked is None:
            return None
        if (read or factors_due or roots_due) and not self.ranks.deserted():
            if factors_due:
                self._refuse_private_gradients()
                for site in self.sites:
                    site.pending = True
                self.next_factors = step + int(self.recipe._at("factor_interval", step))
            new = [site for site in read if not site.load]
            self._fold(read, checked, terms, scale)
            if factors_due and not self.late:
                self._warn_of_unseen([site for site in new if not site.load], checked.raw)
            if roots_due or any(site.load for site in new):
                self._refresh()
            self.revision += 1
        self.recorder.step += 1
        return checked

    def _refuse_private_gradients(self) -> None:
        if any(hasattr(parameter, "summed_grad") for parameter in self.plan.parameters):
            raise RuntimeError(
                "the gradients come from a differentially private wrapper, but K-FAC's factors "
                "read each example's activations with no clipping and no noise, which would void "
                "the privacy guarantee: train privately with SGD or Adam"
            )

    def _fold(
        self, sites: list[Site], checked: Checked, terms: float, scale: Tensor | None
    ) -> None:
        """Fold the rows of ``sites`` into their averages."""
        start = perf_counter()
        if scale is None and self.scaler is not None:  # get_scale() would wait for the device.
            scale = self.scaler.scale(self.plan.parameters[0].new_ones((), dtype=torch.float32))
        if scale is not None:
            blocks = [block for site in sites if site.rows for block in site.blocks]
            for factor, weight in {b.gradients.factor: b.weight for b in blocks}.items():
                sums = factor.sums(weight)
                sums.div_(scale.to(sums).square())
        share = 1 / self.group.size if self.ranks.share is None else self.ranks.share
        averaging.fold(sites, self.recipe, self.group, share / terms, checked.live)
        self.seconds["factors"] += perf_counter() - start

    def _warn_of_unseen(self, sites: list[Site], grads: Gradients) -> None:
        for site in (site for site in sites if site.name not in self._unseen):
            if any(grads[b.weight].to_dense().any() for b in site.blocks if b.weight in grads):
                self._unseen.add(site.name)
                warnings.warn(
                    f"{site.name or 'the model'} has a gradient, but no call of it was seen, so it "
                    "trains without curvature. Call it as module(x), with its own weights, or "
                    "name it in exclude= to give it the Adam-style update.",
                    stacklevel=2,
                )

    def _refresh(self) -> None:
        start, step = perf_counter(), self.recorder.step
        sites = [site for site in self.sites if self.recorder.trained_weight(site) is not None]
        self.ranks.check_replicas(self.plan)
        averaging.agree(sites, self.group)
        refresh(sites, self.recipe, step, self.group, self.ranks.placement)
        predictions = [site.load for site in sites if site.load and site.blocks[0].last]
        for site in sites:
            for block in site.blocks:
                block.gain = self.recipe._rule.gain(block, min([site.load, *predictions]))
        self.next_roots = step + root_interval(self.recipe, sites, step)
        self.seconds["roots"] += perf_counter() - start
        message = "step %d: new roots; so far %.3f s averaging factors, %.3f s on roots"
        _LOG.info(message, step, self.seconds["factors"], self.seconds["roots"])
        for site in sites if _LOG.isEnabledFor(logging.DEBUG) else ():
            for factor in site.factors.values():
                if factor.average is not None:
                    values = diagonal(factor.average)
                    numbers = torch.stack([values.min(), values.mean(), values.max()]).tolist()
                    message = "step %d: %s diagonal min %.3g, mean %.3g, max %.3g"
                    _LOG.debug(message, step, factor.name, *numbers)

    def describe(self, checked: Checked, groups: dict[Tensor, dict[str, Any]]) -> Step:
        """Gather what a rule needs for the step that :meth:`begin` has started."""
        shared = self.ranks.share_preconditioning and self.group.size > 1
        return Step(
            recipe=self.recipe,
            index=self.recorder.step - 1,
            revision=self.revision,
            checked=checked,
            every_block=self.blocks,
            precondition=self._shared_products if shared else self._products,
            local=not shared,
            groups=groups,
            kernels=self.recorder.kernels,
            workspace=self.workspace,
        )

    def _products(self, plain: dict[Block, Tensor]) -> dict[Block, Tensor]:
        with_bias = self.recipe.precondition_bias
        return {block: block.precondition(m, with_bias) for block, m in plain.items()}

    def _shared_products(self, plain: dict[Block, Tensor]) -> dict[Block, Tensor]:
        if self.ranks.deserted():
            return self._products(plain)
        layers = {block: site.layer for site in self.sites for block in site.blocks}
        costs = [m.numel() * (m.shape[1] + m.shape[2]) for m in plain.values()]
        owners = assign(self.ranks.placement, costs, [layers[b] for b in plain], self.group.size)
        results = {
            block: self._products({block: m})[block].contiguous()
            if owner == self.group.rank
            else m.new_empty(m.shape)
            for (block, m), owner in zip(plain.items(), owners, strict=True)
        }
        self.group.share("directions", list(results.values()), owners)
        return results


def _real(grad: Tensor, terms: float) -> Tensor:
    grad = grad.coalesce() if grad.is_sparse else grad
    grad = grad if grad.dtype == (real := real_type(grad.dtype)) else grad.to(real)
    return grad if terms == 1 else grad / terms


def _unscale(grads: Sequence[Tensor], scale: Tensor) -> None:
    for device in {grad.device for grad in grads}:
        torch._foreach_div_([g for g in grads if g.device == device], scale.to(device).reshape(()))
