"""However a loop calls the model, each row counts once."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode
from torch.utils.checkpoint import checkpoint

from kfac_gru import KFAC

from .. import loops
from ..loops import RECIPES, Model, assert_same, loss_of, trained

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def factors_after_a_step(optimizer):
    """Step on a gradient that brings no rows, so that any rows from before show."""
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
    return optimizer.factors()


@pytest.mark.parametrize("recipe", ["default", "natural"])
def test_a_step_by_step_decoder_equals_one_call(recipe):
    def stepwise(model, words):
        state, logits = None, []
        for word in words.split(1, 1):
            y, state = model.gru(model.embed(word), state)
            logits.append(model.head(model.norm(y)))
        loss_of(torch.cat(logits, 1), words).backward()

    assert_same(trained(stepwise, recipe=recipe), trained(recipe=recipe))


@each_recipe
def test_a_shared_encoder_equals_one_call(recipe):
    def twice(model, words):
        loss_of(torch.cat([model(words[:5]), model(words[5:])]), words).backward()

    assert_same(trained(twice, recipe=recipe), trained(recipe=recipe))


def test_state_carried_between_batches():
    state = [None]

    def carry(model, words):
        y, state[0] = model.gru(model.embed(words), state[0])
        loss_of(model.head(model.norm(y)), words).backward()
        state[0].detach_()

    loops.assert_learns(trained(carry, steps=100))


@each_recipe
def test_accumulation_equals_one_large_batch(recipe):
    def accumulate(model, words):
        for part in words.split([2, 3, 7]):
            (loss_of(model(part), part) * len(part) / len(words)).backward()

    assert_same(trained(accumulate, recipe=recipe), trained(recipe=recipe))


def test_other_forward_passes_leave_no_trace():
    def distracted(model, words):
        other = loops.batch(99)
        model(other)
        with torch.no_grad():
            model(other)
        loops.backward(model, words)
        with torch.inference_mode():
            model.eval()(other)
        model.train()

    assert_same(trained(distracted, sample_rows=16), trained(sample_rows=16), tolerance=0)


@pytest.mark.parametrize("with_backward", [False, True])
def test_no_activations_are_kept(with_backward):
    model = loops.new_model()
    optimizer = KFAC(model)
    gc.disable()
    try:
        x = torch.randn(3, 5, 4).double()
        storage = weakref.ref(x.untyped_storage())
        loss = model.gru(x)[0].sum()
        if with_backward:
            loss.backward()
        else:
            del loss
        del x
        assert storage() is None
    finally:
        gc.enable()
    assert bool(factors_after_a_step(optimizer)) == with_backward


def test_two_backwards_with_a_retained_graph():
    def twice(model, words):
        loss = loss_of(model(words), words) / 2
        loss.backward(retain_graph=True)
        loss.backward()

    assert_same(trained(twice), trained())


@pytest.mark.parametrize("compiled", [False, True])
def test_a_second_backward_brings_no_new_rows_but_a_second_call_does(compiled):
    def call(x):
        return (layer(x) * layer(x + 1)).sum()

    torch._dynamo.reset()
    optimizer = KFAC(layer := nn.Linear(3, 2))
    loss = (torch.compile(call, backend="aot_eager") if compiled else call)(torch.randn(5, 3))
    loss.backward(retain_graph=True)
    loss.backward()
    optimizer.step()
    assert optimizer.state[layer.weight]["status"][1] == 10


@pytest.mark.parametrize("kind", [nn.Linear, nn.GRU])
def test_gradients_that_torch_knows_to_be_zero_have_no_memory_to_read(kind):
    layer, x = kind(3, 4), torch.randn(5, 2, 3)
    optimizer, before = KFAC(layer), copy.deepcopy(layer)
    (layer(x)[0] if kind is nn.GRU else layer(x)).sgn().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    sum(parameter.sgn().sum() for parameter in layer.parameters()).backward()
    optimizer.step()
    assert_same(layer, before, tolerance=0)


def test_gradients_that_are_only_looked_at_add_no_rows():
    def probe(model, words):
        x = model.embed(words)
        logits = model.head(model.norm(model.gru(x)[0]))
        for inputs in (x, list(model.parameters())):
            torch.autograd.grad(logits.square().sum(), inputs, retain_graph=True)
        loss_of(logits, words).backward()

    assert_same(trained(probe), trained(), tolerance=0)


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_penalty_trains_and_leaks_nothing(create_graph):
    inputs = []

    def penalized(model, words):
        x = model.embed(words)
        inputs.append(weakref.ref(x.untyped_storage()))
        loss = loss_of(model.head(model.norm(model.gru(x)[0])), words)
        grads = torch.autograd.grad(loss, [x, *model.gru.parameters()], create_graph=True)
        (loss + 0.01 * sum(g.square().sum() for g in grads)).backward(create_graph=create_graph)

    model = loops.new_model()
    optimizer = KFAC(model)
    loops.assert_learns(loops.run(model, optimizer, range(60), penalized))
    assert all(reference() is None for reference in inputs)


def test_gradients_assigned_from_autograd_grad():
    def by_hand(model, words):
        grads = torch.autograd.grad(loss_of(model(words), words), list(model.parameters()))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.grad = grad

    assert_same(trained(by_hand), trained())


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("gru_ends_segment", [False, True])
def test_activation_checkpointing(reentrant, gru_ends_segment):
    def checkpointed(model, words):
        def head(y):
            return model.head(model.norm(y))

        def segment(x):
            y = model.gru(x)[0]
            return y if gru_ends_segment else head(y)

        out = checkpoint(segment, model.embed(words), use_reentrant=reentrant)
        loss_of(head(out) if gru_ends_segment else out, words).backward()

    assert_same(trained(checkpointed, sample_rows=16), trained(sample_rows=16))


@pytest.mark.parametrize("wrap_first", [False, True])
def test_torch_compile(wrap_first):
    torch._dynamo.reset()
    model = loops.new_model()
    compiled = torch.compile(model, backend="aot_eager")
    with torch.no_grad():
        compiled(loops.batch(0))
    loops.backward(compiled, loops.batch(0))  # Compiled before any hook exists.
    model.zero_grad()
    optimizer = KFAC(compiled if wrap_first else model)
    assert_same(loops.run(compiled, optimizer), trained())
    assert "gru.l0.Rh" in optimizer.factors()


def test_a_transformer_layer_compiles_and_evaluates():
    def trained_layer(wrap):
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).double()
        optimizer, call, x = KFAC(layer, factor_interval=2), wrap(layer), torch.randn(3, 5, 4)
        for _ in range(4):
            (call(x.double()) - 1)[..., 0].square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():  # On a watched step, and so perhaps off torch's fast path.
            return layer.eval()(x.double())

    torch._dynamo.reset()
    compiled = trained_layer(lambda layer: torch.compile(layer, backend="aot_eager"))
    torch.testing.assert_close(compiled, trained_layer(lambda layer: layer), rtol=0, atol=1e-6)


def test_in_place_activations():
    class Activated(Model):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(4, 4)

    def through(relu):
        def backward(model, words):
            y = model.gru(relu(model.inner(relu(model.embed(words)))))[0]
            loss_of(model.head(model.norm(relu(y))), words).backward()

        return backward

    assert_same(trained(through(torch.relu_), Activated), trained(through(torch.relu), Activated))


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_an_interrupted_forward_pass_does_no_harm(error):
    def fail(*_):
        raise error

    def interrupted(model, words):
        with model.head.register_forward_pre_hook(fail), pytest.raises(error):
            model(words)
        loops.backward(model, words)

    assert_same(trained(interrupted), trained(), tolerance=0)
    assert _get_current_function_mode() is None


def test_function_transforms_pass_through():
    model = loops.new_model()
    optimizer = KFAC(model)
    jacobian = torch.func.jacrev(model.head)(torch.randn(8).double())
    torch.testing.assert_close(jacobian, model.head.weight)
    assert factors_after_a_step(optimizer) == {}


def test_a_step_without_statistics_runs_the_stock_model():
    model = loops.new_model()
    stock = type(model.head(torch.randn(8).double()).grad_fn)
    optimizer = KFAC(model, factor_interval=5)
    loops.run(model, optimizer, range(1))
    assert type(model.head(torch.randn(8).double()).grad_fn) is stock
    assert not nn.modules.module._global_forward_hooks


def test_under_the_textbook_rule_a_layer_that_is_never_called_says_so():
    def bypass(model, words):
        state, weights = torch.zeros(1, len(words), 8).double(), [*model.gru.parameters()]
        y = torch.gru(model.embed(words), state, weights, True, 1, 0.0, True, False, True)[0]
        loss_of(model.head(model.norm(y)), words).backward()

    with pytest.warns(match="gru.l0 has a gradient, but no call") as caught:
        trained(bypass, steps=5, recipe="natural")
    assert len(caught) == 1
    loops.assert_learns(trained(bypass, steps=80))


@pytest.mark.parametrize("autocast", [False, True])
def test_in_place_residuals(autocast):
    def train(add):
        def backward(model, words):
            with torch.autocast("cpu", enabled=autocast):
                x = model["embed"](words)
                y = model["gru"](add(x, model["gru"](x)[0]))[0]
                add(y, model["inner"](y)).float().square().mean().backward()

        torch.manual_seed(0)
        layers = {
            "embed": nn.Embedding(7, 4),
            "gru": nn.GRU(4, 4, batch_first=True),
            "inner": nn.Linear(4, 4),
        }
        model = nn.ModuleDict(layers)
        return loops.run(model, KFAC(model), range(3), backward)

    assert_same(train(torch.Tensor.add_), train(lambda a, b: a.clone().add_(b)), 1e-6)


@pytest.mark.parametrize("tasks", [2, 3, 4, 6])
def test_heads_that_take_turns_all_get_fresh_factors(tasks):
    heads = nn.ModuleList(nn.Linear(2, 1) for _ in range(tasks))
    optimizer = KFAC(heads)
    for step in range(200):
        if step == 100:
            before = optimizer.factors()
        heads[step % tasks](torch.randn(4, 2)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert not any(torch.equal(a, optimizer.factors()[name].A) for name, (a, _) in before.items())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_differentiation():
    layer, x, direction = nn.Linear(3, 2), torch.randn(4, 3), torch.randn(4, 3)
    optimizer, dual = KFAC(layer), torch.autograd.forward_ad
    with dual.dual_level():
        tangent = dual.unpack_dual(layer(dual.make_dual(x, direction))).tangent
    torch.testing.assert_close(tangent, direction @ layer.weight.T)
    assert factors_after_a_step(optimizer) == {}


def test_torch_compile_first_meets_a_step_without_statistics():
    torch._dynamo.reset()
    model = loops.new_model()
    optimizer = KFAC(model, factor_interval=5)
    loops.run(model, optimizer, range(1))
    loops.run(torch.compile(model, backend="aot_eager"), optimizer, range(1, 30))
    assert_same(model, trained(factor_interval=5))
