"""The inverse of one matrix per lane."""

import jax
import numpy as np
import pytest

from hk_ode._jax.matrices import inverse


@pytest.mark.parametrize("size", [1, 5, 13])
def test_an_inverse_needs_neither_a_nonzero_diagonal_nor_rows_of_one_scale(size, x64):
    rng = np.random.default_rng(0)
    plain = rng.normal(size=(20, size, size)) * (1 - np.eye(size) * (size > 1))
    scales = 10.0 ** rng.uniform(-12, 12, (20, size, 1))
    matrices = scales * plain
    matrices[0, :, -1], matrices[1, 0, 0] = 0, np.nan
    found = np.asarray(jax.jit(inverse)(matrices)) * scales.swapaxes(1, 2)
    assert not np.isfinite(found[:2]).all((1, 2)).any()
    np.testing.assert_allclose(found[2:], np.linalg.inv(plain[2:]), rtol=1e-8, atol=1e-10)
