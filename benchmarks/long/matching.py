"""Find each word's phonemes among those of a batch, from its spelling. Nats a word."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .models import EveryStep

_SYMBOLS, _LONGEST, _BATCH, _SHARPNESS = 70, 8, 48, 8


def _model(width: int = 16, hidden: int = 48) -> nn.Module:
    return nn.ModuleList(
        nn.Sequential(nn.Embedding(_SYMBOLS, width), EveryStep(width, hidden, 8)) for _ in range(2)
    )


def _loss(model: nn.Module, pair: tuple[Tensor, Tensor]) -> Tensor:
    readers = zip(model.children(), pair, strict=True)
    written, spoken = (F.normalize(reader(codes)[:, -1]) for reader, codes in readers)
    return F.cross_entropy(_SHARPNESS * written @ spoken.T, torch.arange(len(written)))


def task(data: Path) -> Task:
    entries = [
        (list(word), spoken)
        for word, spoken in corpus.dictionary(data)
        if word.isalpha() and max(len(word), len(spoken)) <= _LONGEST
    ]
    columns = []
    for side in zip(*entries, strict=True):
        symbols = [symbol for own in side for symbol in [""] * (_LONGEST - len(own)) + own]
        columns.append(corpus.coder(symbols, _SYMBOLS)(symbols).view(-1, _LONGEST))
    batches, validation = corpus.split(columns, _BATCH, 4096, 512)
    return Task(
        "matching",
        model=_model,
        batches=batches,
        validation=validation,
        loss=_loss,
        steps=3000,
        version="1",
    )
