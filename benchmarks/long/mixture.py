"""Give the density of the next sample of the spoken digits as three Gaussians. Nats a sample."""

from pathlib import Path

from torch import Tensor, nn
from torch.distributions import Normal

from kfac_gru.compare import Task

from . import corpus, waveform
from .models import EveryStep

_BATCH, _LENGTH, _PARTS, _LEAST_SPREAD = 24, 32, 3, 0.01


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    samples = windows.unsqueeze(2)
    odds, means, spreads = model(samples[:, :-1]).split(_PARTS, 2)
    parts = Normal(means, spreads.exp() + _LEAST_SPREAD, validate_args=False)
    densities: Tensor = odds.log_softmax(2) + parts.log_prob(samples[:, 1:])
    return -densities.logsumexp(2).mean()


def task(data: Path) -> Task:
    train, held_out = waveform.recordings(data)
    return Task(
        "mixture",
        model=lambda: EveryStep(1, 48, 3 * _PARTS, nn.LSTM),
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 256, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
