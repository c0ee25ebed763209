"""Recurrent PPO on Battleship. The validation loss is minus the mean return.

The agent sees only its last shot and whether that hit, so it must remember the board. It earns 1
for each cell of a ship that it hits for the first time. Playing is part of a step's time.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

SIDE, SHIPS, SHOTS = 6, (4, 3, 2), 14
CELLS = SIDE * SIDE
_GAMES, _BATCH, _EPOCHS = 128, 64, 3
_DISCOUNT, _TRACE, _CLIP, _VALUE_WEIGHT, _ENTROPY_WEIGHT = 0.9, 0.8, 0.2, 0.5, 0.02


class Games(NamedTuple):
    """Where the ships are, ``(games, CELLS)``, and Gumbel noise that samples each shot."""

    boards: Tensor
    noise: Tensor


class Rollout(NamedTuple):
    """Played games. Every tensor starts with ``(games, SHOTS)``."""

    seen: Tensor
    shots: Tensor
    log_chances: Tensor
    values: Tensor
    rewards: Tensor


class Update(NamedTuple):
    """New games to play first, if any, and which of the last games played to learn from."""

    games: Games | None
    rows: Tensor


class Agent(nn.Module):
    """Keeps its last rollout, since a task's batches cannot depend on the model."""

    def __init__(self, hidden: int = 96) -> None:
        super().__init__()
        self.rnn = nn.GRU(2 * CELLS, hidden, batch_first=True)
        self.value, self.policy = nn.Linear(hidden, 1), nn.Linear(hidden, CELLS)
        self.experience: tuple[Tensor, ...] = ()

    def forward(self, seen: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        states, last = self.rnn(seen, state)
        return self.policy(states).log_softmax(-1), self.value(states).squeeze(-1), last


def layouts() -> Tensor:
    """Every way to place the ships without overlap, ``(layouts, CELLS)``."""
    cells, boards = torch.arange(CELLS).view(SIDE, SIDE), torch.zeros(1, CELLS)
    for length in SHIPS:
        spans = torch.cat([cells, cells.T]).unfold(1, length, 1).flatten(0, 1)
        boards = (boards[:, None] + F.one_hot(spans, CELLS).sum(1)).flatten(0, 1)
    return boards[boards.amax(1) == 1]


@torch.no_grad()
def play(agent: Agent, games: Games) -> Rollout:
    afloat, state, turns = games.boards.clone(), None, []
    seen = afloat.new_zeros(len(afloat), 1, 2 * CELLS)
    for noise in games.noise.split(1, dim=1):
        log_chances, value, state = agent(seen, state)
        shot = (log_chances + noise).argmax(-1)
        turns.append((seen, shot, _chosen(log_chances, shot), value, afloat.gather(1, shot)))
        afloat.scatter_(1, shot, 0.0)
        outcome = shot + CELLS * games.boards.gather(1, shot).long()
        seen = torch.zeros_like(seen).scatter_(2, outcome[..., None], 1.0)
    return Rollout(*(torch.cat(column, dim=1) for column in zip(*turns, strict=True)))


def advantages(rewards: Tensor, values: Tensor) -> Tensor:
    """Generalized advantage estimates for whole games."""
    errors = rewards + _DISCOUNT * F.pad(values[:, 1:], (0, 1)) - values
    turn = torch.arange(errors.shape[1], device=errors.device)
    return errors @ ((_DISCOUNT * _TRACE) ** (turn[:, None] - turn)).tril()


def _chosen(log_chances: Tensor, shots: Tensor) -> Tensor:
    return log_chances.gather(-1, shots[..., None]).squeeze(-1)


def _loss(agent: Agent, batch: Games | Update) -> Tensor:
    if isinstance(batch, Games):
        return -play(agent, batch).rewards.sum(1).mean()
    if batch.games is not None:
        seen, shots, before, values, rewards = play(agent, batch.games)
        gains = advantages(rewards, values)
        agent.experience = seen, shots, before, gains, gains + values
    seen, shots, before, gains, returns = (column[batch.rows] for column in agent.experience)
    log_chances, values, _ = agent(seen)
    gains = (gains - gains.mean()) / (gains.std() + 1e-8)
    ratio = (_chosen(log_chances, shots) - before).exp()
    surrogate = torch.minimum(ratio * gains, ratio.clamp(1 - _CLIP, 1 + _CLIP) * gains).mean()
    entropy = -(log_chances.exp() * log_chances).sum(-1).mean()
    return _VALUE_WEIGHT * F.mse_loss(values, returns) - surrogate - _ENTROPY_WEIGHT * entropy


def task() -> Task:
    boards = layouts()

    def deal(count: int, generator: Generator) -> Games:
        rows = torch.randint(len(boards), (count,), generator=generator)
        uniform = torch.rand(count, SHOTS, CELLS, generator=generator)
        return Games(boards[rows], -(-uniform.log()).log())

    def batches(generator: Generator) -> Iterator[Update]:
        games = deal(_GAMES, generator)
        order = torch.cat([corpus.shuffled(_GAMES, _BATCH, generator) for _ in range(_EPOCHS)])
        return (Update(None if i else games, rows) for i, rows in enumerate(order))

    return Task(
        "ppo",
        model=Agent,
        batches=batches,
        validation=[deal(2048, Generator().manual_seed(2**31))],  # A seed that no run has.
        loss=_loss,
        steps=3000,
        version="1",
    )
