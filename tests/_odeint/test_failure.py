"""Bad input is refused while tracing, and a failed solve never gives a finite wrong number."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import RK4, Dopri5, JaxDopri5, SolveError, Status, odeint, solve

TOL = dict(rtol=1e-5, atol=1e-5)
adaptive = pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)


def decay(y, t):
    return -y


@pytest.mark.parametrize(
    "change, error, message",
    [
        (dict(t=[0, 10, 1]), ValueError, "not monotonic"),
        (dict(t=[0, 1, 0]), ValueError, "not monotonic"),
        (dict(t=[0, np.inf]), ValueError, "finite"),
        (dict(t=[0, np.nan, 1]), ValueError, "finite"),
        (dict(t=[]), ValueError, "one or more times"),
        (dict(t=1.0), ValueError, "sequence"),
        (dict(t=np.zeros((2, 2))), ValueError, "vmap"),
        (dict(t=[0, 1j]), TypeError, "real"),
        (dict(t=["0", "1"]), TypeError, "real"),
        (dict(y0={}), ValueError, "y0"),
        (dict(y0={"a": "text"}), TypeError, r"y0\['a'\]"),
        (dict(y0=jax.random.key(0)), TypeError, "key"),
        (dict(func=None), TypeError, "callable"),
        (dict(func=lambda y, t: 1j * y), TypeError, "complex"),
        (dict(func=lambda y, t: None), TypeError, "structure"),
        (dict(rtol=-1), ValueError, "rtol"),
        (dict(rtol=0, atol=0), ValueError, "rtol"),
        (dict(atol=np.nan), ValueError, "atol"),
        (dict(atol=np.ones(2)), TypeError, "atol"),
        (dict(mxstep=0), ValueError, "mxstep"),
        (dict(hmax=-0.1), ValueError, "hmax"),
        (dict(solver="dopri5"), TypeError, "instance"),
        (dict(solver=Dopri5), TypeError, "instance"),
        (dict(state_updates="keep"), ValueError, "state_updates"),
    ],
)
def test_bad_arguments(change, error, message):
    def call():
        return solve(**{"func": decay, "y0": 1.0, "t": [0, 1], **change})

    for caller in call, jax.jit(call), lambda: hk.transform(call).init(None):
        with pytest.raises(error, match=message):
            caller()


def test_bad_solver_options():
    with pytest.raises(ValueError, match="steps"):
        RK4(0)
    with pytest.raises(TypeError, match="steps"):
        RK4(0.1)
    with pytest.raises(ValueError, match="checkpoints"):
        Dopri5(checkpoints=0)
    with pytest.raises(TypeError, match="rtol cannot be traced"):
        jax.jit(lambda rtol: odeint(decay, 1.0, [0, 1], rtol=rtol))(1e-3)


@pytest.mark.parametrize(
    "y0, func, message",
    [
        ((np.ones(2), np.ones(3)), lambda y, t: y[::-1], r"dy\[0\].*\(3,\).*\(2,\)"),
        ({"a": np.ones(2)}, lambda y, t: {"b": y["a"]}, r"\['a'\] \(2,\).*\['b'\] \(2,\)"),
        ({"a": np.ones((2, 3))}, lambda y, t: {"a": y["a"].T}, r"\['a'\].*\(3, 2\).*\(2, 3\)"),
        (np.ones(2), lambda y, t: 1.0, r"\(\).*\(2,\)"),
    ],
)
def test_s12_a_derivative_that_does_not_fit(y0, func, message):
    model = hk.transform(lambda: odeint(func, y0, [0, 1]))
    for call in lambda: model.init(None), lambda: model.apply({}, None):
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@adaptive
def test_s4_the_step_limit(solver):
    options = dict(mxstep=2, solver=solver, **TOL)
    solution = solve(decay, 1.0, [0, 3], **options)
    assert solution.status == Status.STEP_LIMIT
    assert not solution.ok
    assert_array_equal(solution.ys, [1, np.nan])

    def end(y0):
        return odeint(decay, y0, [0, 3], **options)[1]

    with pytest.raises(SolveError, match=r"step limit.*Raise mxstep"):
        end(1.0)
    assert np.isnan(jax.jit(end)(1.0))
    assert np.isnan(jax.vmap(end)(jnp.ones(2))).all()


def test_s5_a_step_limit_that_only_the_adjoint_meets():
    def end(a):
        return odeint(lambda y, t: a * jnp.cos(40 * t) + 1, 0.0, [0, 1], mxstep=8, **TOL)[1]

    value, grad = jax.jit(jax.value_and_grad(end))(0.0)
    assert_allclose(value, 1, rtol=1e-4)
    assert np.isnan(grad) or np.isclose(grad, np.sin(40) / 40, atol=1e-3)


def test_s5_steps_that_are_recomputed_at_the_step_limit():
    def end(y0, mxstep):
        solution = solve(decay, y0, [0, 3], mxstep=mxstep, solver=Dopri5(checkpoints=1), **TOL)
        return solution.ys[1], solution.num_evals

    attempts = int(end(1.0, 100)[1]) // 6
    assert_allclose(jax.grad(end, has_aux=True)(1.0, attempts)[0], np.exp(-3), rtol=1e-3)


@adaptive
def test_s6_a_blow_up(solver):
    solution = solve(lambda y, t: y**2, 1.0, [0, 0.5, 0.9, 2, 3], mxstep=50, solver=solver, **TOL)
    assert not solution.ok
    assert_allclose(solution.ys, [1, 2, 10, np.nan, np.nan], rtol=1e-3)


def test_step_underflow():
    with pytest.raises(SolveError, match="underflow"):
        odeint(lambda y, t: y**2, 1.0, [0, 2], solver=Dopri5())


@pytest.mark.parametrize(
    "solver",
    [JaxDopri5(), Dopri5(checkpoints=2), RK4(20, checkpoints=3)],
    ids=repr,
)
def test_s17_failed_lanes_leave_the_others_alone(solver):
    @jax.jit
    def gradients(y0, b, t, masked):
        def loss(a, y0, b):
            def lane(y0, b, t):
                return solve(lambda y, t: a * b * y**2, y0, t, solver=solver, **TOL)

            solution = jax.vmap(lane)(y0, b, t)
            return jnp.where(solution.ok | ~masked, solution.ys[:, -1], 0).sum(), solution.ok

        return jax.grad(loss, (0, 1, 2), has_aux=True)(1.0, y0, b)

    # A blow-up, two good lanes, and NaN in the argument, the state and the times.
    y0, b = np.array([5, 0.5, -3, 1, np.nan, 0.1]), np.array([1, 1, 2, np.nan, 1, 1])
    t = np.array([[0, 1]] * 5 + [[0, np.nan]])
    good = np.array([False, True, True, False, False, False])
    ends = np.where(good, y0 / (1 - b * y0), 0)

    (a_bar, y0_bar, b_bar), ok = gradients(y0, b, t, True)
    assert_array_equal(ok, good)
    assert_allclose(a_bar, (b * ends**2)[good].sum(), rtol=2e-3)
    assert_allclose(b_bar, ends**2, rtol=2e-3)
    assert_allclose(y0_bar, np.where(good, (ends / y0) ** 2, 0), rtol=5e-3)

    (a_bar, y0_bar, b_bar), _ = gradients(y0, b, t, False)
    assert np.isnan(a_bar)
    assert_array_equal(np.isnan(y0_bar), ~good)
    assert_allclose(b_bar, np.where(good, ends**2, np.nan), rtol=2e-3)

    grads, ok = gradients(y0, b * np.nan, t, True)
    assert not ok.any()
    assert not any(np.any(bar) for bar in grads)


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5(), RK4(20)], ids=repr)
def test_s17_a_nan_context_that_meets_a_shared_parameter(solver):
    def loss(w, contexts):
        def lane(context):
            return solve(lambda y, t: -jnp.tanh(w * context) * y, 1.0, [0, 1], solver=solver)

        solution = jax.vmap(lane)(contexts)
        return jnp.where(solution.ok, solution.ys[:, -1], 0).sum()

    grad = jax.jit(jax.grad(loss))(1.0, np.array([np.nan, 1.0]))
    assert_allclose(grad, -np.exp(-np.tanh(1)) / np.cosh(1) ** 2, rtol=1e-3)


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5(), RK4(20)], ids=repr)
def test_no_host_callbacks(solver):
    step = jax.jit(jax.grad(lambda y, t: odeint(decay, y, t, solver=solver).sum()))
    assert "callback" not in step.lower(1.0, jnp.arange(3.0)).as_text()
