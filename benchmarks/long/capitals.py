"""Tell which letters of WikiText-2 were capitals, from the text before them. Nats a character."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .models import EveryStep

_LETTERS, _BATCH, _LENGTH, _DELAY = 48, 24, 32, 4


def _model(width: int = 24, hidden: int = 64) -> nn.Module:
    reader = EveryStep(width, hidden, hidden)
    return nn.Sequential(nn.Embedding(_LETTERS, width), reader, nn.ReLU(), nn.Linear(hidden, 1))


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The model reads a few characters more before it answers."""
    scores = model(windows[:, 0])[:, _DELAY:, 0]
    return F.binary_cross_entropy_with_logits(scores, windows[:, 1, :-_DELAY].float())


def task(data: Path) -> Task:
    texts = [corpus.read(data, name).decode() for name in (corpus.WIKI_TRAIN, corpus.WIKI_HELD_OUT)]
    code = corpus.coder(texts[0].lower(), _LETTERS)
    train, held_out = (
        torch.stack([code([*map(str.lower, text)]), torch.tensor([*map(str.isupper, text)])], 1)
        for text in texts
    )
    return Task(
        "capitals",
        model=_model,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 256, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
