"""Steps of bfloat16 and float16 weights, beside those of float32 ones."""

import copy

import pytest
import torch
from torch import nn

from kfac_gru import KFAC, _constants

from ..kernels import host
from ..loops import assert_identical, new_model, run, snapshot

BRAIN, HALF = torch.bfloat16, torch.float16


class Parts(nn.Module):
    """A block, one whose entries are turned, a table, and parameters with no block.

    The loss is linear in each, with small whole numbers, so every type has the same gradients.
    """

    def __init__(self, sparse):
        super().__init__()
        self.table, self.dense = nn.Embedding(9, 4, sparse=sparse), nn.Linear(4, 4)
        self.turned, self.free = nn.ConvTranspose1d(4, 3, 1), nn.Parameter(torch.ones(5))
        for parameter in self.parameters():
            nn.init.uniform_(parameter, 1.1, 1.9)

    def forward(self, step):
        whole = torch.randint(3, (3, 6, 4), generator=torch.Generator().manual_seed(step))
        x, pull, words = whole.to(self.free.device)
        x, pull = x.to(self.free), pull.to(self.free)
        outputs = self.dense(x), self.table(words[:, 0] + step % 5)
        loss = sum((y * pull).sum() for y in outputs) + (self.turned(x.T).T * pull[:, 1:]).sum()
        return loss + self.free.sum()


def train(model, steps, edit=lambda _: None, **settings):
    optimizer = KFAC(model, **settings)
    for step in range(steps):
        run(model, optimizer, [step], lambda own, _, step=step: own(step).backward())
        edit(model)
    return optimizer


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.mark.parametrize(
    ("path", "dtype"),
    [
        ("native", BRAIN),
        ("native", HALF),
        ("CUDA source", BRAIN),
        ("twin", BRAIN),
        ("natural", HALF),
    ],
)
def test_steps_below_the_last_place_add_up(device, dtype, path, monkeypatch, tmp_path_factory):
    if (path, device) == ("CUDA source", "cpu"):
        host.install(monkeypatch, tmp_path_factory.getbasetemp())
    narrow = Parts(sparse=path != "CUDA source").to(device, dtype)
    wide, start, eps = copy.deepcopy(narrow).float(), flat(narrow), torch.finfo(dtype).eps
    settings = {"lr": eps / 8, "kernels": path != "twin"}
    if path == "natural":
        settings = {"lr": eps / 128, "recipe": "natural", "kl_clip": None}
    train(wide, 40, **settings)
    optimizer = train(narrow, 40, **settings)
    assert (start - flat(wide)).abs().max() > 3 * eps
    torch.testing.assert_close(flat(narrow).float(), flat(wide), rtol=0, atol=0.51 * eps)
    if path in ("native", "CUDA source") and device == "cpu":
        assert not optimizer._engine.workspace["stepper"]._others


@pytest.mark.parametrize(("dtype", "kernels"), [(BRAIN, True), (HALF, False)])
def test_edits_are_seen(dtype, kernels, monkeypatch):
    """An entry that a clamp holds takes no part in the others' steps, as in float32."""
    monkeypatch.setattr(_constants, "LOOKAHEAD", 0)  # It would carry each edit further.
    narrow = Parts(sparse=True).to(dtype)
    narrow.dense.weight.data[:, 0] = 1.5
    wide, eps = copy.deepcopy(narrow).float(), torch.finfo(dtype).eps

    def edit(model):
        model.dense.weight.data[:, 0].clamp_(min=1.5)
        model.table.weight.data[2] = 0

    for model in (wide, narrow):
        optimizer = train(model, 30, edit, lr=eps / 2, kernels=kernels)
    torch.testing.assert_close(flat(narrow).float(), flat(wide), rtol=0, atol=eps)
    narrow.load_state_dict((other := Parts(sparse=True).to(dtype)).state_dict())
    run(narrow, optimizer, [0], lambda own, _: own(0).backward())
    torch.testing.assert_close(flat(narrow), flat(other), rtol=0, atol=8 * eps)


@pytest.mark.parametrize(("dtype", "mode"), [(BRAIN, "eval"), (HALF, "train")])
def test_neither_a_look_at_the_mean_nor_a_checkpoint_changes_the_run(dtype, mode):
    model, looked, resumed = (new_model(dtype=dtype, seed=seed) for seed in (0, 0, 1))
    optimizer, first, second = map(KFAC, (model, looked, resumed))
    last = flat(run(looked, first, range(5)))
    first.eval()
    assert not flat(looked).equal(last)
    getattr(first, mode)()
    resumed.load_state_dict(looked.state_dict())
    second.load_state_dict(first.state_dict())
    second.train()
    assert flat(resumed).equal(last)
    run(resumed, second, range(5, 9))
    assert_identical(
        snapshot(resumed, second), snapshot(run(model, optimizer, range(9)), optimizer)
    )


def test_a_state_serves_the_model_in_another_type():
    model = new_model(dtype=torch.float32)
    optimizer = KFAC(model)
    for own in (torch.float32, BRAIN, torch.float32, HALF):
        run(model.to(own), optimizer, range(2))
        state, optimizer = optimizer.state_dict(), KFAC(model := copy.deepcopy(model).to(BRAIN))
        optimizer.load_state_dict(state)
    assert optimizer.state[model.head.weight]["steps"] == 8
