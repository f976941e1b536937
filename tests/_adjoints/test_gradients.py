"""Gradients against finite differences, in bounded memory, and of higher order."""

from functools import cache, partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from hk_ode import (
    RK4,
    Adams,
    Bosh3,
    Dopri5,
    Euler,
    Event,
    JaxDopri5,
    Midpoint,
    Tsit5,
    odeint,
    solve,
)

W = np.array([[-0.3, 2.0], [-1.5, 0.1]])
Y0 = np.array([1.0, -0.5])
TIMES = np.array([0.2, 0.9, 1.0, 3.0])
WEIGHTS = np.cos(np.arange(8.0)).reshape(4, 2)


def field(xp, y, t, w, a):
    return xp.tanh(w @ y) + a * xp.sin(2 * t)


def differences(fn, args, h=1e-5):
    x, unravel = ravel_pytree(args)
    steps = h * np.eye(len(x))
    return [(fn(*unravel(x + step)) - fn(*unravel(x - step))) / (2 * h) for step in steps]


def weighted(solver, **options):
    def loss(y0, t, w, a):
        ys = odeint(lambda y, t, a: field(jnp, y, t, w, a), y0, t, a, solver=solver, **options)
        return (ys * WEIGHTS).sum()

    return loss


@cache
def scipys_gradient(direction):
    def loss(*args):
        y0, t, w, a = map(np.asarray, args)
        result = solve_ivp(
            lambda t, y: field(np, y, t, w, a), t[[0, -1]], y0, "DOP853", t, rtol=1e-12, atol=1e-12
        )
        return (result.y.T * WEIGHTS).sum()

    return differences(loss, (Y0, direction * TIMES, W, 0.7), 1e-4)


@pytest.mark.parametrize("solver", [JaxDopri5(), Tsit5(), Adams()], ids=repr)
@pytest.mark.unoptimized
def test_adaptive_gradients_against_differences_of_scipy(solver, x64):
    gradient = jax.jit(jax.grad(weighted(solver, rtol=1e-9, atol=1e-9), range(4)))
    for direction in 1, -1:
        grads = ravel_pytree(gradient(Y0, direction * TIMES, W, 0.7))[0]
        assert_allclose(grads, scipys_gradient(direction), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "solver", [RK4(2), Midpoint(7, checkpoints=4), Euler(5, checkpoints=1)], ids=repr
)
def test_fixed_step_gradients_are_exact_for_coarse_steps(solver, x64):
    step = jax.jit(jax.value_and_grad(weighted(solver), range(4)))
    args = Y0, TIMES, W, np.float64(0.7)
    expected = differences(lambda *args: step(*args)[0], args)
    assert_allclose(ravel_pytree(step(*args)[1])[0], expected, rtol=1e-7, atol=1e-8)


@pytest.mark.unoptimized
@pytest.mark.parametrize("resets", [False, True])
def test_the_last_stage_gets_its_cotangent_in_steps_that_are_interpolated(resets, x64):
    """Only outputs and events give it a cotangent. Coarse steps make its contribution large."""
    event = Event(lambda y, t: y[1] + 1, -1, lambda y, t: y + 0.5) if resets else None

    def loss(w):
        def lane(t):
            func = partial(field, jnp, w=w, a=0.7)
            return odeint(func, Y0, t, rtol=0.03, atol=0.03, solver=Bosh3(), events=event)

        return (jax.vmap(lane)(np.stack([TIMES, 2 * TIMES])) * WEIGHTS[None]).sum()

    assert_allclose(jax.jit(jax.grad(loss))(W), jax.jit(jax.jacfwd(loss))(W), rtol=1e-9)


def test_a_checkpoint_budget_changes_no_gradient(x64):
    """The lanes take from under 10 to over 100 steps, and one fails after its first outputs."""

    def gradients(checkpoints):
        def loss(w, y0, t, growth):
            def lane(y0, t, growth):
                def func(y, t):
                    return field(jnp, y, t, w, 0.7) + growth * y**3

                solver = Dopri5(checkpoints=checkpoints)
                return solve(func, y0, t, rtol=1e-5, atol=1e-5, mxstep=900, solver=solver)

            solution = jax.vmap(lane)(y0, t, growth)
            return (jnp.nan_to_num(solution.ys) * WEIGHTS[None]).sum(), solution

        t = np.outer([0.1, 1, 30, 1, 7], TIMES)
        args = W, np.tile(Y0, (5, 1)), t, np.array([0, 0, 0, 0.4, 0])
        grads, solution = jax.jit(jax.grad(loss, range(4), has_aux=True))(*args)
        assert solution.ok.tolist() == [True, True, True, False, True]
        assert solution.num_steps.min() < 10 and 100 < solution.num_steps.max() < 1000
        return ravel_pytree(grads)[0]

    whole = gradients(1000)
    assert np.isfinite(whole).all()
    assert_allclose(gradients(3), whole, rtol=1e-8, atol=1e-9)


