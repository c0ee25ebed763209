"""The model of tests/data/checkpoint-v6-rules.pt, with layers that only later rules gave a block.

Commit 4d83db1 wrote that file: for each rule, 60 steps of `loops.run` in float32 with these groups
and `gradient_damping=0.07`, and `loops.score` after each of the next 40.
"""

import torch
from torch import nn
from torch.nn.utils import prune

from .loops import Model


class Rich(Model):
    def __init__(self):
        super().__init__()
        self.attention, self.pruned = nn.MultiheadAttention(8, 2), nn.Linear(8, 8)
        self.bare = nn.Parameter(0.1 * torch.randn(8, 8))
        prune.custom_from_mask(self.pruned, "weight", torch.eye(8) == 0)

    def forward(self, words):
        x = self.norm(self.gru(self.embed(words))[0])
        alone = x.flatten(0, 1)[None]
        x = x + self.attention(alone, alone, alone)[0].view_as(x)
        return self.head(x + self.pruned(x).tanh() + x @ self.bare)


def groups(model):
    head = [*model.head.parameters()]
    rest = [p for p in model.parameters() if p not in set(head)]
    return [{"params": rest}, {"params": head, "lr": 0.005, "momentum": 0.5, "weight_decay": 0.02}]
