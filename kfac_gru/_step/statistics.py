"""The middle of a step: fold the new rows into the factors, and take roots when they are due."""

import logging
from collections.abc import Container
from time import perf_counter
from typing import Any

import torch

from .._curvature import averaging, gradient, host
from .._curvature.cost import GRADIENT_INTERVAL, root_interval
from .._curvature.refresh import refresh
from .._curvature.site import Site
from .._model.plan import Plan
from .._recipe import Recipe
from .._update import gains
from .._update.rule import Checked
from ..distributed._communicator import Communicator
from .gradients import Guard
from .ranks import Ranks

_LOG = logging.getLogger("kfac_gru")


class Statistics:
    """Keeps the timetable of factors and roots, and does the work that is due.

    Attributes:
        next_factors, next_roots: the steps at which each is next due.
    """

    def __init__(self, ranks: Ranks, guard: Guard, scaler: Any) -> None:
        self.next_factors = self.next_roots = 0
        self._ranks, self._guard, self._scaler = ranks, guard, scaler
        self._factor_seconds = self._root_seconds = 0.0

    def start_round(self, plan: Plan, recipe: Recipe, step: int) -> None:
        """Ask every layer for rows, and set the step of the next round."""
        if any(hasattr(parameter, "summed_grad") for parameter in plan.parameters):
            raise RuntimeError(
                "the gradients come from a differentially private wrapper, but K-FAC's factors "
                "read each example's activations with no clipping and no noise, which would void "
                "the privacy guarantee: train privately with SGD or Adam"
            )
        for site in plan.sites:
            site.pending = True
        self.next_factors = step + int(recipe._at("factor_interval", step))

    def fold(
        self,
        sites: list[Site],
        group: Communicator,
        recipe: Recipe,
        checked: Checked,
        complete: bool,
    ) -> None:
        """Fold the rows of ``sites`` into their averages. Collective."""
        start, ranks, scale = perf_counter(), self._ranks, checked.loss_scale
        if scale is None and self._scaler is not None:  # get_scale() would wait for the device.
            scale = self._scaler.scale(next(iter(checked.raw)).new_ones((), dtype=torch.float32))
        share = 1 / group.size if ranks.share is None or group is not ranks.group else ranks.share
        g_scale = share / checked.loss_terms
        averaging.fold(sites, recipe, group, g_scale, scale, checked.live, complete)
        self._factor_seconds += perf_counter() - start

    def fold_gradients(
        self,
        sites: list[Site],
        recipe: Recipe,
        step: int,
        checked: Checked,
        new: Container[Site] = (),
    ) -> None:
        """Feed the sites that have no rows: more often than others, but with the same memory."""
        if not (sites := [site for site in sites if site.from_gradient]):
            return
        interval = recipe._at("factor_interval", step)
        every = min(GRADIENT_INTERVAL, int(interval))
        for site in (site for site in sites if step % every == 0 or site in new):
            gradient.fold(
                site, checked.raw, recipe.factor_decay ** (every / interval), checked.live
            )
            site.folded_at = step

    def take_roots(
        self,
        plan: Plan,
        trained: list[Site],
        group: Communicator,
        recipe: Recipe,
        step: int,
        keeps_forms: bool,
    ) -> None:
        """Give the ``trained`` sites new roots and gains. Collective."""
        start, ranks = perf_counter(), self._ranks
        if is_shared := group is ranks.group:
            ranks.check_replicas(plan)
        averaging.agree(trained, group)
        masked = [] if self._guard.masked is None else [self._guard.masked]
        readings, counts = host.readings(trained, *masked)
        self._guard.count(masked=int(sum(counts)))
        refresh(trained, readings, recipe, step, group, ranks.placement, keeps_forms)
        if recipe._is_default:
            gains.set_gains(trained, readings, step)
        for site in trained:
            site.rooted_at = step if site.load else None
        if is_shared:
            self.next_roots = step + root_interval(recipe, trained, step)
        self._root_seconds += perf_counter() - start
        message = "step %d: new roots; so far %.3f s averaging factors, %.3f s on roots"
        _LOG.info(message, step, self._factor_seconds, self._root_seconds)
        message = "step %d: %s diagonal min %.3g, mean %.3g, max %.3g"
        for site in trained if _LOG.isEnabledFor(logging.DEBUG) else ():
            for factor in filter(readings.__contains__, site.factors.values()):
                own = readings[factor]
                _LOG.debug(message, step, factor.name, own.min(), own.mean(), own.max())
