"""Restore the peaks that clipping has cut off the spoken digits. Squared error."""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus, waveform

_BATCH, _LENGTH, _CEILING = 16, 40, 1.0


class Restorer(nn.Module):
    def __init__(self, hidden: int = 32) -> None:
        super().__init__()
        self.rnn = nn.GRU(1, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, 1)

    def forward(self, samples: Tensor) -> Tensor:
        return samples + self.head(self.rnn(samples.unsqueeze(2))[0]).squeeze(2)


def task(data: Path) -> Task:
    train, held_out = waveform.recordings(data)
    return Task(
        "declip",
        model=Restorer,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 256, _LENGTH),
        loss=lambda model, clean: F.mse_loss(model(clean.clamp(-_CEILING, _CEILING)), clean),
        steps=3000,
        version="1",
    )
