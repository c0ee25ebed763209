"""Whatever Adam trains, trains."""

import copy
import sys
from itertools import count

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from kfac_gru import KFAC, Preconditioner

from .. import loops
from ..loops import assert_learns, assert_same, complex_model, new_model, run, trained
from ..test_products import handmade


def test_a_lazy_head_gets_its_block_after_its_first_batch():
    model = new_model(dtype=torch.float32)
    model.head = nn.LazyLinear(loops.WORDS)
    optimizer = KFAC(model)
    assert_learns(run(model, optimizer, range(80)))
    assert optimizer.factors()["head"].A.shape == (9, 9)


def test_data_parallel_on_one_device_takes_the_same_steps():
    model = nn.DataParallel(new_model())
    model.device_ids = []  # Where there are GPUs too.
    optimizer = KFAC(model.cpu())
    assert_same(run(model, optimizer, range(5)), trained(steps=5), 0)
    assert "gru.l0.Rh" in optimizer.factors()


def test_a_model_that_lists_its_parameters_in_its_own_way():
    class Own(loops.Model):
        def named_parameters(self):
            return super().named_parameters()

        def parameters(self):
            return (p for _, p in self.named_parameters())

    assert_same(trained(kind=Own, steps=5), trained(steps=5), 0)


@pytest.mark.parametrize("recipe", ["default", "natural"])
def test_complex_parameters_train_and_resume(recipe):
    model = complex_model()
    optimizer = KFAC(model, recipe=recipe)
    twin = copy.deepcopy(run(model, optimizer, range(5)))
    resumed = KFAC(twin, recipe=recipe)
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(run(twin, resumed, range(5, 9)), run(model, optimizer, range(5, 9)), 0)
    assert_learns(run(model, optimizer, range(9, 80)))
    assert ("gru.read.weight" in optimizer.factors()) == (recipe == "default")


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("shape", [(5,), (5, 3)])
def test_a_complex_parameter_steps_as_its_real_pairs(shape, kernels):
    whole = nn.Parameter(torch.randn(shape, dtype=torch.cdouble))
    pairs = nn.Parameter(torch.view_as_real(whole).detach().flatten(-2).clone())
    optimizer = KFAC([whole, pairs], kernels=kernels, weight_decay=0.1)
    for _ in range(5):
        whole.grad = torch.randn_like(whole).conj()
        pairs.grad = torch.view_as_real(whole.grad.resolve_conj()).flatten(-2)
        optimizer.step()
    for use_weights in (optimizer.eval, optimizer.train):
        use_weights()
        torch.testing.assert_close(torch.view_as_real(whole).flatten(-2), pairs)


def test_a_preconditioner_keeps_the_norm_of_a_complex_gradient():
    preconditioner = Preconditioner(model := complex_model())
    loops.backward(model, loops.batch(0))
    before = model.gru.read.weight.grad.clone()
    preconditioner.step()
    torch.testing.assert_close(model.gru.read.weight.grad.norm(), before.norm())
    assert not torch.allclose(model.gru.read.weight.grad, before)


def test_a_marked_parameter_gets_no_decay_of_any_kind():
    marked, plain = new_model(), new_model()
    for parameter in marked.parameters():
        parameter._no_weight_decay = True
    run(marked, KFAC(marked, weight_decay=0.5), range(9))
    assert_same(marked, run(plain, KFAC(plain, shrinkage=0), range(9)), 0)


def test_an_optimizer_with_nothing_to_train_yet():
    model, optimizer = new_model(), KFAC([{"params": []}])
    optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": model.parameters()})
    assert_same(run(model, optimizer, range(5)), trained(steps=5), 1e-12)


