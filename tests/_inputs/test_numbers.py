"""Integers do not overflow when they are converted to floats."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import CNF, Euler, Jumps, Logit, ODEfunc, Standardize, odeint

pytestmark = pytest.mark.unoptimized
WIDE = 8_000_000_000


@pytest.mark.parametrize(
    "y0",
    [np.array([WIDE]), WIDE, np.int64(-WIDE), np.uint64([2**63 + 2**60]), 10**30, np.uint32(4e9)],
    ids=repr,
)
def test_a_wide_integer_state(y0):
    assert_allclose(odeint(lambda y, t: -y, y0, [0])[0], np.asarray(y0, float), rtol=1e-7)


@pytest.mark.parametrize(
    "func", [lambda y, t: np.array([WIDE, 0]), lambda y, t: [WIDE, y[1]], lambda y, t: [WIDE, 0]]
)
def test_a_wide_integer_derivative(func):
    assert_array_equal(odeint(func, np.zeros(2), [0, 1], solver=Euler(1))[1], [8e9, 0])


@pytest.mark.parametrize("y0", [1e50, np.array([0, 1e-50]), 10**40], ids=repr)
def test_a_state_out_of_the_range_of_floats_is_refused(y0):
    with pytest.raises(ValueError, match=r"range of float32.*units"):
        odeint(lambda y, t: -y, y0, [0, 1])


def test_a_state_may_have_tails_that_underflow():
    assert_array_equal(odeint(lambda y, t: -y, np.array([1, 1e-50]), [0]), [[1, 0]])


def elapsed(t):
    return odeint(lambda y, t: 1.0, 0.0, t, solver=Euler(1))[-1]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["concrete", "traced"])
@pytest.mark.parametrize(
    "t", [np.int8([-100, 100]), np.int32([2e9, -2e9]), np.uint32([4e9, 1e9])], ids=repr
)
def test_a_span_that_is_wider_than_its_integers(t, wrap):
    assert wrap(elapsed)(t) == float(t[1]) - float(t[0])


def test_wide_integers_in_a_list_of_times():
    assert_allclose(elapsed([0, 10**20]), 1e20, rtol=1e-7)
    assert jax.jit(lambda start: elapsed([start, np.int64(WIDE)]))(0) == 8e9


def time_since_jump(t, times):
    jumps = Jumps(times, lambda y, t, i: 0.0)
    return odeint(lambda y, t: 1.0, 0.0, t, jumps=jumps, solver=Euler(1))[-1]


@pytest.mark.parametrize(
    "t, times, traced, right",
    [
        (np.int32([-2e9, 2e9]), np.int32([1e9]), "both", 1e9),
        (np.uint32([2e9, 4e9]), np.uint32([3e9]), "both", 1e9),
        (np.array([0, WIDE]), np.int32([2e9]), "jumps", 6e9),
        (np.int32([0, 100]), np.array([2**32 + 50]), "t", 100),
        (np.int8([-100, 100]), np.array([-1000, 50.0]), "t", 50),
        (np.uint64([2**63 - 10, 2**63 + 10]), np.uint64([2**63 + 7]), "none", 3),
        (17 * 10**17 + np.array([0, 3000]), np.array([1.7e18 + 1024, np.inf]), "none", 1976),
    ],
)
def test_wide_integers_among_jump_times(t, times, traced, right):
    def run(traced_t, traced_times):
        return time_since_jump(
            traced_t if traced in ("t", "both") else t,
            traced_times if traced in ("jumps", "both") else times,
        )

    assert_allclose(jax.jit(run)(t, times), right, rtol=1e-6)


@pytest.mark.parametrize("x", [np.array([[WIDE]]), [[WIDE]], [[np.int64(WIDE)]]], ids=repr)
def test_wide_integers_in_a_flow(x):
    def apply(fn):
        return hk.transform(fn).apply({}, jax.random.key(0))

    z, logp = apply(lambda: Standardize(0, WIDE)(x, np.array([WIDE])))
    assert_allclose([z[0, 0], logp[0]], [1, 8e9], rtol=1e-6)
    assert apply(lambda: Logit(np.int8(-100), np.int8(100))(jnp.zeros(1))) == 0
    assert apply(lambda: ODEfunc(lambda y, t: y)((x, None), 0.0))[0] == 8e9
    assert apply(lambda: CNF(ODEfunc(lambda y, t: 0 * y)).matching_loss(x, noise=x)) == 0
