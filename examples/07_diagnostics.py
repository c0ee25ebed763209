"""Log the optimizer's diagnostics during training, and plot them in out/diagnostics.png."""

from collections import defaultdict
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

from kfac_gru import KFAC

torch.manual_seed(0)
gru, head = nn.GRU(1, 24, batch_first=True), nn.Linear(24, 1)
optimizer = KFAC(nn.ModuleDict({"gru": gru, "head": head}))


def loss_of_a_new_batch() -> Tensor:
    x = torch.randn(32, 12, 1)
    return (head(gru(x)[0][:, -1]) - x.amax(1) + 0.3 * torch.randn(32, 1)).square().mean()


log: dict[str, dict[int, float]] = defaultdict(dict)
for step in range(1, 201):
    optimizer.zero_grad()
    loss = loss_of_a_new_batch()
    loss.backward()
    optimizer.step()
    if step % 20 == 0:
        numbers = optimizer.diagnostics(loss_of_a_new_batch() for _ in range(16))
        # Or: wandb.log(numbers, step), self.log_dict(numbers), writer.add_scalar(name, value, step)
        for name, value in numbers.items():
            log[name][step] = value
        print(f"step {step}: loss {loss.item():.3f}, noise {numbers['noise/gru.l0.Rh']:.2f}")

measures = "step_size", "noise", "A_condition", "critical_batches"
figure = Figure(figsize=(13, 3.4), layout="constrained")
for panel, measure in zip(figure.subplots(1, len(measures)), measures, strict=True):
    for name, values in log.items():
        if name.partition("/")[0] == measure:
            panel.plot(list(values), list(values.values()), label=name.partition("/")[2])
    panel.set(title=measure, xlabel="step", yscale="linear" if measure == "noise" else "log")
figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right")
Path("out").mkdir(exist_ok=True)
figure.savefig("out/diagnostics.png")
