"""Give a rival the averaged weights that ``KFAC.eval()`` has."""

from typing import Any

import torch
from torch.optim import Optimizer

from .. import _torch
from .._update.stages import mean_share


class Averaging:
    """Gives any optimizer the running mean of the weights that ``KFAC.eval()`` has."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._weights = [p.detach() for group in optimizer.param_groups for p in group["params"]]
        self._means = [*map(torch.clone, self._weights)]
        self._steps = torch.zeros((), dtype=torch.float64, device="cpu")
        optimizer.register_step_post_hook(self._follow)

    def _follow(self, *_: Any) -> None:
        share = mean_share(self._steps.add_(1)).item()
        for mean, weight in zip(self._means, self._weights, strict=True):
            mean.lerp_(weight, share)

    def eval(self) -> None:
        """Exchange the weights with their means. A second call undoes that."""
        means, self._means = self._means, [*map(torch.clone, self._weights)]
        _torch.each_copy_(self._weights, means)

    train = eval
