"""The planned products against NumPy's, in double precision."""

import numpy as np
import pytest
import torch

from kfac_gru.kernels._products import planned

pytestmark = pytest.mark.native


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 1), (3, 17, 17, 5), (2, 200, 300, 530), (40, 1, 6, 6)])
@pytest.mark.parametrize("contiguous", [True, False])
def test_each_run_multiplies_what_the_stacks_hold_then(sizes, dtype, contiguous):
    count, rows, depth, columns = sizes
    a, b = (
        torch.empty(count, rows, depth, dtype=dtype),
        torch.empty(count, columns, depth).to(dtype).mT,
    )
    b, out = b.contiguous() if contiguous else b, torch.empty(count, rows, columns, dtype=dtype)
    run = planned(a, b, out)
    for _ in range(2):
        expected = np.matmul(a.normal_().double().numpy(), b.normal_().double().numpy())
        run()
        np.testing.assert_allclose(out.numpy(), expected, 0, 4 * depth * torch.finfo(dtype).eps)


def test_stacks_that_do_not_fit_are_refused():
    with pytest.raises(RuntimeError):
        planned(torch.ones(2, 3, 4), torch.ones(2, 5, 6), torch.ones(2, 3, 6))()
