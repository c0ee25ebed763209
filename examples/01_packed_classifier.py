"""A bidirectional classifier on packed sequences: which of four symbols is the most frequent?"""

import argparse

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from kfac_gru import KFAC


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(5, 8, padding_idx=4)
        self.gru = nn.GRU(8, 32, batch_first=True, bidirectional=True)
        self.head = nn.Linear(64, 4)

    def forward(self, symbols: Tensor, lengths: Tensor) -> Tensor:
        packed = pack_padded_sequence(self.embed(symbols), lengths, True, enforce_sorted=False)
        _, (forward, backward) = self.gru(packed)
        return self.head(torch.cat([forward, backward], 1))


def draw(count: int) -> tuple[Tensor, Tensor, Tensor]:
    lengths = torch.randint(3, 16, (count,))
    symbols = torch.randint(4, (count, 15)).masked_fill(torch.arange(15) >= lengths[:, None], 4)
    return symbols, lengths, nn.functional.one_hot(symbols, 5).sum(1)[:, :4].argmax(1)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
torch.manual_seed(0)
model = Classifier()
optimizer = KFAC(model)
for _ in range(parser.parse_args().steps):
    symbols, lengths, labels = draw(64)
    nn.functional.cross_entropy(model(symbols, lengths), labels).backward()
    optimizer.step()
    optimizer.zero_grad()

symbols, lengths, labels = draw(1000)
print(optimizer.summary())
print(f"accuracy {(model(symbols, lengths).argmax(1) == labels).float().mean():.3f}")
