"""Inverse roots of symmetric matrices."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..kernels._roots import native_roots
from . import host
from .factor import diagonal

_EXTRA_DAMPING = (0.0, 1e-6, 1e-3)  # For the retries, as parts of the largest diagonal entry.
_SUBSPACE_ROUNDS = 2
#: On the host, each matrix's damping, and the trace that it has without that.
Spectra = tuple[host.Array, host.Array]


def inverse_roots(
    stack: Tensor, damping: Tensor, power: float, method: str, knee: float | None = None
) -> Tensor:
    """Return ``D^-power`` for each ``D = F + damping·I`` of ``stack``, dense or diagonal.

    With a ``knee``, that is multiplied by ``(I + D / knee)^-power``.
    A matrix that fails is tried again in float64, then with more damping. If that fails too, its
    result is not finite.
    """
    roots = first_attempt(stack, damping, power, method, knee)
    for extra in _EXTRA_DAMPING if stack.dim() == 3 else ():
        failed = ~roots.sum((1, 2)).isfinite()
        if not failed.any():
            break
        again = stack[failed].double()
        more = damping[failed] + extra * diagonal(again).amax(1)
        roots[failed] = first_attempt(again, more, power, method, knee).to(roots)
    return roots


def _steepened(values: Tensor, knee: float | None) -> Tensor:
    return values if knee is None else values * (1 + values / knee)


def low_rank_roots(
    stack: Tensor, damping: Tensor, power: float, rank: int, knee: float | None = None
) -> Tensor:
    """Return ``V`` ``[k, rank, n]`` such that ``I − VᵀV`` is a multiple of an inverse root.

    It is the root of ``F`` with all but its ``rank`` largest eigenvalues replaced by their mean.
    Those come from a subspace iteration, whose start is fixed so that a run repeats.
    """
    size = stack.shape[1]
    start = torch.randn(size, rank, generator=torch.Generator().manual_seed(0), device="cpu")
    basis = host.send(start.double().numpy(), stack)
    try:
        with _full_precision():
            for _ in range(_SUBSPACE_ROUNDS):
                basis = torch.linalg.qr(stack @ basis).Q
            values, vectors = torch.linalg.eigh(basis.mT @ stack @ basis)
            directions: Tensor = (basis @ vectors).mT
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return stack.new_full((len(stack), rank, size), math.nan)
    rest = (diagonal(stack).sum(1) - values.sum(1)).clamp_min_(0) / (size - rank)
    floor = (rest + damping).unsqueeze(1)
    values = torch.maximum(values + damping.unsqueeze(1), floor)
    kept = (_steepened(floor, knee) / _steepened(values, knee)).pow_(power)
    return directions * (1 - kept).sqrt().unsqueeze(2)


@contextmanager
def _full_precision() -> Iterator[None]:
    """Switch TF32 off, whose rounding leaves errors of about a tenth in a root."""
    matmul = torch.backends.cuda.matmul
    if matmul.fp32_precision != "tf32":
        yield
        return
    # torch has two interfaces for it, and raises where they disagree.
    try:
        older = torch.get_float32_matmul_precision()
    except RuntimeError:
        older = "highest"
    if older != "highest":
        matmul.allow_tf32 = False
    matmul.fp32_precision = "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = "none"  # Inherit again, if that is where it came from.
        if older == "medium":
            torch.set_float32_matmul_precision(older)
        elif older == "high":
            matmul.allow_tf32 = True
        elif matmul.fp32_precision != "tf32":
            matmul.fp32_precision = "tf32"


def first_attempt(
    stack: Tensor,
    damping: Tensor,
    power: float,
    method: str,
    knee: float | None,
    spectra: Spectra | None = None,
    kernels: bool = False,
) -> Tensor:
    """Do as :func:`inverse_roots` does, but once. Given ``spectra``, products wait for no GPU."""
    if stack.dim() == 2:
        return _steepened(stack.clamp_min(0) + damping.unsqueeze(1), knee).pow(-power)
    if method == "auto":
        # On a GPU, one round of eigendecompositions costs as much as many training steps.
        products = stack.is_cuda and power in (0.25, 0.5, 0.75)
        method = "cholesky" if power == 1 else "products" if products else "eigh"
    is_native = kernels and method == "eigh"
    if is_native and (roots := native_roots(stack.contiguous(), damping, power, knee)) is not None:
        return roots
    damped = stack.clone()
    diagonal(damped).add_(damping.unsqueeze(1))
    try:
        with _full_precision():
            if method == "eigh":
                roots = _by_eigh(damped, damping, power, knee)
            else:
                floors, traces = spectra or host.read([damping, diagonal(stack).sum(1)])
                roots = _METHODS[method](damped, _least_share(floors, traces, stack), power)
                if knee is not None:  # One root of the product would be far worse conditioned.
                    diagonal(damped.div_(knee)).add_(1)
                    share = _least_share(floors + knee, traces, stack)
                    roots = roots @ _METHODS[method](damped, share, power)
    except torch.linalg.LinAlgError:  # type: ignore[attr-defined]
        return torch.full_like(stack, math.nan)
    return (roots + roots.mT).mul_(0.5).contiguous()


def _least_share(floors: host.Array, traces: host.Array, stack: Tensor) -> float:
    """Bound every eigenvalue from below, as a part of its damped matrix's Frobenius norm."""
    return float(np.min(floors / (np.abs(traces) + floors * math.sqrt(stack.shape[1]))))