def scratch_bytes(solver, **options):
    def loss(y0):
        return odeint(lambda y, t: jnp.sin(y), y0, [0, 1], solver=solver, **options).sum()

    compiled = jax.jit(jax.grad(loss)).lower(np.ones(1000, np.float32)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.unoptimized
def test_memory_follows_the_budget_and_not_the_steps():
    small = scratch_bytes(Dopri5(checkpoints=8), mxstep=100)
    assert scratch_bytes(Dopri5(checkpoints=8), mxstep=10**6) == small
    assert scratch_bytes(RK4(10**6, checkpoints=8)) <= small
    assert scratch_bytes(Dopri5(checkpoints=256)) > 4 * small


def end(solver):
    """Returns y0 exp(-a t^2 / 2) as a function of x = (y0, a, t)."""

    def fn(x):
        return odeint(lambda y, t: -x[1] * t * y, x[0], [0, x[2]], solver=solver)[1]

    return fn


def closed_form(x):
    return x[0] * jnp.exp(-x[1] * x[2] ** 2 / 2)


X = np.array([1.5, 0.8, 1.2], np.float32)


@pytest.mark.parametrize("solver", [Bosh3(), RK4(20)], ids=repr)
def test_jacfwd_matches_the_closed_form(solver):
    assert_allclose(jax.jit(jax.jacfwd(end(solver)))(X), jax.grad(closed_form)(X), rtol=1e-3)


def test_jvp_works_outside_jit():
    expected = jax.jvp(closed_form, [X], [X])
    assert_allclose(jax.jvp(end(RK4(20)), [X], [X]), expected, rtol=1e-4)


@pytest.mark.unoptimized
@pytest.mark.parametrize("solver", [Dopri5(), Adams(), RK4(20, checkpoints=6)], ids=repr)
def test_hessian_matches_the_closed_form(solver):
    assert_allclose(jax.jit(jax.hessian(end(solver)))(X), jax.hessian(closed_form)(X), atol=1e-3)


@pytest.mark.unoptimized
def test_the_default_solver_has_reverse_over_reverse():
    """With no weight, the first cotangent is 0 and its derivative is not."""

    def curvature(fn, weight):
        def loss(x):
            value = fn(x)
            return (value - jax.lax.stop_gradient(value)) ** 2 + weight * value

        return jax.grad(lambda x: jax.grad(loss)(x) @ X)(X)

    ours = jax.jit(lambda weight: curvature(end(JaxDopri5()), weight))
    for weight in 0.0, 1.0:
        assert_allclose(ours(weight), curvature(closed_form, weight), atol=2e-3)


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)
def test_a_state_at_rest_in_many_dimensions(solver):
    """The state's values do not show how short the steps must be for its gradient."""
    rates = np.array([-30.0, -1.0, 2.0], np.float32)

    def loss(y0, push):
        def func(y, t):
            return rates * y + push * jnp.cos(3 * t)

        return odeint(func, y0, [0, 1], rtol=1e-5, atol=1e-5, solver=solver)[1].sum()

    y0_bar, push_bar = jax.jit(jax.grad(loss, (0, 1)))(jnp.zeros(3), jnp.zeros(3))
    assert_allclose(y0_bar, np.exp(rates), rtol=1e-3, atol=1e-3)
    assert_allclose(push_bar, ((np.exp(3j) - np.exp(rates)) / (3j - rates)).real, atol=1e-3)


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)
def test_a_field_that_starts_at_zero(solver):
    """A last layer of zeros is a common start, and its gradient is an integral over time."""

    def loss(w):
        return odeint(lambda y, t: w * jnp.cos(10 * t) * y, 1.0, [0, 1], solver=solver)[1]

    assert_allclose(jax.jit(jax.grad(loss))(0.0), np.sin(10) / 10, atol=1e-3)


@pytest.mark.parametrize("solver", [JaxDopri5(), RK4(20)], ids=repr)
def test_custom_rules_in_the_field_are_followed(solver):
    @jax.custom_vjp
    def doubled_gradient(x):
        return x

    doubled_gradient.defvjp(lambda x: (x, None), lambda _, bar: (2 * bar,))

    def loss(a):
        return odeint(lambda y, t: -doubled_gradient(a * t) * y, 1.0, [0, 1], solver=solver)[1]

    assert_allclose(jax.jit(jax.grad(loss))(1.0), -np.exp(-0.5), rtol=1e-4)
