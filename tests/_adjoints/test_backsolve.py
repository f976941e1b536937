"""The default solver's gradient is right where solving backwards amplifies errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import odeint


def relaxed(k, t):
    return odeint(lambda y, t: 1 - k * y, 1.0, t)[1:].sum()


def relaxed_exactly(k, t):
    return (1 / k + (1 - 1 / k) * jnp.exp(-k * t[1:])).sum()


@pytest.mark.parametrize("t", [[0, 5], [0, 0.1, 5, 5, 9]], ids=str)
def test_lanes_that_contract_by_any_amount(t):
    rates, t = np.array([0.2, 3, 30, 300], np.float32), np.array(t, np.float32)
    ours, exact = (
        jax.jit(jax.vmap(jax.grad(fn, (0, 1)), (0, None)))(rates, t)
        for fn in (relaxed, relaxed_exactly)
    )
    assert_allclose(ours[0], exact[0], rtol=1e-3, atol=1e-6)
    assert_allclose(ours[1][:, 1:], exact[1][:, 1:], atol=2e-3)


def test_a_drug_that_is_absorbed_and_cleared():
    def level(k):
        func = lambda y, t: [-k * y[0], k * y[0] - 0.1 * y[1]]  # noqa: E731
        return odeint(func, jnp.array([100.0, 0]), [0, 24])[-1, 1]

    def exact(k):
        return 100 * k / (k - 0.1) * (jnp.exp(-2.4) - jnp.exp(-24 * k))

    assert_allclose(jax.grad(level)(1.5), jax.grad(exact)(1.5), rtol=1e-3)


def test_a_loose_tolerance_does_not_loosen_the_backward_solve():
    def end(a):
        return odeint(lambda y, t: 1 + a * jnp.cos(40 * t), 0.0, [0, 1], rtol=1e-2, atol=1e-2)[-1]

    assert_allclose(jax.grad(end)(0.0), np.sin(40) / 40, atol=2e-3)


@pytest.mark.unoptimized
def test_grad_of_grad_on_a_contracting_flow():
    t = np.array([0, 5], np.float32)
    ours, exact = (jax.jit(jax.grad(jax.grad(fn)))(3.0, t) for fn in (relaxed, relaxed_exactly))
    assert_allclose(ours, exact, rtol=2e-3)


def test_a_gradient_that_no_piece_can_give_is_nan():
    """The state rests, so the solve is easy, but its derivative is stiff."""
    gradient = jax.grad(lambda y0: odeint(lambda y, t: -1e12 * y, y0, [0, 1], mxstep=50)[-1])
    assert np.isnan(gradient(0.0))
