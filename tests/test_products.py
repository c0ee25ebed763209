"""Blocks that are found by the operation, on generated cells, against autograd."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from kfac_gru import KFAC, Preconditioner
from kfac_gru._capture import override
from kfac_gru._curvature.site import Site

from . import loops
from .cases import assert_near
from .loops import assert_same, new_model, run

N = 6
# For each way to come by a matrix: the parameters' shapes, and the matrix [N, N] or [2, N/2, N/2].
MATRICES = {
    "plain": ([(N, N)], lambda w: w),
    "turned": ([(N, N)], lambda w: w.t()),
    "rows": ([(3 * N, N)], lambda w: w[N : 2 * N]),
    "strided": ([(N, 2 * N)], lambda w: w[:, 1::2]),
    "chunk": ([(N, 2 * N)], lambda w: w.chunk(2, 1)[1].T),
    "selected": ([(3, N, N)], lambda w: w[1]),
    "unbound": ([(2, N, N)], lambda w: w.unbind()[0]),
    "joined": ([(2, N), (N - 2, N)], lambda u, v: torch.cat([u, v])),
    "side by side": ([(N, 2), (N - 2, N)], lambda u, v: torch.cat([u, v.T], 1)),
    "flattened": ([(2, N // 2, N)], lambda w: w.flatten(0, 1)),
    "summed": ([(N, N), (N, N)], lambda u, v: u + v.T),
}
HEADS = {
    "heads": ([(2, 3, 3)], lambda w: w),
    "heads last": ([(3, 3, 2)], lambda w: w.permute(2, 0, 1)),
    "heads in rows": ([(6, 3)], lambda w: w.view(2, 3, 3)),
    "stacked": ([(3, 3), (3, 3)], lambda u, v: torch.stack([u, v])),
}
PRODUCTS = [
    lambda h, w: F.linear(h, w),
    lambda h, w: h @ w,
    lambda h, w: torch.matmul(w, h.unsqueeze(2)).squeeze(2),
    lambda h, w: torch.mm(w, mat2=h.T).T,
    lambda h, w: torch.addmm(h, h, w, alpha=0.5),
    lambda h, w: torch.bmm(h.unsqueeze(1), w.expand(len(h), -1, -1)).squeeze(1),
    lambda h, w: torch.stack([row @ w for row in h]),
    lambda h, w: torch.einsum("...i,oi", h, w),
    lambda h, w: torch.einsum("bi,io,b->bo", [h, w, h.sum(1)]),
]
HEAD_PRODUCTS = [
    lambda h, w: torch.einsum("bki,koi->bko", h, w),
    lambda h, w: torch.bmm(h.transpose(0, 1), w).transpose(0, 1),
    lambda h, w: torch.baddbmm(h.permute(1, 2, 0), w, h.permute(1, 2, 0)).permute(2, 0, 1),
    lambda h, w: (h.unsqueeze(2) @ w).squeeze(2),
]


class Generated(nn.Module):
    """``h = tanh(x + three products of h)``, each drawn from the lists above."""

    def __init__(self, seed):
        super().__init__()
        rng, self.terms, self.weights = random.Random(seed), [], nn.ModuleList()
        for _ in range(3):
            by_heads = rng.random() < 0.35
            shapes, make = rng.choice(list((HEADS if by_heads else MATRICES).values()))
            product = rng.choice(HEAD_PRODUCTS if by_heads else PRODUCTS)
            self.terms.append((make, product, by_heads, rng.random() < 0.5))
            self.weights.append(nn.ParameterList(torch.randn(s).double() / 3 for s in shapes))

    def forward(self, xs):
        once = [make(*own) for (make, *_), own in zip(self.terms, self.weights, strict=True)]
        h, ys = xs[0], []
        for total in xs:
            for (make, product, by_heads, each), own, w in zip(
                self.terms, self.weights, once, strict=True
            ):
                seen = h.unflatten(1, (2, 3)) if by_heads else h
                total = total + product(seen, make(*own) if each else w).flatten(1)
            ys.append(h := total.tanh())
        return torch.stack(ys)


@pytest.fixture
def products(monkeypatch):
    """For each weight, ``Σ g aᵀ`` over the rows that its site is given."""
    sums, add = {}, Site.add

    def spy(site, rows, *args, **kwargs):
        joined = {k: torch.cat(v, 1) if isinstance(v, tuple) else v for k, v in rows.items()}
        keys = {factor: key for key, factor in site.factors.items()}
        for block in (block for block in site.blocks if block.kind != "embedding"):
            a, g = (
                joined[keys[s.factor]][:, list(s.index)] for s in (block.inputs, block.gradients)
            )
            own = block.arrangement.restore(torch.einsum("nko,nki->koi", g, a), block.weight)
            sums[block.weight] = sums.get(block.weight, 0) + own
        add(site, rows, *args, **kwargs)

    monkeypatch.setattr(Site, "add", spy)
    return sums


@pytest.mark.parametrize("seed", range(40))
def test_rows_multiply_out_to_autograds_gradient(seed, products):
    model, x = Generated(seed), torch.randn(3, 4, N).double()
    optimizer = KFAC(model)
    model(x).square().sum().backward()
    for parameter in model.parameters():
        assert_near(products[parameter], parameter.grad, 1e-12)
    optimizer.step()
    assert "Adam-style" not in optimizer.summary()


@pytest.mark.parametrize("seed", range(6))
def test_the_native_step_of_a_found_block_equals_its_twin(seed):
    model, x = Generated(seed), torch.randn(3, 4, N).double()
    twin = copy.deepcopy(model)
    for own, kernels in ((model, True), (twin, False)):
        optimizer = KFAC(own, kernels=kernels)
        run(own, optimizer, range(4), lambda m, _: m(x).square().sum().backward())
    assert_same(model, twin, 1e-10)


class Cell(nn.Module):
    """A plain recurrence, with layers or with matrices that are their weights, turned."""

    def __init__(self, own=True):
        super().__init__()
        layers = nn.ModuleList([nn.Linear(4, 8, False), nn.Linear(8, 8, False)])
        turned = (layer.weight.detach().T.contiguous() for layer in layers)
        self.maps = nn.ParameterList(turned) if own else layers

    def use(self, place, x):
        return (
            x @ self.maps[place] if isinstance(self.maps, nn.ParameterList) else self.maps[place](x)
        )

    def forward(self, xs):
        h = xs.new_zeros(len(xs), 8)
        return torch.stack(
            [h := (self.use(0, x) + self.use(1, h)).tanh() for x in xs.unbind(1)], 1
        ), h


def handmade(own=True):
    return new_model(lambda: loops.Model(Cell(own)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("build", [KFAC, lambda model: KFAC(model.parameters())])
def test_own_matrices_take_the_steps_of_layers(build):
    model, twin = handmade(), handmade(own=False)
    run(model, build(model))
    run(twin, KFAC(twin))
    for matrix, layer in zip(model.gru.maps, twin.gru.maps, strict=True):
        assert_near(matrix.T, layer.weight, 1e-8)


def test_a_preconditioner_finds_them_too():
    model, twin = handmade(), handmade(own=False)
    for own in (model, twin):
        preconditioner = Preconditioner(own)
        loops.backward(own, loops.batch(0))
        preconditioner.step()
    assert_near(model.gru.maps[0].grad.T, twin.gru.maps[0].weight.grad, 1e-10)


def test_a_step_with_no_statistics_leaves_the_cell_alone():
    model = handmade()
    optimizer = KFAC(model, factor_interval=5)
    run(model, optimizer, range(2))
    assert not any(override.handlers(module) for module in model.modules())


class Dropped(nn.Module):
    """Weight drop, with the parameter outside the layer."""

    def __init__(self, drop=lambda w: F.dropout(w, 0.2)):
        super().__init__()
        self.rnn, self.drop = nn.LSTM(4, 8, batch_first=True), drop
        self.raw = self.rnn.weight_hh_l0
        del self.rnn.weight_hh_l0

    def forward(self, x):
        self.rnn.weight_hh_l0 = self.drop(self.raw)
        return self.rnn(x)


class Wired(Cell):
    """Holds layers, but uses only their weights."""

    def __init__(self):
        super().__init__(own=False)

    def use(self, place, x):
        weight = self.maps[place].weight
        return F.linear(
            x, weight * (torch.arange(weight.numel(), device=x.device).view_as(weight) % 5 > 0)
        )


def parametrized(how):
    def build():
        model = loops.Model()
        for module, name in ((model.gru, "weight_hh_l0"), (model.head, "weight")):
            how(module, name)
        return model

    return build


def seeded(model, words):
    torch.manual_seed(int(words.sum()))
    loops.backward(model, words)


MODELS = {
    "own matrices": lambda: loops.Model(Cell()),
    "weight drop": lambda: loops.Model(Dropped()),
    "wired": lambda: loops.Model(Wired()),
    "weight norm": parametrized(parametrizations.weight_norm),
    "old weight norm": parametrized(nn.utils.weight_norm),
    "spectral norm": parametrized(parametrizations.spectral_norm),
    "orthogonal": parametrized(parametrizations.orthogonal),
}


@pytest.mark.filterwarnings("error::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_a_computed_weight_gets_curvature_and_resumes(name, kernels):
    model, twin = new_model(MODELS[name]), new_model(MODELS[name])
    optimizer = KFAC(model, kernels=kernels)
    run(model, optimizer, range(4), seeded)
    lines = optimizer.summary().splitlines()
    matrices = [line for line in lines[1:-1] if "×" in line.split()[1] and "×1 " not in line]
    assert not [line for line in matrices if "Adam-style" in line or "no rows" in line]
    twin.load_state_dict(model.state_dict())
    resumed = KFAC(twin, kernels=kernels)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    assert_same(
        run(twin, resumed, range(4, 9), seeded), run(model, optimizer, range(4, 9), seeded), 0
    )


@pytest.mark.parametrize("kernels", [True, False])
def test_a_recurrent_weight_that_is_computed_gets_its_layers_rows(kernels, products):
    model = new_model(lambda: loops.Model(Dropped(torch.neg)))
    optimizer = KFAC(model, kernels=kernels)
    loops.backward(model, loops.batch(0))
    assert_near(-products[model.gru.raw], model.gru.raw.grad, 1e-10)
    optimizer.step()
    assert "gru.raw.Rf" in optimizer.factors()


@pytest.mark.parametrize("reentrant", [False, True])
def test_products_inside_a_checkpoint(reentrant):
    class Saving(Cell):
        def forward(self, xs):
            return checkpoint(super().forward, xs, use_reentrant=False)

    class Around(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = Cell()

        def forward(self, xs):
            return checkpoint(self.cell, xs, use_reentrant=True)

    model, plain = new_model(lambda: loops.Model(Around() if reentrant else Saving())), handmade()
    optimizers = KFAC(model, 0.0), KFAC(plain, 0.0)
    for own, optimizer in zip((model, plain), optimizers, strict=True):
        run(own, optimizer, range(2))
    ours, theirs = (list(optimizer.factors().values()) for optimizer in optimizers)
    torch.testing.assert_close(ours, theirs)


class Scriptable(nn.Module):
    def __init__(self):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(4, 8))

    def forward(self, x):
        return (x @ self.matrix).tanh(), x


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_scripted_part_takes_its_curvature_from_the_gradient():
    model = new_model(lambda: loops.Model(torch.jit.script(Scriptable())))
    optimizer = KFAC(model)
    with warnings.catch_warnings(action="error"):
        run(model, optimizer, range(5))
    assert from_gradient(optimizer) == ["gru.matrix"]


def from_gradient(optimizer):
    return [line.split()[0] for line in optimizer.summary().splitlines() if " gradient " in line]


def test_so_does_a_matrix_that_multiplies_nothing():
    class Placed(loops.Model):
        def __init__(self):
            super().__init__()
            self.places = nn.Parameter(torch.zeros(5, 4))

        def forward(self, words):
            return self.head(self.norm(self.gru(self.embed(words) + self.places)[0]))

    model = new_model(Placed)
    optimizer = KFAC(model)
    with warnings.catch_warnings(action="error"):
        run(model, optimizer, range(3))
    assert from_gradient(optimizer) == ["places"]


class Using(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.layer = use, nn.Linear(8, 8)
        self.first, self.second = (nn.Parameter(torch.randn(4, 8)) for _ in range(2))

    def forward(self, x):
        return self.layer(self.use(self, x))


UNSERVED = {
    "repeated for each example": lambda m, x: (m.first.expand(4, -1, -1) * 0.3) @ x.mT @ x,
    "joined to the input": lambda m, x: torch.cat([m.first.expand(4, -1, -1), x], 1) @ x.mT @ x,
    "complex": lambda m, x: ((x.mT + 0j)[..., :4] @ (m.first + 1j * m.second)).real,
    "under torch.func": lambda m, x: torch.func.grad(lambda z: (z @ m.first.T).tanh().sum())(x),
}


@pytest.mark.parametrize("use", UNSERVED.values(), ids=UNSERVED)
def test_a_product_that_has_no_rows_of_its_own_leaves_the_weight_to_its_gradient(use):
    model, x = Using(use), torch.randn(4, 5, 8)
    optimizer, before = KFAC(model), model.first.detach().clone()
    run(model, optimizer, range(2), lambda m, _: m(x).square().mean().backward())
    assert from_gradient(optimizer)[0] == "first"
    assert model.first.ne(before).all()


def test_a_model_that_torch_fx_has_traced():
    model = torch.fx.symbolic_trace(Using(lambda m, x: x @ m.first.T @ m.second))
    optimizer = KFAC(model)
    run(model, optimizer, range(1), lambda m, _: m(torch.randn(5, 8)).sum().backward())
    assert optimizer.factors().keys() == {"layer", "first", "second"}


def test_the_summary_says_why_a_layer_is_not_on_the_kernels():
    model = new_model(dtype=torch.float32)
    optimizer = KFAC(model)
    assert "not on the kernels" not in optimizer.summary()
    with torch.no_grad():
        model(loops.batch(0)[:1, :1])
    assert "gru is not on the kernels: torch is as fast" in optimizer.summary()
    assert "kernels: kernels=False" in KFAC(new_model(), kernels=False).summary()
    assert "not on the kernels" not in KFAC(new_model(dtype=torch.bfloat16)).summary()
