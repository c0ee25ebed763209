"""The optimizer's state for each parameter."""

from torch import Tensor

State = dict[Tensor, dict[str, Tensor]]


def buffer(saved: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    """Return a state tensor that starts at zero, and follows a model that is moved or cast."""
    saved[name] = saved[name].to(like) if name in saved else like.new_zeros(like.shape)
    return saved[name]
