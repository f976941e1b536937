"""A failed solve never gives a finite wrong number."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import RK4, Dopri5, JaxDopri5, Solution, SolveError, Status, odeint, solve

pytestmark = pytest.mark.core

TOL = dict(rtol=1e-5, atol=1e-5)
adaptive = pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5()], ids=repr)


def decay(y, t):
    return -y


@adaptive
def test_the_step_limit_raises_eagerly_and_gives_nan_when_traced(solver):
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


def test_a_step_limit_that_only_the_adjoint_meets_gives_no_wrong_gradient():
    def end(a):
        return odeint(lambda y, t: a * jnp.cos(40 * t) + 1, 0.0, [0, 1], mxstep=8, **TOL)[1]

    value, grad = jax.jit(jax.value_and_grad(end))(0.0)
    assert_allclose(value, 1, rtol=1e-4)
    assert_allclose(grad, np.sin(40) / 40, atol=1e-3)


def test_a_solve_just_within_the_step_limit_can_be_recomputed():
    def end(y0, mxstep):
        solution = solve(decay, y0, [0, 3], mxstep=mxstep, solver=Dopri5(checkpoints=1), **TOL)
        return solution.ys[1], solution.num_evals

    attempts = int(jax.vjp(lambda y0: end(y0, 100), 1.0, has_aux=True)[2]) // 6
    assert_allclose(jax.grad(end, has_aux=True)(1.0, attempts)[0], np.exp(-3), rtol=1e-3)


@adaptive
def test_outputs_after_a_blow_up_are_nan(solver):
    solution = solve(lambda y, t: y**2, 1.0, [0, 0.5, 0.9, 2, 3], mxstep=50, solver=solver, **TOL)
    assert not solution.ok
    assert_allclose(solution.ys, [1, 2, 10, np.nan, np.nan], rtol=1e-3)


def test_step_underflow_is_named():
    with pytest.raises(SolveError, match="underflow"):
        odeint(lambda y, t: y**2, 1.0, [0, 2], solver=Dopri5())


@pytest.mark.parametrize("solver", [JaxDopri5(), Dopri5(), RK4(20)], ids=repr)
def test_failure_needs_no_host_callback(solver):
    step = jax.jit(jax.grad(lambda y, t: odeint(decay, y, t, solver=solver).sum()))
    assert "callback" not in step.lower(1.0, jnp.arange(3.0)).as_text()


@adaptive
def test_a_failure_says_when_it_happened(solver):
    def blow_up(t):
        return solve(lambda y, t: y**2 * jnp.sign(t), 1.0, t, mxstep=200, solver=solver)

    for sign in 1, -1:
        solution = blow_up(sign * np.array([3, 3.5, 5]))
        assert_allclose(solution.end_time, sign * 4, atol=0.01)
        with pytest.raises(SolveError, match=r"after reaching t = -?(3\.99|4)"):
            solution.check()
    assert 3.5 <= jax.jit(blow_up)(np.array([3, 3.5, 5])).end_time < 4.01
    assert blow_up(np.array([3, 3.1, 3.3])).end_time == np.float32(3.3)


@adaptive
def test_a_step_beyond_the_domain_is_retried_and_not_blamed_on_the_step_limit(solver):
    def grow(end):
        func = lambda y, t: jnp.where(y > 20, jnp.nan, y)  # noqa: E731
        return odeint(func, 1.0, [0, np.log(end)], rtol=1e-4, atol=1e-4, solver=solver)[1]

    assert_allclose(grow(19.9), 19.9, rtol=1e-3)
    if solver == JaxDopri5():
        with pytest.raises(SolveError, match=r"NON_FINITE.* t = 2\.99"):
            grow(21)


def test_a_solution_is_a_pytree_of_its_parts():
    lane = lambda end: solve(decay, 1.0, [0, end], solver=RK4(1))  # noqa: E731
    solution = jax.vmap(lane, out_axes=Solution(1, 0, 0, 0, end_time=0))(jnp.ones(2))
    assert_array_equal(solution.ys[0], [1, 1])
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(solution)]
    assert paths == [".ys", ".status", ".num_steps", ".num_evals", ".end_time"]
    assert_array_equal(dataclasses.replace(solution, ys=None).end_time, [1, 1])
    assert_array_equal(pickle.loads(pickle.dumps(solution)).end_time, [1, 1])
