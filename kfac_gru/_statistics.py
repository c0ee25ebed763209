"""The middle of a step: fold the new rows into the factors, and take roots when they are due."""

import logging
import warnings
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from ._curvature import averaging
from ._curvature.block import Site
from ._curvature.cost import root_interval
from ._curvature.factor import diagonal
from ._curvature.refresh import refresh
from ._guard import Checked, Gradients
from ._plan import Plan
from ._ranks import Ranks
from ._recipe import Recipe

_LOG = logging.getLogger("kfac_gru")


class Statistics:
    """Keeps the timetable of factors and roots, and does the work that is due.

    Attributes:
        next_factors, next_roots: the steps at which each is next due.
    """

    def __init__(self, ranks: Ranks, scaler: Any) -> None:
        self.next_factors = self.next_roots = 0
        self._ranks, self._scaler = ranks, scaler
        self._factor_seconds = self._root_seconds = 0.0
        self._unseen: set[str] = set()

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

    def fold(self, sites: list[Site], recipe: Recipe, checked: Checked, complete: bool) -> None:
        """Fold the rows of ``sites`` into their averages. Collective."""
        start, ranks, scale = perf_counter(), self._ranks, checked.loss_scale
        if scale is None and self._scaler is not None:  # get_scale() would wait for the device.
            scale = self._scaler.scale(next(iter(checked.raw)).new_ones((), dtype=torch.float32))
        if scale is not None:
            blocks = [block for site in sites if site.rows for block in site.blocks]
            for factor, weight in {b.gradients.factor: b.weight for b in blocks}.items():
                sums = factor.sums(weight)
                sums.div_(scale.to(sums).square())
        share = 1 / ranks.group.size if ranks.share is None else ranks.share
        g_scale = share / checked.loss_terms
        averaging.fold(sites, recipe, ranks.group, g_scale, checked.live, complete)
        self._factor_seconds += perf_counter() - start

    def warn_of_unseen(self, sites: list[Site], grads: Gradients) -> None:
        """Warn once for each of ``sites``, which have had no rows, that has a gradient."""
        for site in (site for site in sites if site.name not in self._unseen):
            if any(grads[b.weight].to_dense().any() for b in site.blocks if b.weight in grads):
                self._unseen.add(site.name)
                warnings.warn(
                    f"{site.name or 'the model'} has a gradient, but no call of it was seen, so it "
                    "trains without curvature. Call it as module(x), with its own weights, or "
                    "name it in exclude= to give it the Adam-style update.",
                    stacklevel=2,
                )

    def take_roots(self, plan: Plan, trained: list[Site], recipe: Recipe, step: int) -> None:
        """Give the ``trained`` sites new roots and gains. Collective."""
        start, ranks = perf_counter(), self._ranks
        ranks.check_replicas(plan)
        averaging.agree(trained, ranks.group)
        refresh(trained, recipe, step, ranks.group, ranks.placement)
        recipe._rule.set_gains(trained, plan.sites)
        self.next_roots = step + root_interval(recipe, trained, step)
        self._root_seconds += perf_counter() - start
        message = "step %d: new roots; so far %.3f s averaging factors, %.3f s on roots"
        _LOG.info(message, step, self._factor_seconds, self._root_seconds)
        for site in trained if _LOG.isEnabledFor(logging.DEBUG) else ():
            for factor in site.factors.values():
                if factor.average is not None:
                    _log_diagonal(step, factor.name, diagonal(factor.average))


def _log_diagonal(step: int, name: str, values: Tensor) -> None:
    numbers = torch.stack([values.min(), values.mean(), values.max()]).tolist()
    _LOG.debug("step %d: %s diagonal min %.3g, mean %.3g, max %.3g", step, name, *numbers)
