"""The statistics' kernels and their torch twins, against the definitions in NumPy."""

import ctypes
import math
from types import SimpleNamespace

import numpy as np
import pytest
import scipy.linalg
import torch

from kfac_gru.kernels import _averages, _moments
from kfac_gru.kernels._averages import Fold
from kfac_gru.kernels._moments import Rows
from kfac_gru.kernels._roots import native_roots
from kfac_gru.kernels.cpu import library
from kfac_gru.kernels.cuda import launch

from . import host

pytestmark = pytest.mark.filterwarnings("error:the CUDA kernel")

TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-13}
ON_CPU = [pytest.param(name, marks=pytest.mark.native) for name in library.builds()]
ON_GPU = pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=["twin", *ON_CPU, "CUDA source", "warps", ON_GPU])
def way(request, monkeypatch, build_folder):
    """Choose the code that runs, and return whether kernels do, and on which device."""
    name = request.param
    if name in ("CUDA source", "warps"):
        host.install(monkeypatch, build_folder, lanes=32 if name == "warps" else 1)
        monkeypatch.setattr(launch, "proven", lambda *_: True)
    elif name == "cuda":
        pytest.importorskip("cupy")
    elif name != "twin" and not request.config.getoption("emulator"):
        loaded = library.Library(ctypes.CDLL(str(library.builds()[name])), name)
        monkeypatch.setattr(library, "load", lambda: loaded)
    return SimpleNamespace(
        name=name, kernels=name != "twin", device=name if name == "cuda" else "cpu"
    )


def defined(rows, bias, dense, weight, wild):
    squares, sizes = [], []
    for own in rows.double().numpy().transpose(1, 0, 2):
        own = np.hstack([own, np.ones((len(own), bias))])
        lengths = np.linalg.norm(own, axis=1)
        positive = sorted(lengths[lengths > 0])
        for place, length in enumerate(lengths) if wild and positive else ():
            median = positive[(len(positive) - 1) // 2]
            own[place] *= median / length if length > wild * median else 1
        square = weight * own.T @ own
        squares.append(square if dense else square.diagonal())
        sizes.append(weight * np.abs(own).sum(0))
    return torch.tensor(np.stack(squares)), torch.tensor(np.stack(sizes))


def draw(seed, dtype, widths):
    """Parts that are views of wider rows, with padding and an outlier among them."""
    random, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    count, width = [1, 7, 129, 300][seed % 4], int(random.choice(widths))
    rows = torch.randn(count, 3, width + 2, dtype=dtype)[..., 1:-1]
    rows[2::3] = 0
    rows[count // 2, 1] *= 1e3
    parts = rows[:, 2:], rows[:, :2].mT.contiguous().mT
    chosen = torch.randperm(count)[: count // 2 + 1] if seed % 3 else None
    joined = torch.cat(parts, 1)
    return parts, chosen, joined if chosen is None else joined[chosen]


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_sums_are_the_second_moments(way, dtype):
    is_slow = way.name in ("CUDA source", "warps")
    for seed in (2, 5) if way.name == "warps" else range(24):
        parts, chosen, rows = draw(seed, dtype, [1, 3] if is_slow else [1, 15, 16, 33, 64, 65, 150])
        parts = [part.to(way.device) for part in parts]
        chosen = None if chosen is None else chosen.to(way.device)
        bias, wild = seed // 4 % 2, 20.0 if seed % 5 else None
        expected = [own for dense in (0, 1) for own in defined(rows, bias, dense, 1.5 + 2, wild)]
        found = [torch.zeros(own.shape, dtype=dtype, device=way.device) for own in expected]
        for weight in (1.5, 2):
            factors = [Rows(parts, found[place], wild, found[place + 1]) for place in (0, 2)]
            _moments.add(factors, chosen, weight, way.kernels)
        for stacks in zip(found, expected, strict=True):
            for ours, wanted in zip(*stacks, strict=True):
                assert (ours.cpu() - wanted).norm() <= TOLERANCES[dtype] * wanted.norm(), seed


def test_rows_count_as_zero_only_if_all_their_matrices_are(way):
    rows = torch.zeros(70, 2, 35, device=way.device)
    rows[3, 0, 0], rows[40, 1, 34], rows[69] = 1e-30, -1, 1
    count = rows.new_ones(1, 1)
    _moments.add(
        [Rows([rows.bfloat16()], rows.new_zeros(2, 35), nonzero=count)], None, 2, way.kernels
    )
    assert count == 1 + 2 * 3


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_shows_on_the_diagonal_of_its_own_matrix(way, bad):
    rows, sums = torch.ones(9, 2, 4, device=way.device), torch.zeros(2, 4, 4, device=way.device)
    rows[4, 1, 2] = bad
    _moments.add([Rows([rows], sums, 20.0)], None, 1.0, way.kernels)
    assert sums[0].eq(9).all()
    assert not sums[1].trace().isfinite()


def test_rows_that_do_not_fit_are_refused():
    for shape in [(5, 2, 4), (5, 1, 5), (5, 1, 2)]:
        with pytest.raises(RuntimeError, match="do not fit a factor"):
            _moments.add([Rows([torch.ones(shape)], torch.zeros(1, 4, 4))], None, 1.0, True)


@pytest.mark.parametrize("shape", [(5, 35, 35), (5, 35)])
@pytest.mark.parametrize("is_relative", [False, True])
def test_each_average_moves_as_its_own_trace_and_past_say(way, shape, is_relative):
    before, sums = torch.rand(2, *shape, dtype=torch.float64)
    sums[1], sums[3], before[4] = math.nan, 0, 1000 * before[4]
    level = sums.view(5, -1)[:, :: 36 if len(shape) == 3 else 1].mean(1)
    new = [own / 3 / (size if is_relative else 1) for own, size in zip(sums, level, strict=True)]
    if len(shape) == 3:
        sums[2, 0, 1], new[2][0, 1] = math.inf, 0
    # New, bad, usual, with no gradient, and dwarfed by its past.
    expected = [
        new[0],
        before[1],
        0.75 * before[2] + 0.25 * new[2],
        before[3] * is_relative,
        new[4],
    ]
    sums, average = sums.to(way.device), before.to(way.device, copy=True)
    seen, other = torch.tensor([[False, False, True, True, True], [True] * 5], device=way.device)
    traces = _averages.traces([sums[:2], sums[2:]], way.kernels)
    folds = [Fold(sums, traces, average, seen, 3.0, is_relative, 100.0, other)]
    _averages.blend(folds, 0.75, torch.zeros((), device=way.device), way.kernels)
    assert average.cpu().equal(before)
    assert (seen.tolist(), other.all()) == ([False, False, True, True, True], True)
    _averages.blend(folds, 0.75, 1.0, way.kernels)
    torch.testing.assert_close(average.cpu(), torch.stack(expected), rtol=0, atol=1e-14)
    assert seen.tolist() == [True, False, True, not is_relative, True]
    assert other.tolist() == [True, True, True, False, False]


@pytest.mark.native
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 2e-4)])
def test_native_roots_equal_scipys(instruction_set, dtype, tolerance):
    for size, rank in [(1, 1), (2, 9), (7, 0), (16, 1), (17, 40), (33, 20), (70, 200)]:
        rows = torch.randn(3, rank, size).double() / max(rank, 1) ** 0.5
        rows[1, :, ::3] = 0  # Inputs that never come.
        stack = rows.mT @ rows
        stack[2] = stack[2].diag().diag()
        for unit, power, knee in [(1, 0.5, 2.5), (1e-25, 0.25, None), (1e25, 0.75, None)]:
            damping = torch.tensor([0.01, 0.3, 1]).double() * unit
            roots = native_roots((stack * unit).to(dtype), damping.to(dtype), power, knee)
            assert roots.equal(roots.mT)
            for root, matrix, amount in zip(roots, stack * unit, damping, strict=True):
                values, vectors = scipy.linalg.eigh(
                    (matrix + amount * torch.eye(size).double()).numpy()
                )
                scales = (values * (1 + values / (knee or math.inf))) ** -power
                wanted = torch.tensor(vectors * scales @ vectors.T)
                assert (root - wanted).norm() <= tolerance * wanted.norm(), (size, unit)
    stack[1, 5, 5] = math.nan
    roots = native_roots(stack.to(dtype), torch.ones(3, dtype=dtype), 0.5, None)
    assert roots.isfinite().all((1, 2)).tolist() == [True, False, True]


