"""Curvature from the gradient, for the matrices that have no rows."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_gru import KFAC, Preconditioner

from .. import loops

pytestmark = [
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning"),
]


class Echo(nn.Module):
    """Repeats its previous input."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.rnn, self.head = nn.GRU(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        return self.head(self.rnn(x)[0])


def batch(step):
    return torch.randn(9, 16, 8, generator=torch.Generator().manual_seed(step))


def loss_of(model, x):
    return F.mse_loss(model(x)[1:], x[:-1])


def plainly(model, x):
    loss_of(model, x).backward()


def by_torch_func(model, x):
    weights = {name: p.detach() for name, p in model.named_parameters()}
    grads = torch.func.grad(
        lambda own: loss_of(lambda x: torch.func.functional_call(model, own, x), x)
    )(weights)
    for name, parameter in model.named_parameters():
        parameter.grad = grads[name]


def train(model, optimizer, backward=plainly, steps=range(150)):
    for step in steps:
        optimizer.zero_grad()
        backward(model, batch(step))
        optimizer.step()
    with torch.no_grad():
        return loss_of(model, batch(999)).item()


def sources(optimizer):
    """Say of each matrix whether its factors come from its gradient."""
    entries = (optimizer.state[p] for group in optimizer.param_groups for p in group["params"])
    return [bool(entry["from_gradient"]) for entry in entries if "A" in entry]


@pytest.fixture(scope="module")
def adams():
    return train(model := Echo(), torch.optim.Adam(model.parameters(), 0.01))


def test_the_factors_are_those_of_the_gradients_covariance():
    left, right = (torch.eye(n) + torch.randn(n, n) / n**0.5 for n in (12, 9))
    weight = nn.Parameter(torch.zeros(12, 9))
    optimizer = KFAC([weight], factor_interval=1, inverse_interval=10, factor_decay=0.99)
    for _ in range(400):
        weight.grad = 1e-15 * left @ torch.randn(12, 9) @ right.T
        optimizer.step()
    (found,) = optimizer.factors().values()
    for factor, root in ((found.A, right), (found.G, left)):
        expected = root @ root.T / root.square().sum(1).mean()
        assert (factor - expected).norm() < 0.1 * expected.norm()


def test_a_scripted_model_beats_adam(adams):
    model = torch.jit.script(Echo())
    assert train(model, optimizer := KFAC(model)) < adams
    assert optimizer.summary().count(" gradient ") == 3


def test_gradients_from_torch_func_beat_adam(adams):
    model = Echo()
    assert train(model, KFAC(model), by_torch_func) < adams


def test_master_copies_beat_adam_and_say_why_they_are_slower(adams):
    model = Echo()
    optimizer = KFAC(model)
    copies = [p.detach().requires_grad_() for p in model.parameters()]
    optimizer.param_groups[0]["params"] = copies

    def backward(model, x):
        plainly(model, x)
        for master, parameter in zip(copies, model.parameters(), strict=True):
            master.grad, parameter.grad = parameter.grad, None

    with pytest.warns(match="as with master copies") as caught:
        assert train(model, optimizer, backward) < adams
    assert len(caught) == 1
    assert sources(optimizer) == [True] * 3


def by_tasks(model, x):
    """Gradient surgery clears the gradients between tasks, and assigns a mix: here their sum."""
    totals = [0] * 6
    for errors in (model(x)[1:] - x[:-1]).split(6, -1):
        model.zero_grad()
        errors.square().sum().div(x[1:].numel()).backward(retain_graph=True)
        totals = [total + p.grad for total, p in zip(totals, model.parameters(), strict=True)]
    for parameter, total in zip(model.parameters(), totals, strict=True):
        parameter.grad = total


def test_a_mix_of_tasks_trains_as_one_pass_does():
    model, plain = Echo(), Echo()
    assert train(model, KFAC(model), by_tasks) < 2 * train(plain, KFAC(plain))


def test_a_mix_of_tasks_has_the_rows_of_all():
    layer, x = nn.Linear(3, 2, bias=False), torch.randn(2, 10, 3)
    optimizer, grads = KFAC(layer), []
    for task in range(2):
        layer(x[task])[:, task].square().sum().backward()
        grads.append(layer.weight.grad)
        optimizer.zero_grad()
    layer.weight.grad = sum(grads)
    optimizer.step()
    rows = x.flatten(0, 1)
    torch.testing.assert_close(optimizer.factors()[""].A, rows.T @ rows / 20)


def test_a_pass_that_is_cleared_for_good_changes_nothing():
    def clipped(model, x):
        plainly(model, x)
        nn.utils.clip_grad_value_(model.parameters(), 0.002)

    def distracted(model, x):
        model(2 * x).sum().backward()
        model.zero_grad()
        clipped(model, x)

    losses = [train(m := Echo(), KFAC(m), own, range(10)) for own in (clipped, distracted)]
    assert losses[0] == losses[1]


def test_rows_take_over_when_they_come_and_hand_back_when_they_stop():
    model = Echo()
    optimizer = KFAC(model, factor_interval=3)
    for backward in (by_torch_func, plainly, by_torch_func):
        train(model, optimizer, backward, range(9))
        assert sources(optimizer) == [backward is by_torch_func] * 3


def test_the_first_rows_replace_the_gradients_factors():
    layer, x = nn.Linear(3, 2, bias=False), 5 * torch.randn(20, 3)
    optimizer = KFAC(layer)
    layer.weight.grad = torch.randn(2, 3)
    optimizer.step()
    layer(x).sum().backward()
    optimizer.step()
    torch.testing.assert_close(optimizer.factors()[""].A, x.T @ x / 20)


@pytest.mark.parametrize("scripted", [False, True])
@pytest.mark.parametrize("stop", [1, 2, 14])
def test_it_resumes_bit_for_bit(scripted, stop):
    model, twin = (torch.jit.script(Echo()) if scripted else Echo() for _ in range(2))
    backward = plainly if scripted else by_torch_func
    train(model, optimizer := KFAC(model), backward, range(stop))
    twin.load_state_dict(model.state_dict())
    resumed = KFAC(twin)
    resumed.load_state_dict(optimizer.state_dict())
    rest = range(stop, stop + 8)
    assert train(twin, resumed, backward, rest) == train(model, optimizer, backward, rest)


def test_a_table_and_a_preconditioner_need_no_rows_either():
    model, hidden = loops.new_model(), loops.new_model()
    preconditioner = Preconditioner(model)
    loops.backward(hidden, loops.batch(0))
    for ours, theirs in zip(model.parameters(), hidden.parameters(), strict=True):
        ours.grad = theirs.grad.clone()
    preconditioner.step()
    ours, theirs = model.embed.weight.grad, hidden.embed.weight.grad
    assert len(preconditioner.factors()) == 8
    torch.testing.assert_close(ours.norm(), theirs.norm())
    assert torch.linalg.cond(ours) < torch.linalg.cond(theirs)


def test_one_flat_vector_follows_adam_and_warns_once():
    ours, theirs = (nn.Parameter(torch.ones(1000)) for _ in range(2))
    optimizers = (
        KFAC([ours]),
        torch.optim.Adam([theirs], 0.01, (KFAC([ours]).recipe.momentum, 0.999)),
    )

    def steps():
        for _ in range(5):
            ours.grad = theirs.grad = 1 + torch.rand(1000)
            for optimizer in optimizers:
                optimizer.step()

    with pytest.warns(match=r"most weights have no block.*\[1000\]") as caught:
        steps()
    assert len(caught) == 1
    torch.testing.assert_close(ours, theirs)
