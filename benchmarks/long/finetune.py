"""Fine-tune a character model on plays that its training by Adam left out. Nats a character."""

import os
from dataclasses import replace
from functools import partial
from itertools import chain, islice, repeat
from pathlib import Path

import torch
from torch import Tensor, nn

from kfac_gru.compare import Task

from . import corpus
from .language import LETTERS, LanguageModel, next_symbol, next_symbol_loss, shakespeare

_BATCH, _LENGTH, _PASSAGE, _PRETRAINING_STEPS = 32, 40, 1000, 3000
_untrained = partial(LanguageModel, LETTERS, 32, 128)


def task(data: Path) -> Task:
    """200 steps, three epochs, on the last tenth of the text."""
    old, new = shakespeare(data)
    weights = _pretrained(_split(old, 20)[0])

    def model() -> nn.Module:
        network = _untrained()
        network.load_state_dict(weights)
        return network

    return next_symbol("finetune", model, _split(new, 5), _BATCH, _LENGTH, steps=200)


def forgetting(data: Path) -> Task:
    """The same training, validated on the held-out passages of the old text."""
    validation = corpus.sample(_split(shakespeare(data)[0], 20)[1], 4, 4 * _BATCH, _LENGTH + 1)
    return replace(task(data), name="forgetting", validation=validation)


def _split(codes: Tensor, every: int) -> tuple[Tensor, Tensor]:
    """The text to train on, and one passage in `every`, which is held out."""
    held_out = torch.arange(len(codes)) // _PASSAGE % every == 0
    return codes[~held_out], codes[held_out]


def _pretrained(codes: Tensor) -> dict[str, Tensor]:
    """The weights, which are made once and kept in the user's cache."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    path = cache / "kfac-gru" / "pretrained-1.pt"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        unfinished = path.with_suffix(f".{os.getpid()}")
        torch.save(_pretrain(codes).state_dict(), unfinished)
        unfinished.replace(path)
    return torch.load(path)


def _pretrain(codes: Tensor) -> nn.Module:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _untrained()
    optimizer = torch.optim.Adam(model.parameters(), 0.005)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, _PRETRAINING_STEPS)
    generator = torch.Generator().manual_seed(0)
    epochs = map(corpus.epochs(codes, _BATCH, _LENGTH + 1), repeat(generator))
    for windows in islice(chain.from_iterable(epochs), _PRETRAINING_STEPS):
        optimizer.zero_grad()
        next_symbol_loss(model, windows).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    return model