def _by_cholesky(damped: Tensor, share: float, power: float) -> Tensor:
    lower, info = torch.linalg.cholesky_ex(damped)
    return torch.cholesky_inverse(lower.masked_fill_(info.view(-1, 1, 1) != 0, math.nan))


def _by_eigh(damped: Tensor, floor: Tensor, power: float, knee: float | None) -> Tensor:
    values, vectors = torch.linalg.eigh(damped)
    scales = _steepened(torch.maximum(values, floor.unsqueeze(1)), knee).pow(-power)
    return (vectors * scales.unsqueeze(1)) @ vectors.mT  # type: ignore[no-any-return]


def _by_products(damped: Tensor, share: float, power: float) -> Tensor:
    half, inverse_half = _square_roots(damped, share)
    if power in (0.5, 1):
        return inverse_half if power == 0.5 else inverse_half @ inverse_half
    _, inverse_quarter = _square_roots(half, math.sqrt(share) / half.shape[1] ** 0.25)
    return inverse_quarter if power == 0.25 else inverse_quarter @ inverse_half


def _square_roots(matrices: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """Return ``F^½`` and ``F^-½`` by the coupled Newton–Schulz iteration, or NaN if it diverges.

    Each round maps the root ``s`` of an eigenvalue of ``Z Y`` to ``cs (3 − c²s²) / 2``. Given a
    bound ``low ≤ s ≤ 1``, the ``c`` that maps both ends alike raises the bound fastest.
    """
    norm = torch.linalg.matrix_norm(matrices, keepdim=True)
    identity = torch.eye(matrices.shape[1], dtype=norm.dtype, device=norm.device)
    y, z = matrices / norm, identity.expand_as(matrices)
    epsilon = torch.finfo(norm.dtype).eps
    low = math.sqrt(max(epsilon**2, share))
    while low < 1 - 4 * epsilon:
        c = min(math.sqrt(3 / (1 + low + low * low)), 1.6)  # Beyond 1.6, rounding flips signs.
        step = torch.baddbmm(identity, z, y, beta=1.5 * c, alpha=-0.5 * c**3)
        y, z = y @ step, step @ z
        low = c * low * (3 - (c * low) ** 2) / 2
    converged = (z @ y - identity).abs().amax((1, 2), keepdim=True) < 0.05
    return y * norm.sqrt(), torch.where(converged, z / norm.sqrt(), math.nan)


_METHODS = {"cholesky": _by_cholesky, "products": _by_products}
