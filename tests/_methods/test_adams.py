"""The multistep solver: its order, its cost, and a gradient that reaches back over steps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import Adams, Event, Jumps, Tsit5, odeint, solve

W = np.array([[-0.3, 2.0], [-1.5, 0.1]])
TIMES = np.array([0.2, 0.9, 1.0, 3.0])


def turn(y, t):
    return 1j * t.astype(y.dtype) * y


def test_steps_and_dense_output_have_order_4_at_one_evaluation_per_step(x64):
    t, errors, steps = np.linspace(0, 6, 99), [], []
    for tol in 1e-6, 1e-9:
        solution = solve(turn, 1 + 0j, t, rtol=tol, atol=tol, solver=Adams())
        assert solution.num_evals <= solution.num_steps + 8  # The first step's, and rejections.
        errors.append(np.abs(solution.ys - np.exp(0.5j * t**2)).max())
        steps.append(solution.num_steps)
    order = np.log(errors[0] / errors[1]) / np.log(steps[1] / steps[0])
    assert order == pytest.approx(4, abs=0.2)


def test_few_steps_are_rejected_at_a_loose_tolerance():
    """If steps grew as fast as their error allows, one in five would be rejected."""

    def lane(rate):
        def func(y, t):
            return jnp.cos(rate * t) - y

        return solve(func, 0.0, [0, 10.0], rtol=1e-2, atol=1e-2, solver=Adams())

    solution = jax.vmap(lane)(np.linspace(1, 4, 64))
    assert solution.ok.all()
    assert solution.num_evals.sum().item() < 1.15 * solution.num_steps.sum().item()


def loss(solver, tol, w, y0, t, growth):
    def lane(y0, t, growth):
        def func(y, t):
            return jnp.tanh(w @ y) + 0.7 * jnp.sin(2 * t) + growth * y**3

        return solve(func, y0, t, rtol=tol, atol=tol, mxstep=1500, solver=solver)

    solution = jax.vmap(lane)(y0, t, growth)
    ys = jnp.where(jnp.isnan(solution.ys), 0, solution.ys)
    return (ys * np.cos(np.arange(8.0)).reshape(1, 4, 2)).sum(), solution


def derivative(mode, solver, tol, scales, growth):
    args = W, np.tile([1.0, -0.5], (len(scales), 1)), np.outer(scales, TIMES), np.array(growth)
    by_all = mode(lambda *args: loss(solver, tol, *args), range(4), has_aux=True)
    grads, solution = jax.jit(by_all)(*args)
    return ravel_pytree(grads)[0], solution


@pytest.mark.unoptimized
def test_the_gradient_is_exact_for_coarse_steps(x64):
    """Forward mode differentiates the steps as written. The last lane has an empty span."""
    given = Adams(), 0.03, [0.3, 1, -2, 0], [0.0] * 4
    assert_allclose(derivative(jax.grad, *given)[0], derivative(jax.jacfwd, *given)[0], atol=1e-10)


def test_recomputed_steps_give_the_same_gradient(x64):
    """Lanes take from a few steps to hundreds, and one fails after its first outputs."""
    given = 1e-6, [0.1, 1, 7, 1], [0, 0, 0, 0.4]
    whole, solution = derivative(jax.grad, Adams(checkpoints=2000), *given)
    assert solution.ok.tolist() == [True, True, True, False]
    assert np.isfinite(whole).all()
    assert_allclose(derivative(jax.grad, Adams(checkpoints=3), *given)[0], whole, 1e-6, 1e-6)


def test_a_state_at_rest_has_the_right_gradient_without_error_control_of_it():
    def end(y0):
        solver = Adams(control_gradient=False)
        return odeint(lambda y, t: -30 * y, y0, [0, 0.1, 2], rtol=1e-3, atol=1e-3, solver=solver)

    assert_allclose(jax.jacfwd(end)(0.0), np.exp([0, -3, -60]), atol=2e-3)


def with_resets(solver, tol, w, y0, t):
    """Each lane has events, a jump at its start, two at an output time, and one just after."""

    def lane(y0, t):
        event = Event(lambda y, t: y[1] + 0.2 * w[0, 1], -1, lambda y, t: y + 0.1 * w[0])
        times = jnp.stack([t[0], t[1], t[1], t[1] + 1e-7 * (t[2] - t[1])])
        jumps = Jumps(times, lambda y, t, i: y * (0.8 + w[1, 1]) + 0.1 * jnp.cos(t))

        def func(y, t):
            return jnp.tanh(w @ y) + 0.7 * jnp.sin(2 * t)

        return solve(func, y0, t, rtol=tol, atol=tol, events=event, jumps=jumps, solver=solver)

    solution = jax.vmap(lane)(y0, t)
    return (solution.ys * np.cos(np.arange(8.0)).reshape(1, 4, 2)).sum(), solution


def derivative_with_resets(mode, solver, tol):
    args = W, np.tile([1.0, -0.5], (4, 1)), np.outer([1, 3, -2, 0], TIMES)
    by_all = mode(lambda *args: with_resets(solver, tol, *args), range(3), has_aux=True)
    grads, solution = jax.jit(by_all)(*args)
    assert solution.ok.all() and solution.event_counts.sum() >= 3
    return ravel_pytree(grads)[0], solution


@pytest.mark.unoptimized
def test_the_gradient_through_restarts_is_exact_for_coarse_steps(x64):
    (reverse, _), (forward, _) = (
        derivative_with_resets(mode, Adams(checkpoints=200), 0.01)
        for mode in (jax.grad, jax.jacfwd)
    )
    assert_allclose(reverse, forward, atol=1e-9)


def test_events_and_jumps_agree_with_runge_kutta_when_steps_are_recomputed(x64):
    gradient, solution = derivative_with_resets(jax.grad, Adams(checkpoints=7), 1e-8)
    expected_gradient, expected = derivative_with_resets(jax.grad, Tsit5(), 1e-11)
    assert_array_equal(solution.event_counts, expected.event_counts)
    assert_allclose(solution.ys, expected.ys, atol=2e-6)
    assert_allclose(gradient, expected_gradient, 1e-5, 1e-5)


@pytest.mark.parametrize("rate, interval", [(5.0, 24.0), (1.5, 72.0)])
def test_it_restarts_late_in_a_long_solve_in_float32(rate, interval):
    """Its first steps after a dose then span only a few rounding errors of the time."""
    times = interval * np.arange(30)
    doses = Jumps(times, lambda y, t, i: (y[0] + 100, y[1]))
    solution = solve(
        lambda y, t: (-rate * y[0], rate * y[0] - 0.1 * y[1]),
        (0.0, 0.0),
        [0, times[-1] + 2],
        jumps=doses,
        solver=Adams(),
    )
    since = times + 2
    exact = 100 * rate / (rate - 0.1) * (np.exp(-0.1 * since) - np.exp(-rate * since)).sum()
    assert_allclose(solution.ys[1][-1], exact, rtol=1e-5)


def test_the_end_time_has_a_gradient_where_the_field_starts_infinitely_steeply():
    def end(last):
        return odeint(lambda y, t: jnp.sqrt(t) * y, 1.0, jnp.stack([0, last]), solver=Adams())[1]

    assert_allclose(jax.jit(jax.grad(end))(1.0), np.exp(2 / 3), rtol=1e-4)