@pytest.mark.native
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_norm_of_many_tensors(instruction_set, dtype):
    torch.manual_seed(0)
    tensors = [torch.randn(size, dtype=dtype) for size in (1, 17, 2**16, 150_001)]
    expected = np.linalg.norm(torch.cat(tensors).double().numpy())
    assert _moments.native_norm(tensors) == pytest.approx(expected, rel=TOLERANCES[dtype])
    tensors[-1][-1] = math.nan
    assert math.isnan(_moments.native_norm(tensors))
    for other in (tensors[1][::2], tensors[1].half(), tensors[1].to("meta")):
        assert _moments.native_norm([*tensors, other]) is None


@pytest.mark.native
def test_the_results_do_not_depend_on_the_threads(instruction_set):
    rows = torch.randn(300, 4, 1100, generator=torch.Generator().manual_seed(0))

    def results(threads):
        dense, diagonals, average = (torch.zeros(4, *s) for s in ((300, 300), (1101,), (300, 300)))
        torch.set_num_threads(threads)
        try:
            _moments.add([Rows([rows[..., :300]], dense), Rows([rows], diagonals)], None, 1, True)
            traces, seen = _averages.traces([dense], True), torch.ones(4, dtype=torch.bool)
            _averages.blend([Fold(dense, traces, average, seen, 7.0)], 0.5, 1.0, True)
            roots = native_roots(average[:, :60, :60].contiguous(), torch.ones(4), 0.5, None)
            return average, diagonals, roots, _moments.native_norm([rows])
        finally:
            torch.set_num_threads(1)

    torch.testing.assert_close(results(3), results(1), rtol=0, atol=0)
