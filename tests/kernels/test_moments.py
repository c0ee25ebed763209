"""The native moments and their torch twins, against the definitions in NumPy."""

import math

import numpy as np
import pytest
import torch

from kfac_gru.kernels import _moments

pytestmark = pytest.mark.native

TOLERANCES = {torch.float32: 1e-5, torch.float64: 1e-13}


def defined(rows, bias, dense, weight, wild):
    results = []
    for own in rows.double().numpy().transpose(1, 0, 2):
        own = np.hstack([own, np.ones((len(own), bias))])
        lengths = np.linalg.norm(own, axis=1)
        positive = sorted(lengths[lengths > 0])
        for place, length in enumerate(lengths) if wild and positive else ():
            median = positive[(len(positive) - 1) // 2]
            own[place] *= median / length if length > wild * median else 1
        square = weight * own.T @ own
        results.append(square if dense else square.diagonal())
    return torch.tensor(np.stack(results))


def draw(seed, dtype):
    """Parts that are views of wider rows, with padding and an outlier among them."""
    random, _ = np.random.default_rng(seed), torch.manual_seed(seed)
    count, width = [1, 7, 129, 300][seed % 4], int(random.choice([1, 15, 16, 33, 64, 65, 150]))
    rows = torch.randn(count, 3, width + 2, dtype=dtype)[..., 1:-1]
    rows[2::3] = 0
    rows[count // 2, 1] *= 1e3
    parts = rows[:, 2:], rows[:, :2].mT.contiguous().mT
    chosen = torch.randperm(count)[: count // 2 + 1] if seed % 3 else None
    joined = torch.cat(parts, 1)
    return parts, chosen, joined if chosen is None else joined[chosen]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("dense", [False, True])
def test_sums_are_the_second_moments(instruction_set, dtype, dense):
    for seed in range(24):
        parts, chosen, rows = draw(seed, dtype)
        bias, wild = seed // 4 % 2, 20.0 if seed % 5 else None
        expected = defined(rows, bias, dense, 1.5 + 2, wild)
        for kernels in (True, False):
            sums = torch.zeros(expected.shape, dtype=dtype)
            for weight in (1.5, 2):
                _moments.add(sums, parts, chosen, weight, wild, kernels)
            for ours, wanted in zip(sums, expected, strict=True):
                assert (ours - wanted).norm() <= TOLERANCES[dtype] * wanted.norm(), seed


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_value_shows_on_the_diagonal_of_its_own_matrix(kernels, bad):
    rows, sums = torch.ones(9, 2, 20), torch.zeros(2, 20, 20)
    rows[4, 1, 17] = bad
    _moments.add(sums, [rows], None, 1.0, 20.0, kernels)
    assert sums[0].eq(9).all()
    assert not sums[1].trace().isfinite()


def test_rows_that_do_not_fit_are_refused():
    for shape in [(5, 2, 4), (5, 1, 5), (5, 1, 2)]:
        with pytest.raises(RuntimeError, match="do not fit a factor"):
            _moments.add(torch.zeros(1, 4, 4), [torch.ones(shape)], None, 1.0, None, True)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("levels", [None, [2.0, 0.0, 4.0]])
def test_blend_moves_each_matrix_at_its_own_rate(instruction_set, kernels, levels):
    torch.manual_seed(0)
    before, sums = torch.randn(2, 3, 5, 5, dtype=torch.float64)
    sums[1], sums[2, 0, 0] = math.nan, math.inf
    first, _, last = (own / 3 / level for own, level in zip(sums, levels or [1] * 3, strict=True))
    last[0, 0] = 0
    average, rates = before.clone(), before.new_tensor([1, 0, 0.25])
    _moments.blend(average, sums, rates, 3.0, levels and before.new_tensor(levels), kernels)
    expected = torch.stack([first, before[1], 0.75 * before[2] + 0.25 * last])
    torch.testing.assert_close(average, expected, rtol=0, atol=1e-14)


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


def test_the_results_do_not_depend_on_the_threads(instruction_set):
    rows = torch.randn(300, 4, 1100, generator=torch.Generator().manual_seed(0))

    def results(threads):
        dense, diagonals, average = (torch.zeros(4, *s) for s in ((300, 300), (1101,), (300, 300)))
        torch.set_num_threads(threads)
        try:
            _moments.add(dense, [rows[..., :300]], None, 1.0, None, True)
            _moments.add(diagonals, [rows], None, 1.0, None, True)
            _moments.blend(average, dense, torch.ones(4) / 3, 7.0, None, True)
            return average, diagonals, _moments.native_norm([rows])
        finally:
            torch.set_num_threads(1)

    torch.testing.assert_close(results(3), results(1), rtol=0, atol=0)
