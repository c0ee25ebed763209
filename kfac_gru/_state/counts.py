"""``state[parameter]["step"]``, which generic code reads as it does Adam's."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .._curvature.block import as_real
from .._update.rule import Checked, State
from ..kernels._memory import real_type


class Counts:
    """For each parameter, the steps in which it has had a gradient.

    All are views of one tensor, so that one operation advances them. That lies on the model's
    device, which alone may know whether a step counts.
    """

    def __init__(self, parameters: Sequence[Tensor], state: State) -> None:
        self._parameters = parameters
        if parameters:
            self._gather(state)

    def _gather(self, state: State) -> None:
        first = as_real(self._parameters[0])
        zero = first.new_zeros((), dtype=real_type(first.dtype))
        found = (state[parameter].get("step", zero) for parameter in self._parameters)
        self._counts = torch.stack([torch.as_tensor(own).to(zero).view(()) for own in found])
        for parameter, count in zip(self._parameters, self._counts, strict=True):
            state[parameter]["step"] = count

    def advance(self, checked: Checked, state: State) -> None:
        """Count a step."""
        if self._counts.device != self._parameters[0].device:
            self._gather(state)
        live = checked.live.to(self._counts) if isinstance(checked.live, Tensor) else checked.live
        if len(checked.raw) < len(self._parameters):
            counts = [state[parameter]["step"] for parameter in checked.raw]
            _torch.each_add_(counts, [live] * len(counts))
        elif self._counts.is_cpu and not isinstance(live, Tensor):
            self._counts.numpy()[:] += live  # torch's call is a tenth of a small model's step.
        else:
            self._counts.add_(live)
