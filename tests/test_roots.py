import pytest
import scipy.linalg
import torch

from kfac_gru._curvature.roots import inverse_roots

from .cases import assert_near

METHODS = [("cholesky", 1), *((m, p) for m in ("eigh", "products") for p in (0.25, 0.5, 0.75, 1))]


@pytest.mark.parametrize(("method", "power"), METHODS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 5e-3)])
@pytest.mark.parametrize("rank", [0, 1, 20, 200])
@pytest.mark.parametrize("knee", [None, 3])
def test_roots_equal_scipys(device, method, power, dtype, tolerance, rank, knee):
    rows = torch.randn(2, rank, 48).double() / max(rank, 1) ** 0.5
    stack, damping = rows.mT @ rows, torch.tensor([0.01, 0.3]).double()
    roots = inverse_roots(stack.to(device, dtype), damping.to(device, dtype), power, method, knee)
    assert torch.equal(roots, roots.mT)
    for root, matrix, amount in zip(roots, stack, damping, strict=True):
        damped = (matrix + amount * torch.eye(48).double()).numpy()
        damped = damped + damped @ damped / knee if knee else damped
        expected = scipy.linalg.fractional_matrix_power(damped, -power).real
        assert_near(root, torch.from_numpy(expected), tolerance)
