"""`Logit` with bounds that are infinite, and that differ by column."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

from hk_ode import Logit

pytestmark = pytest.mark.unoptimized

LOW, HIGH = np.array([1, -np.inf, -np.inf, -1]), np.array([np.inf, 2, np.inf, 3])
X = np.array([[1.5, 0.5, -2, 0], [40, -30, 100, 2.9]], np.float32)


def compiled(fn):
    return jax.jit(lambda *args: hk.transform(fn).apply({}, None, *args))


log_prob = compiled(lambda x, low, high: Logit(low, high).log_prob(x))


def test_each_kind_of_column_has_its_closed_form():
    exact = (
        stats.lognorm.logpdf(X[:, 0] - 1, 1)
        + stats.lognorm.logpdf(2 - X[:, 1], 1)
        + stats.norm.logpdf(X[:, 2])
        + stats.johnsonsb.logpdf(X[:, 3], 0, 1, -1, 4)
    )
    assert_allclose(log_prob(X, LOW, HIGH), exact, rtol=1e-5)


def test_the_reverse_undoes_the_map_and_its_log_determinant():
    def there_and_back(x):
        return Logit(LOW, HIGH)(*Logit(LOW, HIGH)(x, jnp.zeros(2)), reverse=True)

    x, change = compiled(there_and_back)(X)
    assert_allclose(x, X, rtol=1e-5, atol=1e-6)
    assert_allclose(change, 0, atol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_infinite_bounds_leave_gradients_finite(reverse):
    def total(*args):
        return sum(map(jnp.sum, Logit(*args[1:]).transform(args[0], reverse=reverse)))

    gradients = jax.grad(compiled(total), (0, 1, 2))(X, LOW, HIGH)
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    assert_array_equal(gradients[0][:, 2], 1)


def test_a_half_line_holds_its_face_and_nothing_beyond():
    x = np.array([[0], [1], [-1e-3], [np.inf]], np.float32)
    result = compiled(lambda x: Logit(0, None).log_prob(x))(x)
    assert -np.inf < result[0] < result[1]
    assert_array_equal(result[2:], -np.inf)


@pytest.mark.parametrize("bounds", [(np.inf, np.inf), (0, -np.inf), (np.nan, 1), ([0, 2], 1)])
def test_bounds_that_enclose_nothing_are_refused(bounds):
    with pytest.raises(ValueError, match="low < high"):
        hk.transform(lambda: Logit(*bounds)).apply({}, None)
