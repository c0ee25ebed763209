"""Transcribe noisy strings of spoken digits, with CTC. Nats a digit."""

import io
import wave
from pathlib import Path
from zipfile import ZipFile

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from kfac_gru.compare import Task

from . import corpus

_BANDS, _WINDOW, _HOP, _RATE, _MOST_FRAMES = 20, 256, 200, 8000, 24
_DIGITS, _BATCH, _NOISE, _BLANK = 3, 16, 1.0, 10
_FIRST_TRAINING_TAKE = 5
Batch = tuple[Tensor, Tensor, Tensor]
Recording = tuple[Tensor, int]


class Listener(nn.Module):
    def __init__(self, width: int = 48, hidden: int = 64) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(_BANDS, width, 5, stride=2, padding=2)
        self.rnn = nn.GRU(width, hidden, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(2 * hidden, _BLANK + 1)

    def forward(self, frames: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Log chances, ``(steps, batch, symbols)``, and how many steps each string has."""
        features = self.convolution(frames.mT).relu().mT
        packed = pack_padded_sequence(features, (lengths.cpu() + 1) // 2, True, False)
        states, steps = pad_packed_sequence(self.rnn(packed)[0])
        return self.head(self.dropout(states)).log_softmax(-1), steps


def files(data: Path) -> tuple[list[tuple[bytes, int]], list[tuple[bytes, int]]]:
    """The WAV files with their digits, by the published split: to train on, and held out."""
    train: list[tuple[bytes, int]] = []
    held_out: list[tuple[bytes, int]] = []
    with ZipFile(io.BytesIO(corpus.read(data, corpus.RECORDINGS))) as archive:
        for name in sorted(name for name in archive.namelist() if name.endswith(".wav")):
            digit, _, take = Path(name).stem.split("_")
            part = train if int(take) >= _FIRST_TRAINING_TAKE else held_out
            part.append((archive.read(name), int(digit)))
    return train, held_out


def samples(file: bytes) -> Tensor:
    """The first second of a WAV file."""
    with wave.open(io.BytesIO(file)) as sound:
        return torch.frombuffer(bytearray(sound.readframes(_RATE)), dtype=torch.int16) / 2**15


def log_mel(file: bytes) -> Tensor:
    """The standardized ``(frames, bands)`` of a WAV file's first 0.6 s, 25 ms apart."""
    sound, window = samples(file), torch.hann_window(_WINDOW)
    power = torch.stft(sound, _WINDOW, _HOP, window=window, return_complex=True).abs().square()
    mels = torch.log1p(torch.linspace(0, _RATE / 2, len(power)) / 700)
    position = mels / mels[-1] * (_BANDS + 1)
    filters = (1 - (position - torch.arange(1, _BANDS + 1)[:, None]).abs()).relu()
    bands = (filters @ power + 1e-6).log().T[:_MOST_FRAMES]
    return (bands - bands.mean()) / bands.std()


def joined_frames(data: Path) -> list[Tensor]:
    """All recordings' ``(frames, bands)`` end to end: to train on, and held out."""
    return [torch.cat([log_mel(file) for file, _ in part]) for part in files(data)]


def _strings(recordings: list[Recording], rows: Tensor, generator: Generator) -> Batch:
    strings = [[recordings[i] for i in row] for row in rows.view(-1, _DIGITS).tolist()]
    sounds = [torch.cat([frames for frames, _ in string]) for string in strings]
    frames = pad_sequence(sounds, batch_first=True)
    frames.add_(torch.randn(frames.shape, generator=generator), alpha=_NOISE)
    digits = torch.tensor([[digit for _, digit in string] for string in strings])
    return frames, torch.tensor([len(sound) for sound in sounds]), digits


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    frames, lengths, digits = batch
    log_chances, steps = model(frames, lengths)
    return F.ctc_loss(log_chances, digits, steps, torch.full_like(steps, _DIGITS), _BLANK)


def task(data: Path) -> Task:
    """Validation hears each held-out recording ten times, in new noise."""
    train, held_out = ([(log_mel(file), digit) for file, digit in part] for part in files(data))

    def epoch(recordings: list[Recording], batch: int, generator: Generator) -> list[Batch]:
        order = corpus.shuffled(len(recordings), batch * _DIGITS, generator)
        return [_strings(recordings, rows, generator) for rows in order]

    fixed = Generator().manual_seed(2**31)
    return Task(
        "digits",
        model=Listener,
        batches=lambda generator: epoch(train, _BATCH, generator),
        validation=[batch for _ in range(10) for batch in epoch(held_out, 100, fixed)],
        loss=_loss,
        steps=3000,
        version="1",
    )
