"""Show in each group what generic code reads from Adam's groups."""

from collections.abc import Sequence
from typing import Any


def _pair(betas: Any) -> tuple[float, float]:
    try:
        first, second = map(float, () if isinstance(betas, str) else betas)
    except (TypeError, ValueError):
        raise ValueError(f"betas must be two numbers, as for Adam, not {betas!r}") from None
    return first, second


def first_beta(betas: Any) -> float:
    """Return the momentum that Adam's ``betas`` ask for."""
    return _pair(betas)[0]


class AdamKeys:
    """Keeps ``betas[0]`` and ``momentum`` equal, whichever of them is edited.

    None of these keys is in the optimizer's ``defaults``, so that schedulers cycle ``momentum``.
    """

    def __init__(self, betas: Any, eps: float | None, **flags: bool | None) -> None:
        self._shown = {
            "betas": (0.9, 0.999) if betas is None else _pair(betas),
            "eps": 1e-8 if eps is None else eps,
            **flags,
            "differentiable": False,
            "decoupled_weight_decay": True,
        }
        self._agreed: list[tuple[dict[str, Any], float]] = []

    def reconcile(self, groups: Sequence[dict[str, Any]]) -> None:
        """Complete the groups. In one that has not been seen before, ``momentum`` counts."""
        agreed = {id(group): momentum for group, momentum in self._agreed}
        for group in groups:
            if not group.keys() >= self._shown.keys():
                group.update(self._shown | group)
            first, second = _pair(group["betas"])
            if agreed.get(id(group), first) != first:
                group["momentum"] = first
            group["betas"] = float(group["momentum"]), second
        self._agreed = [(group, group["betas"][0]) for group in groups]
