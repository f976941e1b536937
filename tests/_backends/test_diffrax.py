"""The bridge to diffrax: stiff problems, and the same contract on failure."""

import sys
from functools import partial

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.integrate import solve_ivp

from hk_ode import Diffrax, SolveError, Status, odeint, solve

diffrax = pytest.importorskip("diffrax")


def robertson(y, rate):
    a, b, c = rate * y[0], 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
    return [b - a, a - b - c, c]


def test_robertson_against_scipy(x64):
    t, y0 = np.array([0, 1e-2, 1, 100, 1e4]), [1.0, 0.0, 0.0]

    def reference(rate):
        options = dict(t_eval=t, method="LSODA", rtol=1e-11, atol=1e-14)
        return solve_ivp(lambda t, y: robertson(y, rate), t[[0, -1]], y0, **options).y.T

    def forward():
        def func(y, t):
            return robertson(y, hk.get_parameter("rate", (), float, hk.initializers.Constant(0.04)))

        ys = odeint(func, y0, t, rtol=1e-8, atol=1e-11, solver=Diffrax(diffrax.Kvaerno5()))
        return ys[0][-1], jnp.stack(ys, 1)

    model = hk.transform(forward)
    grads, ys = jax.jit(jax.grad(model.apply, has_aux=True))(model.init(None), None)
    assert_allclose(ys, reference(0.04), rtol=1e-3, atol=1e-9)
    slope = (reference(0.04001) - reference(0.03999))[-1, 0] / 2e-5
    assert_allclose(grads["~"]["rate"], slope, rtol=1e-3)


def test_lanes_that_run_backwards_repeat_times_or_fail():
    def loss(a, y0, t, weights):
        def lane(y0, t):
            solver = Diffrax(diffrax.Tsit5())
            return solve(lambda y, t: a * y**2, y0, t, mxstep=50, solver=solver)

        solution = jax.vmap(lane)(y0, t)
        return jnp.where(weights != 0, solution.ys * weights, 0).sum(), solution

    step = jax.jit(jax.grad(loss, (0, 1), has_aux=True))
    y0 = np.array([1, 1, 1, 1, 1, np.nan, 1])
    t = np.array(
        [[1, 0.5, 0], [0, 0, 0.5], [0, 0.5, 0.5], [2, 2, 2], [0, 0.5, 2], [0, 1, 2], [0, 2, 1]]
    )
    ys = np.array(
        [[1, 2 / 3, 0.5], [1, 1, 2], [1, 2, 2], [1, 1, 1], [1, 2, np.nan]] + [[np.nan] * 3] * 2
    )
    weights = np.isfinite(ys) * 1.0
    (a_bar, y0_bar), solution = step(1.0, y0, t, weights)
    assert_allclose(solution.ys, ys, rtol=1e-4)
    assert_array_equal(solution.ok, [True] * 4 + [False] * 3)
    assert_array_equal(solution.status[-2:], [Status.NON_FINITE, Status.BAD_TIMES])
    assert_allclose(y0_bar, np.nansum(ys**2, 1), rtol=1e-3)
    assert_allclose(a_bar, np.nansum(ys**2 * (t - t[:, :1])), rtol=1e-3)

    (a_bar, y0_bar), _ = step(1.0, y0, t, np.ones_like(weights))
    assert np.isnan(a_bar)
    assert_array_equal(np.isnan(y0_bar), ~solution.ok)


def test_the_step_limit_raises_outside_jit():
    with pytest.raises(SolveError, match="step limit"):
        odeint(lambda y, t: -y, 1.0, [0, 3], mxstep=2, solver=Diffrax(diffrax.Tsit5()))


@pytest.mark.core
def test_options_reach_diffrax():
    options = dict(dt0=0.25, stepsize_controller=diffrax.ConstantStepSize())
    solver = Diffrax(diffrax.Euler(), adjoint=diffrax.ForwardMode(), **options)

    def end(a):
        return odeint(lambda y, t: a * y, 1.0, [0, 1], solver=solver)[1]

    assert_allclose(jax.jit(lambda a: jax.jvp(end, [a], [1.0]))(1.0), [1.25**4, 1.25**3], rtol=1e-5)


def test_bad_arguments_and_a_missing_diffrax_are_named(monkeypatch):
    with pytest.raises(TypeError, match="instance"):
        Diffrax(diffrax.Tsit5)
    with pytest.raises(TypeError, match="saveat"):
        Diffrax(diffrax.Tsit5(), saveat=None)
    for solver in diffrax.SemiImplicitEuler(), diffrax.KenCarp3(), diffrax.ShARK():
        with pytest.raises(TypeError, match=r"several terms.*diffeqsolve"):
            Diffrax(solver)
    monkeypatch.setitem(sys.modules, "diffrax", None)
    with pytest.raises(ImportError, match="pip install"):
        Diffrax(None)


