"""Spelling to phonemes, by a decoder that attends at every step. Nats a phoneme."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from kfac_gru.compare import Task

from . import corpus

LETTERS, PHONEMES, _LONGEST, _BATCH = 27, 42, 8, 32
_PAD, _END, _START = 0, 1, 2
Batch = tuple[Tensor, Tensor]


class Speller(nn.Module):
    """A packed bidirectional encoder, and a cell that is fed its last attended state."""

    def __init__(self, width: int = 32, hidden: int = 96) -> None:
        super().__init__()
        self.letters = nn.Embedding(LETTERS, width, padding_idx=_PAD)
        self.phonemes = nn.Embedding(PHONEMES, width, padding_idx=_PAD)
        self.encoder = nn.GRU(width, hidden // 2, batch_first=True, bidirectional=True)
        self.decoder = nn.GRUCell(width + hidden, hidden)
        self.keys = nn.Linear(hidden, hidden, bias=False)
        self.combine = nn.Linear(2 * hidden, hidden)
        self.head = nn.Linear(hidden, PHONEMES)

    def forward(self, letters: Tensor, previous: Tensor) -> Tensor:
        lengths = (letters != _PAD).sum(1).cpu()
        packed = pack_padded_sequence(self.letters(letters), lengths, True, enforce_sorted=False)
        encoded, final = self.encoder(packed)
        memory, _ = pad_packed_sequence(encoded, True, total_length=letters.shape[1])
        keys, padding = self.keys(memory), letters == _PAD
        state = torch.cat(final.unbind(), dim=-1)
        attended, outputs = torch.zeros_like(state), []
        for phoneme in self.phonemes(previous).unbind(1):
            state = self.decoder(torch.cat([phoneme, attended], dim=-1), state)
            scores = (keys * state[:, None]).sum(-1).masked_fill(padding, -torch.inf)
            context = (scores.softmax(-1)[..., None] * memory).sum(1)
            attended = self.combine(torch.cat([state, context], dim=-1)).tanh()
            outputs.append(attended)
        return self.head(torch.stack(outputs, dim=1))


def entries(data: Path) -> Batch:
    """Padded letters, and phonemes without stress between a start and an end, of short words."""
    pairs = [
        (word, [phoneme.rstrip("012") for phoneme in spoken])
        for word, spoken in corpus.dictionary(data)
        if word.isascii() and word.isalpha() and len(word) <= _LONGEST and len(spoken) < _LONGEST
    ]
    inventory = sorted({phoneme for _, spoken in pairs for phoneme in spoken})
    index = {phoneme: code for code, phoneme in enumerate(inventory, start=_START + 1)}
    letters = [[ord(letter) - ord("a") + 1 for letter in word] for word, _ in pairs]
    phonemes = [[_START, *map(index.__getitem__, spoken), _END] for _, spoken in pairs]
    return _padded(letters, _LONGEST), _padded(phonemes, _LONGEST + 1)


def _padded(rows: list[list[int]], length: int) -> Tensor:
    return torch.tensor([row + [_PAD] * (length - len(row)) for row in rows])


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    letters, phonemes = batch
    logits = model(letters, phonemes[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), phonemes[:, 1:].flatten(), ignore_index=_PAD)


def task(data: Path) -> Task:
    columns = entries(data)
    batches, validation = corpus.split(columns, _BATCH, 1536, 256)
    return Task(
        "phonemes",
        model=Speller,
        batches=batches,
        validation=validation,
        loss=_loss,
        steps=3000,
        version="1",
    )
