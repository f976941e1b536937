"""`JaxDopri5` is no worse than JAX's own function, and passes the checks that JAX makes of that."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import hk_ode
from hk_ode import JaxDopri5, Status

odeint = partial(hk_ode.odeint, solver=JaxDopri5())
TEN_TOLERANCES = dict(rtol=1e-5, atol=1e-5)


def test_an_input_that_comes_late_or_briefly_is_found():
    def end(on, step, ramp, pulse):
        def func(y, t):
            bump = jnp.exp(-(((t - on) / 0.004) ** 2))
            return -y + jnp.where(t > on, step, 0) + ramp * jnp.maximum(t - on, 0) + pulse * bump

        return odeint(func, 0.0, [0, 4])[1]

    on = np.array([0.5, 3.6, 3.9, 3.999])
    ends, rise = jax.jit(jax.vmap(end, (0, None, None, None))), 1 - np.exp(on - 4)
    assert_allclose(ends(on, 1.0, 0.0, 0.0), rise, atol=2e-6)
    assert_allclose(ends(on, 0.0, 1.0, 0.0), 4 - on - rise, **TEN_TOLERANCES)
    early = np.array([0.02, 0.03, 0.04, 0.05])
    area = 0.004 * np.sqrt(np.pi) * np.exp(early - 4 + 0.002**2)
    assert_allclose(ends(early, 0.0, 0.0, 1.0), area, rtol=1e-3)


def test_the_backward_solve_finds_an_input_that_ends_early():
    def end(a, off):
        return odeint(lambda y, t: a * jnp.maximum(off - t, 0), 0.0, [0, 4])[1]

    off = np.array([0.02, 0.4])
    assert_allclose(jax.jit(jax.vmap(jax.grad(end), (None, 0)))(0.0, off), off**2 / 2, rtol=1e-4)


@pytest.mark.parametrize("tolerance", [None, 1e-4])
def test_a_hard_row_is_as_accurate_among_easy_ones_as_alone(tolerance):
    def error(rows):
        rates = np.r_[30, np.full(rows - 1, 0.1)].astype(np.complex64)
        y0 = jnp.ones(rows, jnp.complex64)
        ys = odeint(lambda y, t: 1j * rates * y, y0, [0, 1], rtol=tolerance, atol=tolerance)
        return abs(ys[1, 0] - np.exp(30j))

    assert error(30_000) < (1.5 * error(1) if tolerance else 16 * 2e-6)


def test_the_end_of_the_span_is_neither_passed_nor_felt(x64):
    """The solution is a straight line, which every step follows exactly."""
    seen = []

    def func(y, t):
        jax.debug.callback(seen.append, t)
        return 0.2 + (y - 0.2 * t - 3) ** 5

    t = np.linspace(1, 8, 10)
    assert_allclose(odeint(func, 3.2, t), 3 + 0.2 * t, rtol=4e-15)
    jax.effects_barrier()
    assert (min(seen), max(seen)) == (1, 8)


def test_a_piece_whose_trial_steps_overflow_is_tried_again():
    def robertson(y):
        a, b, c = 0.04 * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return [b - a, a - b - c, c]

    exact = solve_ivp(lambda t, y: robertson(y), (0, 1), [1, 0, 0], "LSODA", rtol=1e-10, atol=1e-14)
    run = jax.jit(
        lambda t: hk_ode.solve(lambda y, t: robertson(y), jnp.eye(3)[0], t, solver=JaxDopri5())
    )
    assert_allclose(run(np.array([0, 1.0])).ys[1], exact.y[:, -1], rtol=2e-5)
    assert run(np.array([0, 1e4])).status == Status.STEP_LIMIT


def test_a_long_solve_keeps_its_time_precise():
    """One call of JAX's function is 0.01 off."""
    end = odeint(lambda y, t: jnp.stack([y[1], -y[0]]), jnp.array([1.0, 0]), [0, 800])[1]
    assert_allclose(end, [np.cos(800), -np.sin(800)], atol=2e-4)


def test_the_gradient_of_a_long_solve():
    """The value is from float64. JAX's function is off by up to 7, from one start to the next."""

    def total(u):
        func = lambda y, t: jnp.stack([y[0] * (1 - y[1]), y[1] * (y[0] - 1)])  # noqa: E731
        return odeint(func, jnp.stack([u, 0.6]), np.arange(801)).sum()

    assert_allclose(jax.jit(jax.grad(total))(0.5), -81.831, rtol=1.5e-3)


def test_many_outputs_do_not_add_up_their_roundings():
    t = np.linspace(0, 1, 100_001)
    assert_allclose(odeint(lambda y, t: -y, 1.0, t), np.exp(-t), atol=3e-6)


def test_gradients_of_relu_networks():
    def total(y0, first, last):
        return odeint(lambda y, t: jax.nn.relu(y @ first) @ last, y0, [0, 3])[1].sum()

    def exact(y0, first, last):
        """The field is homogeneous, so its Jacobian also gives its value."""

        def field(t, state):
            state = state.reshape(5, 4)
            return (state @ (first * (state[0] @ first > 0)[None]) @ last).ravel()

        start = np.vstack([y0, np.eye(4)]).ravel()
        return (
            solve_ivp(field, (0, 3), start, rtol=1e-11, atol=1e-11).y[4:, -1].reshape(4, 4).sum(1)
        )

    rng, gradient = np.random.default_rng(0), jax.jit(jax.grad(total, (0, 1, 2)))
    for _ in range(8):
        args = [
            np.float32(rng.normal(size=s) / n**0.5)
            for s, n in [(4, 1), ((4, 32), 4), ((32, 4), 32)]
        ]
        assert_allclose(gradient(*args)[0], exact(*map(np.float64, args)), rtol=5e-5, atol=5e-5)


@pytest.mark.unoptimized
def test_a_pendulum_has_the_right_derivatives_with_respect_to_everything(x64):
    @jax.jit
    def swing(y0, t, drag, gravity):
        def func(y, t, drag, gravity):
            return [y[1] * (1 + t / 10), -drag * y[1] - gravity * jnp.sin(y[0])]

        return odeint(func, y0, t, drag, gravity)

    args = [np.pi - 0.1, 0.0], np.linspace(0, 1, 5), 0.25, 9.8
    check_grads(swing, args, order=1, modes=["rev"], atol=1e-5, rtol=1e-5)


def test_a_solve_undoes_its_reverse_and_may_be_complex():
    matrix = np.array([[-0.2 + 1j, 0.5], [0.3j, -0.1]], np.complex64)
    y0 = np.array([1, 2 - 1j], np.complex64)
    solve = jax.jit(lambda y0, t: odeint(lambda y, t: matrix @ y, y0, t)[1])
    there = solve(y0, np.array([0, 2.0]))
    assert_allclose(there, expm(2 * matrix) @ y0, **TEN_TOLERANCES)
    assert_allclose(solve(there, np.array([2.0, 0])), y0, **TEN_TOLERANCES)


@pytest.mark.unoptimized
def test_lanes_work_without_jit():
    with jax.disable_jit():
        ys = jax.vmap(lambda y0: odeint(lambda y, t: y, y0, [0, 0.01], mxstep=6)[1])(
            jnp.arange(2.0)
        )
    assert_allclose(ys, [0, np.exp(0.01)], **TEN_TOLERANCES)
