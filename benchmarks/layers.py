"""Step time over Adam's for layers whose cost is unlike a GRU's."""

import torch
from torch import nn
from workload import DEVICE, Run, steady_seconds


def depthwise(kind: str, rank: int) -> Run:
    conv = nn.Conv1d if rank == 1 else nn.Conv2d
    model = nn.Sequential(conv(256, 256, 3, groups=256), nn.ReLU(), conv(256, 256, 3, groups=256))
    x = torch.randn((32, 256, 100) if rank == 1 else (8, 256, 16, 16), device=DEVICE)
    return Run(model.to(DEVICE), lambda m: m(x).square().mean(), kind)


def table(kind: str) -> Run:
    def loss(model: nn.Module) -> torch.Tensor:
        return model(torch.randint(200_000, (512,), device=DEVICE)).square().mean()

    run = Run(nn.Embedding(200_000, 64, sparse=True, device=DEVICE), loss, kind)
    if kind != "kfac":
        run.optimizer = torch.optim.SparseAdam(run.model.parameters())
    return run


if __name__ == "__main__":
    builders = {
        "depthwise, 1-d": lambda kind: depthwise(kind, 1),
        "depthwise, 2-d": lambda kind: depthwise(kind, 2),
        "a sparse table of 200,000 rows": table,
    }
    for name, build in builders.items():
        ours, adam = steady_seconds([build("kfac"), build("stock")], cycles=1)
        print(f"{name}: {ours * 1e3:.2f} ms / {adam * 1e3:.2f} ms = {ours / adam:.2f}", flush=True)
