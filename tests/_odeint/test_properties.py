"""Seeded random problems: a result agrees with the closed form, or failure is reported.

Every element follows y' = a y^2 cos t, so y = y0 / (1 - a y0 (sin t - sin t0)), which may blow up.
A seed draws one program, which then meets many random inputs.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import RK4, Bosh3, Dopri5, JaxDopri5, Status, Tsit5, solve

SOLVERS = [JaxDopri5(), Dopri5(checkpoints=5), Tsit5(), Bosh3(), JaxDopri5(), RK4(100)]
LANES = 3


def random_tree(rng, depth=2):
    """Returns a random pytree of shapes and dtypes."""
    if depth == 0 or rng.random() < 0.3:
        shape = tuple(rng.integers(1, 3, rng.integers(3)).tolist())
        return jax.ShapeDtypeStruct(shape, rng.choice([np.float32, np.float64]))
    a, b = random_tree(rng, depth - 1), random_tree(rng, depth - 1)
    return [(a, b), [a, None, b], {"b": a, "a": b}][rng.integers(3)]


def random_times(rng, count):
    gaps = rng.exponential(0.5, count) * (rng.random(count) < 0.8) * rng.choice([-1, 1])
    t = rng.normal(0, 3) + gaps.cumsum()
    return (rng.permutation(t) if rng.random() < 0.1 else t).astype(np.float32).astype(float)


def random_program(rng, solver):
    """Returns lanewise gradients for `(a, y0, t)` and the solution, in a random order of steps."""

    def maybe_jit(fn):
        return jax.jit(fn) if rng.random() < 0.5 else fn

    def lane(a, y0, t, weights):
        def func(y, t):
            return jax.tree.map(lambda y: a * y**2 * jnp.cos(t), y)

        solution = solve(func, y0, t, rtol=1e-6, atol=1e-6, mxstep=300, solver=solver)
        sums = sum(y.reshape(len(t), -1).sum(1) for y in jax.tree.leaves(solution.ys))
        return jnp.where(weights != 0, sums * weights, 0).sum(), solution

    if rng.random() < 0.3:
        return jax.jit(jax.vmap(maybe_jit(jax.grad(maybe_jit(lane), range(3), has_aux=True))))
    lanes = maybe_jit(jax.vmap(maybe_jit(lane)))

    def loss(*args):
        losses, solution = lanes(*args)
        return losses.sum(), solution

    return jax.jit(jax.grad(loss, range(3), has_aux=True))


def flat(tree, axes):
    return np.concatenate([x.reshape(*x.shape[:axes], -1) for x in jax.tree.leaves(tree)], -1)


def check_lane(a, y0, t, weights, grads, solution, may_lose_gradient):
    """Returns whether the gradient was compared."""
    ys = flat(solution.ys, 1)
    reached = np.isfinite(ys).all(1)
    assert solution.ok == reached.all()
    if (np.diff(t) > 0).any() and (np.diff(t) < 0).any():
        assert solution.status == Status.BAD_TIMES
        assert not reached.any()
        return False

    def denominator(t_now):
        return 1 - a * y0 * (np.sin(t_now) - np.sin(t[0]))[:, None]

    closest = np.array([denominator(np.linspace(t[0], end, 200)).min() for end in t])
    assert not reached[closest < -0.01].any()
    tame = closest > 0.1
    assert reached[tame].all()
    exact = y0 / denominator(t)
    assert_allclose(ys[tame], exact[tame], rtol=3e-3, atol=1e-4)

    a_bar, y0_bar, t_bar = grads
    got = np.hstack([a_bar, flat(y0_bar, 0), t_bar])
    if weights[~reached].any():
        assert np.isnan(a_bar) and np.isnan(flat(y0_bar, 0)).all()
    if weights[~tame].any() or (may_lose_gradient and np.isnan(a_bar)):
        return False
    squares = weights * (exact**2).sum(1)
    expected = np.hstack(
        [
            squares @ (np.sin(t) - np.sin(t[0])),
            weights @ denominator(t) ** -2,
            a * np.cos(t) * np.hstack([-squares[1:].sum(), squares[1:]]),
        ]
    )
    assert_allclose(got, expected, atol=1e-2 * np.abs(expected).max())
    return True


@pytest.mark.parametrize("seed", range(6))
def test_a_random_solve_is_right_or_reports_failure(seed, x64, standard_promotion):
    rng, solver = np.random.default_rng(seed), SOLVERS[seed % len(SOLVERS)]
    program, tree, count = random_program(rng, solver), random_tree(rng), rng.integers(2, 7)
    compared = 0
    for _ in range(30):
        a = rng.normal(0, 0.7, LANES)
        y0 = jax.tree.map(lambda x: rng.normal(size=(LANES, *x.shape)).astype(x.dtype), tree)
        t = np.array([random_times(rng, count) for _ in range(LANES)])
        weights = rng.normal(size=t.shape) * (rng.random(t.shape) < 0.6)
        weights *= 10.0 ** rng.integers(-6, 6, (LANES, 1))
        grads, solution = jax.device_get(program(a, y0, t, weights))
        assert jax.tree.map(lambda x: x.dtype, solution.ys) == jax.tree.map(lambda x: x.dtype, y0)
        for i in range(LANES):
            lane = jax.tree.map(lambda x, i=i: x[i], (a, flat(y0, 1), t, weights, grads, solution))
            compared += check_lane(*lane, may_lose_gradient=solver == JaxDopri5())
    assert compared >= 30
