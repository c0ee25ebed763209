"""``torch.optim.Muon`` for hidden matrices and AdamW for the rest, as one optimizer."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _torch


def adamw(parameters: list[nn.Parameter], lr: float, decay: float) -> Optimizer:
    """AdamW in its fastest form, with no decay for the parameters that are marked so."""
    fused = all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in parameters)
    groups: list[dict[str, Any]] = [{"params": [p for p in parameters if not _torch.is_exempt(p)]}]
    if exempt := [p for p in parameters if _torch.is_exempt(p)]:
        groups.append({"params": exempt, "weight_decay": 0.0})
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.99), weight_decay=decay, fused=fused)


class MuonWithAdamW(Optimizer):
    """Muon matches the RMS of AdamW's updates, so that one rate serves both.

    A layer's gates stay stacked in one matrix: on most built-in tasks that trains better than a
    matrix for each gate, and it costs less.
    """

    def __init__(self, model: nn.Module, lr: float, decay: float) -> None:
        super().__init__(model.parameters(), {"lr": lr, "weight_decay": decay})
        hidden = _hidden_matrices(model)
        matrices = [p for p in model.parameters() if p in hidden]
        rest = [p for p in model.parameters() if p not in hidden]
        self._parts = [adamw(rest, lr, decay)] if rest else []
        if matrices:
            self._parts.append(
                torch.optim.Muon(matrices, lr, decay, adjust_lr_fn="match_rms_adamw")
            )

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self._parts:
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            part.step()


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The matrices of recurrent, attention and linear layers, but for heads.

    The last linear layer is taken for a head, and so is one with a single output.
    """
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    kinds = nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention
    hidden = [*linear[:-1], *(module for module in model.modules() if isinstance(module, kinds))]
    return {p for module in hidden for p in module.parameters() if p.ndim == 2 and len(p) > 1}
