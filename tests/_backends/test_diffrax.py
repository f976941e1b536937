"""The bridge to diffrax: stiff problems, and the same contract on failure."""

import sys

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
    monkeypatch.setitem(sys.modules, "diffrax", None)
    with pytest.raises(ImportError, match="pip install"):
        Diffrax(None)


def test_hmax_makes_the_gradient_of_a_state_at_rest_right():
    def end(a):
        solver = Diffrax(diffrax.Tsit5())
        return odeint(lambda y, t: -5 * (y - a), 1.0, [0, 1], solver=solver, hmax=0.1)[1]

    assert_allclose(jax.jit(jax.grad(end))(1.0), 1 - np.exp(-5), rtol=1e-4)


@pytest.mark.parametrize("option", ["jump_ts", "step_ts"])
def test_the_times_of_a_controller_are_times_and_not_distances_from_the_start(option):
    edges = jnp.array([112.0, 112.25])
    controller = diffrax.PIDController(1e-5, 1e-5, **{option: edges})
    solver = Diffrax(diffrax.Tsit5(), stepsize_controller=controller)

    @jax.jit
    @jax.value_and_grad
    def dose(rate, t):
        func = lambda y, t: jnp.where((t > edges[0]) & (t < edges[1]), rate, 0)  # noqa: E731
        return odeint(func, 0.0, t, solver=solver)[1]

    assert_allclose(dose(400.0, jnp.array([100.0, 124])), [100, 0.25], rtol=1e-3)
    assert_allclose(dose(400.0, jnp.array([124.0, 90])), [-100, -0.25], rtol=1e-3)
