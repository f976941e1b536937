"""The default solver's gradient is right where solving backwards amplifies errors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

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


def test_the_backward_solve_of_a_spiking_neuron_does_not_drift_from_its_cycle():
    times = np.linspace(0, 35.761, 6)
    inputs = np.array([0.3461, -0.4455, 1.1752, 0.1131, 0.6817])  # The state, and three parameters.

    def field(y, t, x):
        return [y[0] - y[0] ** 3 / 3 - y[1] + x[2], x[3] * (y[0] + 0.7 - x[4] * y[1])]

    def path(x):
        return odeint(field, x[:2], times, x, rtol=1e-4, atol=1e-4)

    def by_complex_step(direction):
        x, options = inputs + 1e-20j * direction, {"rtol": 1e-10, "atol": 1e-10, "t_eval": times}
        solution = solve_ivp(lambda t, y: field(y, t, x), times[[0, -1]], x[:2], **options)
        return solution.y.T.imag / 1e-20

    weights = np.array([[0, 0], [0.4, -0.5], [1.2, 0.7], [0, -0.9], [2.7, 0], [1, 0.6]], np.float32)
    found = jax.jit(jax.grad(lambda x: (weights * path(x)).sum()))(np.float32(inputs))
    expected = [(weights * by_complex_step(direction)).sum() for direction in np.eye(5)]
    assert_allclose(found, expected, rtol=3e-2, atol=3e-2)


def test_a_solve_can_restart_at_late_times_that_are_rounded_coarsely():
    def end(k):
        def field(y, t):
            return [k * (y[1] - y[0]), 20 * y[2], -20 * y[1]]

        def late(y, t):
            return jnp.array(field(y, t)) * jax.nn.sigmoid(4 * (t - 998))

        return odeint(late, jnp.array([0.0, 0, 1]), [0, 990, 1000.3])[-1, 0]

    k, phase = 30.0, 20 * np.logaddexp(0, 4 * 2.3) / 4
    exact = jax.grad(lambda k: k * (k * np.sin(phase) - 20 * np.cos(phase)) / (k**2 + 400))(k)
    assert_allclose(jax.jit(jax.grad(end))(k), exact, rtol=1e-2)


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
