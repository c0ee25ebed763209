"""The machinery under both ``KFAC`` and ``Preconditioner``: from a backward pass to fresh roots."""

from collections import ChainMap
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import chain
from typing import Any

from torch import Tensor, nn, no_grad

from .._capture.forms import Findings, Form
from .._capture.override import Handler
from .._capture.recorder import Recorder, in_graph_capture, plain_arithmetic
from .._capture.watcher import Watcher
from .._checks import require_choice, require_number
from .._curvature import gradient
from .._curvature.block import Block
from .._curvature.products import Products
from .._curvature.site import Site
from .._model.coverage import Coverage
from .._model.plan import Plan, Scope
from .._recipe import Recipe, Schedule
from .._update.rule import Checked, Gradients, Step
from ..distributed._communicator import Communicator
from .gradients import Guard, unscale
from .graphs import Graphs
from .ranks import Ranks
from .statistics import Statistics


class Engine:
    """Holds the stages that come before the update rule, and runs them in order.

    Attributes:
        revision: counts the changes to the plan, the factors and the roots.
        late: whether this step's plan may have come after its forward pass.
        lost: the sites that have had a gradient but no rows, and whose layers are to be looked for.
        workspace: whatever the rule keeps between steps and can build again.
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
        self.recorder = Recorder(recipe, capture, kernels)
        self.plan, self.ranks = Plan(scope, self.recorder.catalog), ranks
        self.watcher, self.guard, self.coverage = Watcher(), Guard(kernels), Coverage()
        self.statistics, self.loss_terms = Statistics(ranks, self.guard, scaler), loss_terms
        self.revision = 0
        self.graphs, self.late = Graphs(), False
        self.workspace: dict[str, Any] = {}
        self.blocks: list[Block] = []
        self.lost: list[Site] = []
        self._watched: list[Site] = []

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"workspace": {}}

    @property
    def recipe(self) -> Recipe:
        return self.recorder.recipe

    @property
    def group(self) -> Communicator:
        return self.ranks.group

    @property
    def sites(self) -> list[Site]:
        return self.recorder.sites

    def adopt(self, plan: Plan, recipe: Recipe) -> None:
        """Go on with ``plan``, which was made for ``recipe``. :meth:`arm` must follow."""
        self.plan, self.recorder.recipe, self.recorder.catalog = plan, recipe, plan.catalog
        self.recorder.sites, self.recorder.trained = plan.sites, set(plan.parameters)
        self.blocks = [block for site in self.sites for block in site.blocks]
        self.workspace, self.revision = {}, self.revision + 1
        self.watcher.fuse(plan.modules if self.recorder.kernels else ())

    def arm(self) -> None:
        """Watch all layers if this step gathers statistics, and else those that missed the last."""
        recorder, plan, sites = self.recorder, self.plan, self.sites
        plan.catalog.is_open = is_due = self._is_due(self.statistics.next_factors)
        if not is_due:
            sites = [s for s in sites if s.pending and recorder.trained_weight(s) is not None]
        self._watched, wanted = sites, set(sites)
        captures = plan.captures.items() if sites else ()
        handlers: dict[nn.Module, list[Handler]]
        handlers = {m: [c] for m, c in captures if not wanted.isdisjoint(c.sites)}
        elsewhere = plan.findings.forms.keys() | plan.findings.sought if sites else ()
        if is_due or any(b.weight in elsewhere for site in sites for b in site.blocks):
            handlers |= {m: [*handlers.get(m, ()), *own] for m, own in plan.seekers.items()}
        if handlers or self.watcher.on:
            self.watcher.watch(handlers)
        self.watcher.repair()

    def news(self) -> Findings | None:
        """Return the plan's findings with the weights that any rank has just found. Collective."""
        plan, catalog = self.plan, self.plan.catalog
        if not catalog.is_open or in_graph_capture() or self.ranks.deserted():
            return None
        forms, local = {p: catalog.found[p][0] for p in catalog.new}, self.ranks.local
        bare = [] if self.late else catalog.unseen()
        if self.group.size > 1 and any(p.dim() > 1 for p in {*catalog.free, *forms} - local):
            named = {name: p for p, name in plan.names.items()}
            own = {plan.names[p]: forms[p].stored(plan.names) for p in forms.keys() - local}
            unseen = [plan.names[p] for p in bare if p not in local]
            seen, others = zip(*self.group.gather_objects((own, unseen)), strict=True)
            first, bare = dict(ChainMap(*seen)), bare + [named[n] for n in chain(*others)]
            theirs = {name: stored for name, stored in first.items() if stored != own.get(name)}
            forms |= {named[name]: Form.restored(stored, named) for name, stored in theirs.items()}
        forms = {p: Form.bare(p) for p in bare} | forms
        return replace(plan.findings, forms={**plan.findings.forms, **forms}) if forms else None

    def arithmetic(self) -> AbstractContextManager[None]:
        """Return the context for a step's arithmetic: no autograd, no autocast."""
        return plain_arithmetic(self.plan.parameters[0]) if self.plan.parameters else no_grad()

    def begin(
        self,
        groups: dict[Tensor, dict[str, Any]],
        scale: Tensor | None = None,
        overflow: Tensor | None = None,
        wait: bool = False,
    ) -> Step | None:
        """Return all that a rule needs, or ``None`` if the step is to be skipped. Collective.

        Args:
            groups: each parameter's group.
            scale: a loss scale that is still in the gradients.
            overflow: the scaler's verdict on them.
            wait: skip a bad step here, and never leave it for the rule to mask.
        """
        try:
            if not self.plan.parameters or self.plan.parameters[0].is_meta:
                return None
            self.recorder.settle()
            if (checked := self._gradients(scale, overflow, wait)) is None:
                return None
            if not in_graph_capture():
                self._curvature(checked)
            self.recorder.step += 1
            return self._describe(checked, groups)
        finally:
            self.recorder.clear(bool(self._watched))
            self.ranks.share, self.late = None, False
            self.arm()

    def _gradients(
        self, scale: Tensor | None, overflow: Tensor | None, wait: bool
    ) -> Checked | None:
        """Unscale the gradients, average them over the ranks, and check them."""
        step, parameters = self.recorder.step, self.plan.parameters
        if scale is not None:
            unscale(parameters, scale)
        self.ranks.begin_step(self.plan, step)
        if callable(terms := self.loss_terms):
            require_number("loss_terms", terms := terms(step), above=True)
        read = self._with_gradients()
        wait = wait or any(not site.load for site in read)  # First rows must not be masked.
        wait = wait or self.ranks.must_wait(has_statistics=bool(read))
        if self.group.owns_gradients:  # Under MPI the scaler may have seen this rank's alone.
            overflow = None
        checked = self.guard.check(
            parameters, terms, scale, overflow, wait and not in_graph_capture()
        )
        is_good = checked is not None or all(parameter.grad is None for parameter in parameters)
        return checked if self.ranks.all_agree(is_good) else None

    def _curvature(self, checked: Checked) -> None:
        """Update the factors and the roots, as far as they are due."""
        statistics, step, read = self.statistics, self.recorder.step, self._with_gradients()
        factors_due, roots_due = map(self._is_due, (statistics.next_factors, statistics.next_roots))
        is_busy = (read or factors_due or roots_due) and not self.ranks.deserted()
        new = self._fold_rows(read, checked, factors_due) if is_busy else set()
        statistics.fold_gradients(self.sites, self.recipe, step, checked, new)
        if is_busy:
            trained = [s for s in self.sites if self.recorder.trained_weight(s) is not None]
            for sites, group in self.ranks.divide(trained):
                if roots_due or not new.isdisjoint(sites):
                    keeps_forms = self.graphs.is_captured
                    statistics.take_roots(self.plan, sites, group, self.recipe, step, keeps_forms)
            self.revision += 1

    def _fold_rows(self, read: list[Site], checked: Checked, is_round: bool) -> set[Site]:
        """Fold the rows of ``read``, and return the sites whose factors have a new source."""
        step, sources = self.recorder.step, {site: site.source for site in read}
        # A site that has had rows keeps their factors until a whole round has brought none.
        rowless = {s for s in read if s.source != "rows" or (s.pending and is_round)}
        if is_round:
            self.statistics.start_round(self.plan, self.recipe, step)
        for sites, group in self.ranks.divide(read):
            self.statistics.fold(sites, group, self.recipe, checked, complete=is_round)
        for site in (site for site in read if not site.pending):
            site.folded_at = step
        self.coverage.note_rows(read)
        missed = [s for s in read if s.pending and (is_round or s in rowless)]
        missed = [site for site in missed if _has_gradient(site, checked.raw)]
        if is_round and not self.late and not self.graphs.is_captured:
            self.lost = self.coverage.check(self.plan, missed, checked.raw)
        for site in rowless.intersection(missed) if self.recipe._is_default else ():
            gradient.adopt(site)
        return {site for site in read if site.source != sources[site]}

    def _is_due(self, step: int) -> bool:
        return self.recorder.step >= step or self.graphs.is_captured or in_graph_capture()

    def _with_gradients(self) -> list[Site]:
        """Return the watched sites that have a trained weight with a gradient."""
        trained = self.recorder.trained
        return [
            site
            for site in self._watched
            if any(b.weight.grad is not None and b.weight in trained for b in site.blocks)
        ]

    def _describe(self, checked: Checked, groups: dict[Tensor, dict[str, Any]]) -> Step:
        ranks = self.ranks
        shared = ranks.share_preconditioning and self.group.size > 1 and not ranks.deserted()
        group, with_bias = self.group if shared else None, self.recipe.precondition_bias
        return Step(
            recipe=self.recipe,
            index=self.recorder.step - 1,
            revision=self.revision,
            checked=checked,
            every_block=self.blocks,
            precondition=Products(self.sites, with_bias, group, ranks.placement, ranks.local),
            groups=groups,
            kernels=self.recorder.kernels,
            workspace=self.workspace,
        )


def _has_gradient(site: Site, grads: Gradients) -> bool:
    return any(grads[b.weight].to_dense().any() for b in site.blocks if b.weight in grads)
