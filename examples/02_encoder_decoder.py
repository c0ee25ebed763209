"""An encoder and a step-by-step decoder that reverse a string of digits."""

import argparse

import torch
from torch import Tensor, nn

from kfac_gru import KFAC

START = 10


class Reverser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(11, 16)
        self.encoder = nn.GRU(16, 64, batch_first=True)
        self.decoder = nn.GRUCell(16, 64)
        self.head = nn.Linear(64, 10)

    def forward(self, source: Tensor, target: Tensor | None = None) -> Tensor:
        """Feed the decoder the target if there is one, and else its own guesses."""
        state = self.encoder(self.embed(source))[1][0]
        previous, logits = torch.full((len(source),), START), []
        for position in range(source.shape[1]):  # The rows of every call count.
            state = self.decoder(self.embed(previous), state)
            logits.append(self.head(state))
            previous = logits[-1].argmax(1) if target is None else target[:, position]
        return torch.stack(logits, 2)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300)
torch.manual_seed(0)
model = Reverser()
optimizer = KFAC(model)
for _ in range(parser.parse_args().steps):
    source = torch.randint(10, (64, 6))
    target = source.flip(1)
    nn.functional.cross_entropy(model(source, target), target).backward()
    optimizer.step()
    optimizer.zero_grad()

source = torch.randint(10, (1000, 6))
print(f"accuracy {(model(source).argmax(1) == source.flip(1)).float().mean():.3f}")
