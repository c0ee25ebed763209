"""Losses on labels sampled from the model, for use under ``optimizer.curvature()``.

The real labels give the empirical Fisher. With these, the ``G`` of the output layer is in
expectation the Hessian of the matching mean loss, which makes the factors the true Fisher's.
The last dimension holds the classes or outputs, and all others count rows.
"""

import math

import torch
from torch import Generator, Tensor
from torch.nn import functional

from .kernels._memory import real_type

__all__ = ["binary_cross_entropy", "cross_entropy", "squared_error"]


def cross_entropy(logits: Tensor, generator: Generator | None = None) -> Tensor:
    """Return the mean cross-entropy against classes drawn from ``softmax(logits)``."""
    rows = logits.reshape(-1, logits.shape[-1]).to(real_type(logits.dtype))
    # An exponential race. Unlike multinomial it lets NaN through, for the optimizer to skip.
    waits = torch.empty_like(rows).exponential_(generator=generator)
    return functional.cross_entropy(rows, (rows.detach() - waits.log()).argmax(1))


def binary_cross_entropy(logits: Tensor, generator: Generator | None = None) -> Tensor:
    """Stand in for ``binary_cross_entropy_with_logits``, with labels drawn from the logits."""
    logits = logits.to(real_type(logits.dtype))
    draws = torch.empty_like(logits).uniform_(generator=generator)
    labels = (draws < logits.detach().sigmoid()).to(logits.dtype)
    return functional.binary_cross_entropy_with_logits(logits, labels) * math.sqrt(_width(logits))


def squared_error(predictions: Tensor, generator: Generator | None = None) -> Tensor:
    """Stand in for ``mse_loss``, with targets drawn around the predictions."""
    predictions = predictions.to(real_type(predictions.dtype))
    spread = math.sqrt(_width(predictions) / 2)
    noise = torch.empty_like(predictions).normal_(std=spread, generator=generator)
    return functional.mse_loss(predictions, predictions.detach() + noise)


def _width(outputs: Tensor) -> int:
    """Count a row's outputs. A mean divides the Hessian by this, but ``ggᵀ`` by its square."""
    return outputs.shape[-1] if outputs.dim() > 1 else 1
