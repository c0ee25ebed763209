"""``torch.optim.Muon`` for hidden matrices and AdamW for the rest, as one optimizer."""

import torch
from torch import nn
from torch.optim import Optimizer

_WEIGHT_DECAY = 0.01


def adamw(parameters: list[nn.Parameter], lr: float) -> Optimizer:
    """AdamW in its fastest form."""
    fused = all(p.is_floating_point() and (p.is_cpu or p.is_cuda) for p in parameters)
    return torch.optim.AdamW(
        parameters, lr, betas=(0.9, 0.99), weight_decay=_WEIGHT_DECAY, fused=fused
    )


class MuonWithAdamW(Optimizer):
    """Muon matches the RMS of AdamW's updates, so that one rate serves both.

    A layer's gates stay stacked in one matrix: on most built-in tasks that trains better than a
    matrix for each gate, and it costs less.
    """

    def __init__(self, model: nn.Module, lr: float) -> None:
        super().__init__(model.parameters(), {"lr": lr})
        hidden = _hidden_matrices(model)
        matrices = [p for p in model.parameters() if p in hidden]
        rest = [p for p in model.parameters() if p not in hidden]
        self._parts = [adamw(rest, lr)] if rest else []
        if matrices:
            self._parts.append(
                torch.optim.Muon(matrices, lr, _WEIGHT_DECAY, adjust_lr_fn="match_rms_adamw")
            )

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self._parts:
            part.param_groups[0]["lr"] = self.param_groups[0]["lr"]
            part.step()


def _hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """The matrices of the recurrent layers, and of every linear layer but the last."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    recurrent = [m for m in model.modules() if isinstance(m, nn.RNNBase | nn.RNNCellBase)]
    return {p for module in (*linear[:-1], *recurrent) for p in module.parameters() if p.ndim == 2}
