"""Find the steps whose gradients are not finite, without having to wait for a GPU."""

import warnings
from dataclasses import dataclass

import torch
from torch import Tensor

Gradients = dict[Tensor, Tensor]
#: 1 or 0: a number if the host has seen it, and else a tensor on the device.
Flag = float | Tensor


@dataclass
class Checked:
    """The gradients of a step that goes ahead. In one that the device masks, all are zero.

    Attributes:
        live: whether the step counts.
        moving: whether, besides, any gradient differs from zero.
    """

    grads: Gradients
    live: Flag
    moving: Flag


def _is_free_to_read(value: Tensor) -> bool:
    return value.is_cpu


class Guard:
    """Checks gradients, and counts the bad steps."""

    def __init__(self) -> None:
        self.skipped = 0
        self._masked: Tensor | None = None  # Bad steps that the device has not yet reported.

    def check(self, grads: Gradients, wait: bool) -> Checked | None:
        """Return ``None`` for a bad step, unless that means a wait and ``wait`` is false."""
        norms = torch._foreach_norm(list(grads.values()))
        device = norms[0].device
        norm = torch.linalg.vector_norm(torch.stack([part.to(device) for part in norms]))
        # The flags of a masked step live on one device, so a model on several always waits.
        if wait or any(part.device != device for part in norms) or _is_free_to_read(norm):
            finite = (value := float(norm)) < float("inf")
            self.count(0 if finite else 1)
            return Checked(grads, 1.0, float(value > 0)) if finite else None
        good = norm.isfinite()
        self._masked = ~good + (0 if self._masked is None else self._masked.to(device))
        grads = {p: grad.where(good, 0) for p, grad in grads.items()}
        return Checked(grads, good.to(norm.dtype), norm.where(good, 0).sign())

    def count(self, new: int = 0) -> int:
        """Add ``new`` and the device's masked steps to the skipped ones, and return the sum."""
        if self._masked is not None:
            new, self._masked = new + int(self._masked), None
        before, self.skipped = self.skipped, self.skipped + new
        if new and not before:
            warnings.warn(
                "a step was skipped because its gradient holds NaN or infinity; "
                "summary() counts any further ones",
                stacklevel=2,
            )
        return self.skipped