@pytest.mark.parametrize("recipe", ["default", "natural"])
def test_each_parameter_counts_its_steps_as_under_adam(recipe):
    def counts(build):
        model = new_model()
        run(model, optimizer := build(model), range(2))
        (resumed := build(model)).load_state_dict(optimizer.state_dict())
        model.head.requires_grad_(False)
        run(model, resumed, range(3))
        return [int(resumed.state[p]["step"]) for p in model.parameters()]

    adams = counts(lambda model: torch.optim.Adam(model.parameters()))
    assert counts(lambda model: KFAC(model, recipe=recipe)) == adams == [5] * 7 + [2] * 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("build", [handmade, complex_model])
def test_a_distributed_checkpoint_loads_with_no_step_first(build, tmp_path):
    old, new = build(), build()
    first, second = KFAC(old), KFAC(new)
    run(old, first, range(9))
    dcp.save(dict(zip("mo", get_state_dict(old, first), strict=True)), checkpoint_id=tmp_path)
    saved = dict(zip("mo", get_state_dict(new, second), strict=True))
    dcp.load(saved, checkpoint_id=tmp_path)
    set_state_dict(new, second, model_state_dict=saved["m"], optim_state_dict=saved["o"])
    assert_same(run(new, second, range(9, 14)), run(old, first, range(9, 14)), 0)


def interrupted(function, place):
    """Press Ctrl-C at the call number ``place`` inside ``function``, and tell if it got so far."""
    calls, tracer = count(1), sys.gettrace()

    def interrupt(frame, *_):
        is_cleanup = frame.f_code.co_flags & 0x20 or frame.f_code.co_name in ("__del__", "<lambda>")
        if not is_cleanup and next(calls) == place:  # Python ignores it in those.
            raise KeyboardInterrupt

    try:
        sys.settrace(interrupt)
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
        torch.set_grad_enabled(True)
    return False


@pytest.mark.parametrize(("build", "before"), [(new_model, 0), (handmade, 0), (new_model, 2)])
def test_the_loop_goes_on_after_ctrl_c_anywhere_in_a_step(build, before):
    for place in count(1, 97):
        optimizer = KFAC(model := build())
        loops.backward(run(model, optimizer, range(before)), loops.batch(0))
        if not interrupted(optimizer.step, place):
            break
        optimizer.zero_grad()
        weights = copy.deepcopy(list(model.parameters()))
        run(model, optimizer, range(2))
        assert not any(map(torch.equal, weights, model.parameters()))
        KFAC(model).load_state_dict(optimizer.state_dict())
        assert not any(own.get("from_gradient") for own in optimizer.state.values())
    assert place > 500


def test_the_diagnostics_of_a_large_model_are_medians_of_like_blocks():
    def numbers(channels):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv1d(channels, channels, 3, groups=channels), nn.Linear(7, 2))
        optimizer = KFAC(model)
        run(model, optimizer, [0], lambda m, _: m(torch.randn(9, channels, 9)).std().backward())
        return optimizer.diagnostics(), model[0], optimizer.state[model[0].weight]

    assert "step_size/0.group3" in numbers(4)[0]
    found, layer, state = numbers(101)
    assert {name.partition("/")[2] for name in found} == {"", "0.group*", "1"}
    now, before = layer.weight.flatten(1), state["previous"].flatten(1)
    sizes = (now - before).norm(dim=1) / now.norm(dim=1).maximum(before.norm(dim=1))
    assert found["step_size/0.group*"] == pytest.approx(sizes.median().item())


def test_the_summary_starts_with_the_share_that_has_curvature():
    model = nn.Sequential(nn.Linear(9, 8), nn.LayerNorm(8), nn.Linear(8, 8).requires_grad_(False))
    run(model, optimizer := KFAC(model), [0], lambda m, _: m(torch.randn(4, 9)).std().backward())
    assert optimizer.summary().startswith("83.3% of 96 trained weights have curvature\n")


@pytest.mark.parametrize(("widths", "lines"), [([3] * 61, 2), (range(1, 62), 1)])
def test_the_summary_of_a_large_model_groups_like_blocks(widths, lines):
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    table = KFAC(model).summary().splitlines()[2:-1]
    assert len(table) == lines
    assert table[0].startswith(f"0.weight (+{120 // lines - 1} more)")
