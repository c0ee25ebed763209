"""The start of a step: collect the gradients, and find bad ones without waiting for a GPU."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .._curvature.block import as_real
from .._update.rule import Checked, Gradients
from ..kernels._memory import real_type, require_backed
from ..kernels._moments import native_norm


def unscale(parameters: Sequence[Tensor], scale: Tensor) -> None:
    """Divide the gradients by a loss scale, in place."""
    grads = [parameter.grad for parameter in parameters if parameter.grad is not None]
    for device in {grad.device for grad in grads}:
        _torch.each_div_([g for g in grads if g.device == device], scale.to(device).reshape(()))


def _real(parameter: Tensor, grad: Tensor, terms: float) -> Tensor:
    if grad.shape != parameter.shape:
        raise RuntimeError(
            f"a parameter of shape {list(parameter.shape)} has a gradient of shape "
            f"{list(grad.shape)}: resize parameters between steps, after zero_grad()"
        )
    grad = as_real(grad.to_dense().resolve_conj()) if grad.is_complex() else grad
    grad = grad.coalesce() if grad.is_sparse else grad
    grad = grad if grad.dtype == (real := real_type(grad.dtype)) else grad.to(real)
    return grad if terms == 1 else grad / terms


def _is_free_to_read(value: Tensor) -> bool:
    return value.is_cpu


class Guard:
    """Checks gradients, and counts the bad steps.

    Attributes:
        skipped: leaves out those that the device has not yet reported.
        masked: counts those, on the device.
    """

    def __init__(self, kernels: bool) -> None:
        self.skipped, self._kernels = 0, kernels
        self.masked: Tensor | None = None

    def check(
        self,
        parameters: Sequence[Tensor],
        terms: float,
        scale: Tensor | None,
        overflow: Tensor | None,
        wait: bool,
    ) -> Checked | None:
        """Return the gradients over ``terms``, or ``None`` if there are none or the step is bad.

        If finding that out means a wait and ``wait`` is false, a bad step is masked instead.
        ``overflow`` is a ``GradScaler``'s verdict. Such steps are expected, and so not counted.
        """
        grads = {p: grad for p in parameters if (grad := p.grad) is not None}
        if not grads:
            return None
        require_backed(grads, "a parameter")
        # Gradients that the kernel takes as they are need no other look.
        is_usual = terms == 1 and all(p.shape == grad.shape for p, grad in grads.items())
        if (norm := self._native_norm([*grads.values()]) if is_usual else None) is None:
            require_backed(grads.values(), "a gradient")
            grads = {p: _real(p, grad, terms) for p, grad in grads.items()}
        checked = self._check(grads, norm, wait, overflow)
        if checked is not None:
            checked.loss_terms, checked.loss_scale = terms, scale
        return checked

    def _native_norm(self, values: list[Tensor]) -> float | None:
        return native_norm(values) if self._kernels and _is_free_to_read(values[0]) else None

    def _check(
        self, grads: Gradients, known: float | None, wait: bool, overflow: Tensor | None
    ) -> Checked | None:
        if known is None:
            values = [g.values() if g.is_sparse else g for g in grads.values()]
            known = self._native_norm(values)
        if known is not None:
            return self._judge(grads, known, overflow)
        norms = _torch.each_norm(values)
        device = norms[0].device
        norm = torch.linalg.vector_norm(torch.stack([part.to(device) for part in norms]))
        if self.masked is None or self.masked.device != device:
            self.count()
            self.masked = norm.new_zeros((), dtype=torch.float32)
        # The flags of a masked step live on one device, so a model on several always waits.
        if wait or any(part.device != device for part in norms) or _is_free_to_read(norm):
            return self._judge(grads, float(norm), overflow)
        good = norm < float("inf")
        if overflow is None:
            self.masked.add_(~good)  # In place, so that a CUDA graph counts too.
        else:
            fits = overflow.to(device).reshape(()) == 0
            self.masked.add_(fits & ~good)
            good &= fits
        return Checked(grads, good.to(norm.dtype), norm)

    def _judge(self, grads: Gradients, norm: float, overflow: Tensor | None) -> Checked | None:
        if overflow is not None and overflow:
            return None
        finite = norm < float("inf")
        self.count(0 if finite else 1)
        return Checked(grads, 1.0, norm) if finite else None

    def count(self, new: int = 0, masked: int | None = None) -> int:
        """Add ``new`` and the masked steps, read here unless given, and return all skipped ones."""
        if self.masked is not None and (masked := int(self.masked) if masked is None else masked):
            new += masked
            self.masked.zero_()
        before, self.skipped = self.skipped, self.skipped + new
        if new and not before:
            warnings.warn(
                "a step was skipped because its gradient holds NaN or infinity; "
                "summary() counts any further ones",
                stacklevel=2,
            )
        return self.skipped
