"""What a step dispatches, and what it never waits for."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kfac_gru import KFAC, _base, _optimizer
from kfac_gru._capture import recorder
from kfac_gru._curvature import roots
from kfac_gru._step import engine, gradients

from .. import loops
from ..loops import NoWaiting


class Operations(TorchDispatchMode):
    """Notes each operation's name, and the size of its largest result."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(str(func))
        result = func(*args, **(kwargs or {}))
        if not func._schema.is_mutable and not func.is_view:
            dense = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
            self.largest = max([self.largest, *(t.numel() for t in dense if not t.is_sparse)])
        return result


def operations_of_step(model, loss, number, **settings):
    optimizer = KFAC(model, **settings)
    for step in range(number + 1):
        loss(step).backward()
        with Operations() as operations:
            optimizer.step()
        optimizer.zero_grad()
    return operations


@pytest.mark.parametrize("waits", [True, False])
def test_an_ordinary_step_dispatches_little_whatever_the_depth(waits, monkeypatch):
    monkeypatch.setattr(gradients, "_is_free_to_read", lambda _: waits)

    def count(layers):
        model = loops.Model(nn.GRU(4, 8, layers, batch_first=True))

        def loss(step):
            return model(loops.batch(step)).square().mean()

        return len(operations_of_step(model, loss, 2, factor_interval=9, inverse_interval=9).names)

    assert count(8) == count(2) <= 40


def test_a_sparse_table_is_touched_only_where_the_batch_is():
    table = nn.Embedding(20_000, 8, sparse=True)

    def loss(step):
        return table(torch.randint(20_000, (16,))).square().mean()

    assert operations_of_step(table, loss, 2, factor_interval=9, inverse_interval=9).largest < 200


def test_the_groups_of_a_depthwise_layer_go_together():
    def count(channels):
        conv = nn.Conv1d(channels, channels, 3, groups=channels)
        operations = operations_of_step(conv, lambda _: conv(torch.randn(2, channels, 9)).std(), 1)
        assert any("eigh" in name for name in operations.names)
        return len(operations.names)

    assert count(4) == count(256)


def forms(layer, rows):
    optimizer = KFAC(layer)
    layer(torch.randn(rows, layer.in_features)).square().mean().backward()
    optimizer.step()
    return " ".join(optimizer.summary().splitlines()[2].split("direct")[1].split())


@pytest.mark.parametrize(
    ("sizes", "rows", "expected"),
    [
        ((128, 128), 4, "129×129 128×128"),
        ((200, 200), 1000, "201×201 200×200"),
        ((200, 200), 300, "201×201, rank 16 200×200, rank 16"),
        ((200, 200), 100, "201×201, rank 8 200×200, no root"),
        ((128, 2000), 64, "129×129 2000 diagonal"),
        ((128, 2049), 64, "129×129 2049 diagonal"),
        ((700, 3), 64, "701 diagonal 3×3"),
    ],
)
def test_a_sides_form_follows_its_cost(sizes, rows, expected):
    assert forms(nn.Linear(*sizes), rows) == expected


def test_roots_that_dwarf_the_layers_work_come_less_often():
    def interval(rows, **settings):
        layer = nn.GRU(160, 160)
        optimizer = KFAC(layer, **settings)
        layer(torch.randn(1, rows, 160))[0].square().mean().backward()
        optimizer.step()
        return optimizer.param_groups[0]["kfac"]["next_roots"]

    assert (interval(2000), interval(8), interval(8, inverse_interval=1)) == (1, 4, 1)


@pytest.mark.parametrize("knee", [None, 1.0])
def test_a_low_rank_root_is_exact_where_the_other_eigenvalues_are_equal(knee):
    vectors = torch.linalg.qr(torch.randn(40, 40).double()).Q
    values = torch.tensor([9e6, 5e6, 2e6, *[0.5] * 37]).double()
    (v,) = roots.low_rank_roots((vectors * values @ vectors.T)[None], values[-1:], 0.5, 8, knee)
    steeper = (values + 1.5) / 2 if knee else 1
    expected = vectors * ((values + 0.5) * steeper).rsqrt() @ vectors.T
    torch.testing.assert_close(torch.eye(40) - v.T @ v, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("recipe", ["default", "natural"])
def test_a_scaled_step_never_waits(recipe, device, monkeypatch):
    monkeypatch.setattr(gradients, "_is_free_to_read", lambda _: False)
    model, scaler = loops.new_model(dtype=torch.float32).to(device), torch.amp.GradScaler(device)
    optimizer = KFAC(model, recipe=recipe, scaler=scaler, factor_interval=1, inverse_interval=9)
    loops.run(model, optimizer, range(1))
    before = loops.snapshot(model, optimizer)
    for factor in (torch.inf, 1):
        loops.assert_identical(loops.snapshot(model, optimizer), before)
        scaler.scale(model(loops.batch(1).to(device)).square().mean() * factor).backward()
        with NoWaiting():
            scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert not torch.equal(model.head.bias, before[8])
    assert "skipped: 0" in optimizer.summary()


def test_a_step_under_capture_reads_nothing_and_keeps_its_addresses(monkeypatch):
    """As far as a CPU can show it: what a graph would replay stays valid after eager steps."""
    model = loops.new_model()
    optimizer = KFAC(model, capturable=True)
    loops.run(model, optimizer, range(2))

    def addresses():
        stepper = optimizer._engine.workspace["stepper"]
        kept = [optimizer.state[p]["momentum"] for p in model.parameters()]
        kept += [side.roots for block in optimizer._engine.blocks for side in block.sides]
        return stepper, [t.data_ptr() for t in kept]

    before, factors = addresses(), optimizer.factors()
    with monkeypatch.context() as patch:
        patch.setattr(gradients, "_is_free_to_read", lambda _: False)
        for module in (engine, _base, _optimizer, recorder):
            patch.setattr(module, "in_graph_capture", lambda: True)
        loops.backward(model, loops.batch(2))
        with NoWaiting():
            optimizer.step()
        with pytest.raises(RuntimeError, match="capturable=True"):
            KFAC(model).step()
    loops.assert_identical(optimizer.factors(), factors)
    loops.run(model, optimizer, range(3, 4))
    assert addresses() == before
    assert not torch.equal(optimizer.factors()["head"].A, factors["head"].A)


@pytest.mark.gpu
def test_replays_of_a_cuda_graph_equal_eager_steps():
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2)).cuda()
    twin, x = copy.deepcopy(model), torch.randn(32, 8, device="cuda")
    rate, rare = torch.tensor(0.01, device="cuda"), {"factor_interval": 99, "inverse_interval": 99}
    ours, eager = (KFAC(m, rate, capturable=True, **rare) for m in (model, twin))

    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        for _ in range(3):
            step(model, ours), step(twin, eager)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(model, ours)
    for _ in range(5):
        rate.mul_(0.9)
        graph.replay(), step(twin, eager)
    loops.assert_same(model, twin, 1e-5)