def test_hmax_makes_the_gradient_of_a_state_at_rest_right():
    def end(a):
        solver = Diffrax(diffrax.Tsit5())
        return odeint(lambda y, t: -5 * (y - a), 1.0, [0, 1], solver=solver, hmax=0.1)[1]

    assert_allclose(jax.jit(jax.grad(end))(1.0), 1 - np.exp(-5), rtol=1e-4)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.unoptimized
def test_an_implicit_solver_controls_every_output_and_its_failed_gradient_is_nan(x64, own):
    options = dict(stepsize_controller=diffrax.PIDController(1e-3, 1e-3)) if own else {}
    adjoint = diffrax.ForwardMode() if own else diffrax.RecursiveCheckpointAdjoint()
    solver = Diffrax(diffrax.Kvaerno3(), adjoint=adjoint, **options)

    def states(t):
        rate = 1e6 * jnp.sign(t[-1] - t[0])

        def func(y, t):
            return -rate * (y - jnp.cos(t)) - jnp.sin(t)

        return odeint(func, jnp.cos(t[0]), t, rtol=1e-3, atol=1e-3, solver=solver)

    @jax.jit
    def run(t, weights):
        if own:
            return jax.jvp(states, [t], [weights])
        ys, vjp = jax.vjp(states, t)
        return ys, *vjp(weights)

    t, ones = np.linspace(0, 10, 101), np.ones(101)
    for times in t, t[::-1]:
        assert_allclose(run(times, ones), [np.cos(times), -np.sin(times)], atol=1e-3)
    assert_allclose(run(t.round(), ones)[0], np.cos(t.round()), atol=1e-3)
    assert np.isnan(run(t, np.nan * ones)[1]).all()


@pytest.mark.unoptimized
# Kvaerno5 has a stage beyond the end of its step.
@pytest.mark.parametrize("option, method", [("jump_ts", "Kvaerno5"), ("step_ts", "Bosh3")])
def test_the_time_of_a_switch_has_a_derivative_if_the_controller_has_that_time(x64, option, method):
    @jax.jit
    @jax.vmap
    @partial(jax.value_and_grad, argnums=(0, 1, 2, 3))
    def run(on, off, t, told):
        def func(y, t):
            return jnp.where((on <= t) & (t < off), 1.0, 0.0) - 0.1 * y

        controller = diffrax.PIDController(1e-8, 1e-8, **{option: told})
        solver = Diffrax(getattr(diffrax, method)(), stepsize_controller=controller)
        return odeint(func, 0.0, t, solver=solver)[-1]

    t = np.array([[0, 3, 10], [1000.1, 1005, 1010.1], [10, 5, 0], [0, 5, 10], [0, 5, 10]])
    on = np.array([3, 1003.1, 3, 3, 3])
    off = on + np.array([0.5, 0.5, 0.5, 0.5, 0])
    told = np.stack([on, off], 1)
    told[3, 1] = np.inf
    y, (on_bar, off_bar, t_bar, told_bar) = run(on, off, t, told)

    a, b = (np.sign(t[:, -1] - t[:, 0]) * np.exp(0.1 * (x - t[:, -1])) for x in (on, off))
    assert_allclose(y, 10 * (b - a), atol=1e-5)
    # The last two lanes have a switch that is not listed, and two that share a time.
    assert_allclose(on_bar, [*-a[:4], np.nan], atol=1e-5)
    assert_allclose(off_bar, [*b[:3], np.nan, np.nan], atol=1e-5)
    assert_allclose(t_bar[:, 0], [0, 0, 0, np.nan, np.nan], atol=1e-5)
    assert_allclose(t_bar[:, -1], a - b, atol=1e-5)
    assert_array_equal(told_bar, 0)


def test_the_derivative_with_respect_to_the_period_of_a_switch_is_refused():
    controller = diffrax.PIDController(1e-5, 1e-5, jump_ts=[1.0, 2.0])
    solver = Diffrax(diffrax.Bosh3(), stepsize_controller=controller)

    def end(period):
        return odeint(lambda y, t: jnp.floor(t / period), 0.0, [0, 2.5], solver=solver)[1]

    with pytest.raises(ValueError, match="would be wrong"):
        jax.jit(jax.grad(end)).trace(1.0)
