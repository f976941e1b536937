"""A failed lane that the loss masks out neither contributes to a gradient nor spoils it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import RK4, Dopri5, JaxDopri5, solve

TOL = dict(rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    "solver",
    [JaxDopri5(), Dopri5(checkpoints=2), RK4(20, checkpoints=3)],
    ids=repr,
)
@pytest.mark.unoptimized
def test_failed_lanes_leave_the_others_alone(solver):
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
@pytest.mark.unoptimized
def test_a_nan_context_does_not_reach_a_shared_parameter(solver):
    def loss(w, contexts):
        def lane(context):
            return solve(lambda y, t: -jnp.tanh(w * context) * y, 1.0, [0, 1], solver=solver)

        solution = jax.vmap(lane)(contexts)
        return jnp.where(solution.ok, solution.ys[:, -1], 0).sum()

    grad = jax.jit(jax.grad(loss))(1.0, np.array([np.nan, 1.0]))
    assert_allclose(grad, -np.exp(-np.tanh(1)) / np.cosh(1) ** 2, rtol=1e-3)
