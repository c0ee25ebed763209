"""Parsers from the text of each data set to tensors."""

import json

import numpy as np
import torch
from torch import Tensor

PIANO_KEYS = 88
_LOWEST_NOTE = 21


def characters(text: str) -> tuple[Tensor, int]:
    """Each character's index in the text's sorted alphabet, and the alphabet's size."""
    index = {symbol: i for i, symbol in enumerate(sorted(set(text)))}
    return torch.tensor([index[symbol] for symbol in text]), len(index)


def piano_rolls(text: str, split: str) -> list[Tensor]:
    """One ``(frames, 88)`` roll of zeros and ones for each chorale of `split`."""
    rolls = []
    for chorale in json.loads(text)[split]:
        roll = np.zeros((len(chorale), PIANO_KEYS), dtype=np.float32)
        for frame, notes in zip(roll, chorale, strict=True):
            frame[[int(note) - _LOWEST_NOTE for note in notes]] = 1
        rolls.append(torch.from_numpy(roll))
    return rolls


def readings(text: str) -> Tensor:
    """The ``(rows, channels)`` of a CSV table, less its header and its column of dates."""
    rows = [line.split(",")[1:] for line in text.splitlines()[1:]]
    return torch.from_numpy(np.array(rows, dtype=np.float32))


def utterances(text: str) -> tuple[list[Tensor], Tensor]:
    """The ``(steps, channels)`` series of a ``.ts`` file, and their labels counted from zero."""
    series, labels = [], []
    for line in text.rpartition("@data")[2].split():
        *channels, label = line.split(":")
        values = np.array([channel.split(",") for channel in channels], dtype=np.float32)
        series.append(torch.from_numpy(values).T)
        labels.append(int(label) - 1)
    return series, torch.tensor(labels)
