"""`optimizer.eval()` and `optimizer.train()`."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_gru import KFAC

from . import loops
from .kinds import LAYERS, builder
from .loops import assert_identical, assert_same, new_model, run, snapshot, trained


@pytest.mark.parametrize("kernels", [True, False])
def test_the_mean_is_near_the_solver_s_answer_where_the_weights_jitter(kernels):
    x = torch.randn(1000 * 16, 6) @ (torch.eye(6) + 0.3 * torch.randn(6, 6))
    y, model = x @ torch.randn(6, 2) / 2 + torch.randn(len(x), 2), nn.Linear(6, 2, bias=False)
    optimizer, best = KFAC(model, kernels=kernels), torch.linalg.lstsq(x, y).solution
    for rows, targets in zip(x.split(16), y.split(16), strict=True):
        optimizer.zero_grad()
        F.mse_loss(model(rows), targets).backward()
        optimizer.step()
    jittering = F.mse_loss(model(x), x @ best)
    optimizer.eval()
    assert F.mse_loss(model(x), x @ best) < min(0.005, jittering / 3)


def test_a_parameter_with_no_block_gets_the_polynomial_mean_of_its_path():
    model = new_model()
    optimizer = KFAC(model)
    path = torch.stack([run(model, optimizer, [s]).norm.weight.detach().clone() for s in range(19)])
    path = torch.cat([torch.ones_like(path[:1]), path])
    run(model, optimizer, [19])
    weights = torch.stack([torch.arange(t, t + 5.0).double().prod() for t in range(1, 21)])
    optimizer.eval()
    torch.testing.assert_close(model.norm.weight, weights @ path / weights.sum())


@pytest.mark.parametrize("layer", LAYERS)
def test_a_look_at_the_mean_changes_nothing(layer):
    model = new_model(builder(layer))
    optimizer = KFAC(model)
    torch.manual_seed(1)
    before = snapshot(run(model, optimizer, range(6)), optimizer)
    optimizer.eval()
    averaged = copy.deepcopy(model.state_dict())
    assert not all(map(torch.equal, averaged.values(), before))
    optimizer.eval()
    assert_identical(model.state_dict(), averaged)
    for _ in range(2):
        optimizer.train()
        assert_identical(snapshot(model, optimizer), before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_weights_come_back_bit_for_bit(dtype):
    model = new_model(dtype=dtype)
    optimizer = KFAC(model)
    before = copy.deepcopy(run(model, optimizer, range(8)))
    optimizer.eval()
    optimizer.train()
    assert_same(model, before, 0)


def test_a_step_on_the_mean_is_an_error_that_changes_nothing():
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(5))
    optimizer.eval()
    with pytest.raises(RuntimeError, match=r"call optimizer\.train\(\)"):
        run(model, optimizer, [99])
    optimizer.zero_grad()
    optimizer.train()
    assert_same(run(model, optimizer, range(5, 30)), trained(), 0)


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_checkpoint_of_either_mode_resumes_exactly(mode):
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(9))
    getattr(optimizer, mode)()
    resumed = KFAC(twin := new_model(seed=1))
    resumed.eval()
    twin.load_state_dict(model.state_dict())
    resumed.load_state_dict(optimizer.state_dict())
    resumed.train()
    assert_same(run(twin, resumed, range(9, 30)), trained(), 0)


def test_what_was_never_stepped_or_is_pruned_stays():
    model = new_model()
    model.gru.bias_hh_l0.requires_grad_(False)
    optimizer, start = KFAC(model), copy.deepcopy(model)
    optimizer.eval()
    assert_same(model, start, 0)
    optimizer.train()
    run(model, optimizer, range(9), lambda m, words: loops.backward(m, words.clamp(min=1)))
    model.head.weight.data[0] = 0
    optimizer.eval()
    assert model.embed.weight[0].equal(start.embed.weight[0])
    assert model.gru.bias_hh_l0.equal(start.gru.bias_hh_l0)
    assert not model.head.weight[0].any()


def test_the_textbook_rule_has_no_mean():
    model = new_model()
    optimizer = KFAC(model, recipe="natural")
    before = copy.deepcopy(run(model, optimizer, range(5)))
    optimizer.eval()
    assert_same(model, before, 0)


def copy_into_data(model, source):
    for ours, theirs in zip(model.parameters(), source.parameters(), strict=True):
        ours.data.copy_(theirs)


def load(model, source):
    model.load_state_dict(source.state_dict())


def rebind(model, source):
    nn.utils.vector_to_parameters(
        nn.utils.parameters_to_vector(source.parameters()).detach(), model.parameters()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", ["eval", "train"])
@pytest.mark.parametrize("way", [load, copy_into_data, rebind])
def test_loaded_weights_stay_in_both_modes(way, mode, dtype):
    model, best = new_model(dtype=dtype), new_model(seed=1, dtype=dtype)
    optimizer = KFAC(model)
    run(model, optimizer, range(9))
    getattr(optimizer, mode)()
    way(model, best)
    optimizer.load_state_dict(optimizer.state_dict())
    for change in optimizer.eval, optimizer.train, optimizer.eval:
        change()
        assert_same(model, best, 0)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("way", [load, copy_into_data])
def test_after_a_load_the_mean_and_the_steps_owe_nothing_to_the_old_weights(way, kernels):
    model, other = new_model(), new_model(seed=1)
    optimizer = KFAC(model, lr=1e-4, kernels=kernels)
    run(model, optimizer, range(30))
    way(model, other)
    run(model, optimizer, range(30, 40))
    last = copy.deepcopy(model)
    assert_same(last, other, 0.01)
    optimizer.eval()
    assert_same(model, other, 0.01)
    assert not any(map(torch.equal, model.parameters(), last.parameters()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_with_no_edit_every_entry_has_a_mean(dtype):
    model = new_model(lambda: loops.Model(width=300), dtype)
    optimizer = KFAC(model)
    last = copy.deepcopy(run(model, optimizer, range(9))).double()
    model.double()
    optimizer.eval()
    for ours, theirs in zip(model.parameters(), last.parameters(), strict=True):
        assert (ours != theirs).any(-1).all()
        assert (ours == theirs).double().mean() < 0.01


def test_an_edit_ends_only_the_means_that_it_changes():
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(9))
    optimizer.eval()
    expected = copy.deepcopy(model)
    optimizer.train()
    load(model, copy.deepcopy(model))
    for own in model, expected:
        own.head.weight.data[1] = 7
    optimizer.eval()
    assert_same(model, expected, 0)


def test_a_frozen_layer_stays_as_the_others_have_learnt_it():
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(9)).gru.requires_grad_(False)
    last = copy.deepcopy(run(model, optimizer, range(9, 12)))
    optimizer.eval()
    assert_same(model.gru, last.gru, 0)
    assert not model.head.weight.equal(last.head.weight)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_bias_at_a_rate_of_zero_gets_no_look_ahead(kernels):
    model = new_model()
    others = [p for p in model.parameters() if p is not model.head.bias]
    optimizer = KFAC([{"params": others}, {"params": [model.head.bias]}], kernels=kernels)
    before = run(model, optimizer, range(9)).head.bias.detach().clone()
    optimizer.param_groups[1]["lr"] = 0.0
    assert run(model, optimizer, range(9, 14)).head.bias.equal(before)


def test_diagnostics_are_the_same_in_both_modes():
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(9))
    before = optimizer.diagnostics()
    optimizer.eval()
    assert optimizer.diagnostics() == before


@pytest.mark.parametrize("kernels", [True, False])
def test_the_mean_keeps_to_a_clamp(kernels):
    model = new_model()
    optimizer = KFAC(model, kernels=kernels)
    for step in range(20):
        run(model, optimizer, [step])
        with torch.no_grad():
            model.norm.weight.clamp_(max=1)
    last = copy.deepcopy(model)
    optimizer.eval()
    assert model.norm.weight.max() <= 1
    assert not model.head.weight.equal(last.head.weight)


def test_a_block_that_changes_during_a_look_loses_no_weights():
    model = new_model()
    optimizer, weight = KFAC(model), model.head.weight
    last = run(model, optimizer, range(9)).head.weight.detach().clone()
    optimizer.eval()
    nn.utils.parametrize.register_parametrization(model.head, "weight", nn.Identity())
    optimizer.zero_grad()
    optimizer.train()
    assert weight.equal(last)


def test_a_look_under_inference_mode_leaves_a_state_that_trains():
    model = new_model(dtype=torch.float32)
    optimizer = KFAC(model)
    run(model, optimizer, range(3)).double()
    optimizer.state[model.head.weight]["A"] = optimizer.state[model.head.weight]["A"].clone()
    with torch.inference_mode():
        optimizer.eval()
    optimizer.train()
    loops.assert_learns(run(model, optimizer, range(3, 100)))


def test_a_table_of_zeros_resumes_exactly():
    model = new_model()
    nn.init.zeros_(model.embed.weight)
    optimizer = KFAC(model)

    def backward(own, words):
        loops.backward(own, words[:1, :3])

    resumed = KFAC(twin := copy.deepcopy(run(model, optimizer, range(6), backward)))
    resumed.load_state_dict(optimizer.state_dict())
    pairs = (twin, resumed), (model, optimizer)
    assert_same(*(run(*pair, range(6, 14), backward) for pair in pairs), 0)


@pytest.mark.parametrize("outputs", [3, 4])
def test_the_training_weights_outlive_a_new_plan(outputs):
    """A transposed block loses its bias, and so its state, while the model holds the means."""

    class Turned(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.bias = map(
                nn.Parameter, (torch.randn(4, outputs), torch.ones(outputs))
            )

        def forward(self, x):
            return torch.addmm(self.bias, x, self.weight)

    model = Turned()
    optimizer = KFAC(model, params=[{"params": [p]} for p in model.parameters()])
    for _ in range(20):
        model(torch.randn(8, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    trained = copy.deepcopy(model.state_dict())
    optimizer.eval()
    assert not model.weight.equal(trained["weight"])
    optimizer.param_groups.pop()
    optimizer.train()
    loops.assert_identical(model.state_dict(), trained)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("sparse", [False, True])
def test_weight_decay_on_idle_rows_does_not_end_their_means(sparse, kernels):
    def mean_of(decay):
        torch.manual_seed(0)
        table = nn.Embedding(2, 4, sparse=sparse)
        optimizer = KFAC(table, weight_decay=decay, kernels=kernels)
        for step in range(40):
            (table(torch.tensor([step % 2])) * torch.randn(4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        optimizer.eval()
        return table

    assert_same(mean_of(1e-4), mean_of(0), 1e-3)
