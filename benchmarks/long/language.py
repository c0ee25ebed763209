"""Language models: of characters, of words, and a GRU under a Transformer. Nats a symbol."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .models import EveryStep

LETTERS, WORDS = 66, 1000


class LanguageModel(nn.Module):
    def __init__(
        self, symbols: int, width: int, hidden: int, dropout: float = 0.0, tied: bool = False
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, width)
        self.rnn = nn.GRU(width, hidden, batch_first=True)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(hidden, symbols)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, codes: Tensor) -> Tensor:
        states, _ = self.rnn(self.dropout(self.embedding(codes)))
        return self.head(self.dropout(states))


class OneHot(EveryStep):
    def __init__(self) -> None:
        super().__init__(LETTERS, 64, LETTERS, nn.LSTM, layers=2)

    def forward(self, codes: Tensor) -> Tensor:
        return super().forward(F.one_hot(codes, LETTERS).float())


class Residual(nn.Module):
    """A GRU and then a perceptron, each added to its input."""

    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(LETTERS, width), nn.Linear(width, LETTERS)
        self.rnn = nn.GRU(width, width, batch_first=True)
        wide = nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        self.perceptron = nn.Sequential(nn.LayerNorm(width), *wide)

    def forward(self, codes: Tensor) -> Tensor:
        x = self.embedding(codes)
        x = x + self.rnn(x)[0]
        return self.head(x + self.perceptron(x))


class Hybrid(nn.Module):
    """The GRU stands in for position codes under six causal, post-norm Transformer layers."""

    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LETTERS, width)
        self.rnn = nn.GRU(width, width, batch_first=True)
        layer = nn.TransformerEncoderLayer(width, 2, 2 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)
        self.head = nn.Linear(width, LETTERS)

    def forward(self, codes: Tensor) -> Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(codes.shape[1], codes.device)
        states, _ = self.rnn(self.embedding(codes))
        return self.head(self.encoder(states, mask, is_causal=True))


def next_symbol_loss(model: nn.Module, windows: Tensor) -> Tensor:
    return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())


def next_symbol(
    name: str,
    model: Callable[[], nn.Module],
    codes: tuple[Tensor, Tensor],
    batch: int,
    length: int,
    steps: int = 3000,
) -> Task:
    """Train on the first of `codes`, and validate on 16 batches of the second."""
    return Task(
        name,
        model=model,
        batches=corpus.epochs(codes[0], batch, length + 1),
        validation=corpus.sample(codes[1], 4, 4 * batch, length + 1),
        loss=next_symbol_loss,
        steps=steps,
        version="1",
    )


def characters(data: Path) -> Task:
    model = partial(LanguageModel, LETTERS, 32, 128)
    return next_symbol("characters", model, shakespeare(data), batch=32, length=40)


def batch512(data: Path) -> Task:
    """What 16 ranks with 32 sequences each see, on WikiText-2's characters."""
    return _at_512("batch512", 128, _wiki_letters(data), length=32, steps=900)


def epochs512(data: Path) -> Task:
    """The same batch for ten epochs of a small model, which ends near the best that it can do."""
    return _at_512("epochs512", 96, shakespeare(data), length=24, steps=800)


def _at_512(name: str, hidden: int, codes: tuple[Tensor, Tensor], length: int, steps: int) -> Task:
    task = next_symbol(name, partial(LanguageModel, LETTERS, 32, hidden), codes, 512, length, steps)
    return replace(task, validation=corpus.sample(codes[1], 2, 512, length + 1))


def wide(data: Path) -> Task:
    model = partial(LanguageModel, LETTERS, 32, 512)
    return next_symbol("wide", model, shakespeare(data), batch=16, length=32, steps=1000)


def letters(data: Path) -> Task:
    """Two LSTM layers read WikiText-2's characters backwards, as one-hot vectors."""
    return next_symbol("letters", OneHot, _wiki_letters(data, -1), batch=16, length=32)


def residual(data: Path) -> Task:
    return next_symbol("residual", Residual, _wiki_letters(data), batch=24, length=24)


def sounds(data: Path) -> Task:
    """The next phoneme, in the dictionary's words taken in a fixed random order."""
    lines = corpus.dictionary(data)
    order = torch.randperm(len(lines), generator=torch.Generator().manual_seed(0)).tolist()
    spoken = [own for i in order for own in (*lines[i][1], " ")]
    codes, split = corpus.coder(spoken, LETTERS)(spoken), len(spoken) * 9 // 10
    model = partial(LanguageModel, LETTERS, 24, 80, dropout=0.1)
    return next_symbol("sounds", model, (codes[:split], codes[split:]), batch=48, length=16)


def hybrid(data: Path) -> Task:
    return next_symbol("hybrid", Hybrid, shakespeare(data), batch=8, length=32)


def words(data: Path) -> Task:
    model = partial(LanguageModel, WORDS, 64, 128, dropout=0.2)
    return next_symbol("words", model, _wikitext(data), batch=16, length=32)


def tied(data: Path) -> Task:
    model = partial(LanguageModel, WORDS, 96, 96, dropout=0.2, tied=True)
    return next_symbol("tied", model, _wikitext(data), batch=16, length=32)


def shakespeare(data: Path) -> tuple[Tensor, Tensor]:
    """The first nine tenths, and the last."""
    text = corpus.read(data, corpus.SHAKESPEARE).decode()
    codes, split = corpus.coder(text, LETTERS)(text), len(text) * 9 // 10
    return codes[:split], codes[split:]


def _wiki_letters(data: Path, direction: int = 1) -> tuple[Tensor, Tensor]:
    names = corpus.WIKI_TRAIN, corpus.WIKI_HELD_OUT
    train, held_out = (corpus.read(data, name).decode()[::direction] for name in names)
    code = corpus.coder(train, LETTERS)
    return code(train), code(held_out)


def _wikitext(data: Path) -> tuple[Tensor, Tensor]:
    train, held_out = (
        corpus.read(data, name).decode().lower().split()
        for name in (corpus.WIKI_TRAIN, corpus.WIKI_HELD_OUT)
    )
    code = corpus.coder(train, WORDS)
    return code(train), code(held_out)
