"""With no options, a gradient of Hutchinson's estimate is as accurate as diffrax's at 1e-5."""

import diffrax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from hk_ode import CNF, Dopri5, ODEfunc, Status

from .tools import KEY, normal

pytestmark = pytest.mark.usefixtures("standard_promotion")

RNG = np.random.default_rng(0)
PARAMS = [np.float32(RNG.normal(size=shape)) for shape in ((1, 16), (16,), (16, 1))]


def field(params, y, t):
    """In one dimension, every Rademacher probe gives the exact divergence."""
    w, b, v = params
    return jnp.tanh(y @ w + b * (1 - 2 * t)) @ v


def test_the_gradient_is_as_accurate_as_that_of_diffrax_in_fewer_evaluations():
    @hk.transform
    def ours(params, x):
        result = CNF(ODEfunc(lambda y, t: field(params, y, t))).solve(x, jnp.zeros(len(x)))
        return (result.x[:, 0] ** 2 / 2 + result.logp).mean(), result.solution.num_evals

    def theirs(params, x, tolerance):
        def rates(t, state, params):
            dy, slope = jax.jvp(lambda y: field(params, y, t), state[:1], (jnp.ones_like(x),))
            return dy, -slope

        controller = diffrax.PIDController(tolerance, tolerance)
        args = diffrax.ODETerm(rates), diffrax.Dopri5(), 0, 1, None, (x, 0 * x), params
        solution = diffrax.diffeqsolve(*args, stepsize_controller=controller)
        z, change = solution.ys
        return (z**2 / 2 + change).mean(), 6 * solution.stats["num_steps"]

    our_gradient = jax.jit(jax.grad(lambda *args: ours.apply({}, KEY, *args), has_aux=True))
    their_gradient = jax.jit(jax.grad(theirs, has_aux=True))
    ratios, costs = [], []
    # The gain of the field and the scale of the data.
    for gain, scale in (0.3, 1), (1, 1), (2, 1), (1, 0.01), (1, 30):
        (w, b, v), x = PARAMS, scale * normal(64, 1)
        params = [w / scale, b, gain * scale * v]
        with jax.enable_x64():
            wide = jax.tree.map(np.float64, (params, x))
            exact = np.asarray(ravel_pytree(their_gradient(*wide, 1e-11)[0])[0])
        results = our_gradient(params, x), their_gradient(params, x, 1e-5)
        errors = [np.linalg.norm(np.asarray(ravel_pytree(g)[0]) - exact) for g, _ in results]
        ratios.append(errors[0] / errors[1])
        costs.append([evals for _, evals in results])
    # The error of either solver varies severalfold from one field to the next.
    assert np.log(ratios).mean() < 0 and max(ratios) < 2
    assert np.less(*np.sum(costs, 0))


@pytest.mark.unoptimized
def test_only_a_derivative_of_an_estimate_with_no_options_is_loosened():
    def counts(differentiated, divergence=None, **options):
        @hk.transform
        def solve(rate):
            result = CNF(ODEfunc(lambda y, t: rate * y, divergence), **options).solve(
                jnp.ones((1, 1)), jnp.zeros(1)
            )
            return result.logp.sum(), result.solution.num_evals

        fn = jax.grad(solve.apply, 2, has_aux=True) if differentiated else solve.apply
        return jax.jit(fn)({}, KEY, 3.0)[1]

    tight = counts(True, solver=Dopri5())
    assert counts(True, "exact") == counts(True, rtol=1e-5) == tight != counts(True)
    assert counts(False) == counts(False, solver=Dopri5())


@pytest.mark.unoptimized
def test_a_step_limit_that_suffices_for_the_value_suffices_for_the_gradient():
    @hk.transform
    def change(rate):
        return CNF(ODEfunc(lambda y, t: rate * y), mxstep=4)(jnp.ones(1), jnp.zeros(()))[1]

    np.testing.assert_allclose(jax.jit(jax.grad(change.apply, 2))({}, KEY, 0.1), -1, rtol=1e-5)


def test_short_steps_do_not_exhaust_a_step_limit_that_suffices_for_dopri5():
    def solution(**options):
        @hk.transform
        def loss(params, x):
            cnf = CNF(ODEfunc(lambda y, t: field(params, y, jnp.sin(3000 * t))), **options)
            result = cnf.solve(x, jnp.zeros(len(x)))
            return result.logp.sum(), (result.solution.num_evals, result.solution.status)

        return jax.jit(jax.grad(loss.apply, 2, has_aux=True))({}, KEY, PARAMS, normal(1, 1))[1]

    evals, status = solution(solver=Dopri5(), mxstep=10**5)
    assert status == solution(mxstep=int(evals) // 6)[1] == Status.OK


def test_a_field_in_bfloat16_trains_without_chasing_its_rounding_noise():
    def gradient(dtype, **options):
        @hk.transform
        def loss(params, x):
            def rounded(y, t):
                return field([p.astype(dtype) for p in params], y.astype(dtype), t.astype(dtype))

            result = CNF(ODEfunc(rounded), **options).solve(x, jnp.zeros(len(x)))
            return (result.x[:, 0] ** 2 / 2 + result.logp).mean(), result.solution.num_evals

        grads, evals = jax.jit(jax.grad(loss.apply, 2, has_aux=True))(
            {}, KEY, PARAMS, normal(64, 1)
        )
        return np.asarray(ravel_pytree(grads)[0]), evals

    exact, tight_evals = gradient(jnp.float32, solver=Dopri5())
    coarse, evals = gradient(jnp.bfloat16)
    assert np.linalg.norm(coarse - exact) < 0.03 * np.linalg.norm(exact)
    assert evals < tight_evals


def gradient_and_status(f):
    """Returns a function that differentiates the loss of a flow with the field `f(p, y, t)`."""

    @hk.transform
    def loss(p, x, *args):
        cnf = CNF(ODEfunc(lambda y, t: f(p, y, t, *args)))
        result = cnf.solve(x, jnp.zeros(len(x)))
        return result.logp.sum(), result.solution.status

    return jax.jit(jax.grad(lambda *args: loss.apply({}, KEY, *args), has_aux=True))


def test_a_field_that_starts_at_zero_has_an_accurate_gradient():
    @hk.transform
    def loss(p, x, frequencies, weights):
        cnf = CNF(ODEfunc(lambda y, t: p * jnp.cos(frequencies * t) * y))
        return (weights * cnf(x, jnp.zeros(len(x)))[0] ** 2).sum() / (2 * weights * x**2).sum()

    gradient, rows = jax.jit(jax.grad(loss.apply, 2)), jnp.arange(256)[:, None]
    # Only the first `count` rows change quickly and enter the loss. The last row is padding.
    for scale, count, frequency in (1, 255, 40), (1, 255, 80), (1, 16, 40), (30, 16, 80):
        x, used = (scale * jnp.asarray(normal(256, 1))).at[-1].set(1e6), rows < count
        result = gradient({}, KEY, 0.0, x, jnp.where(used, frequency, 1.0), 1.0 * used)
        np.testing.assert_allclose(result, np.sin(frequency) / frequency, rtol=3e-3)


def test_a_narrow_feature_gives_an_accurate_gradient_or_a_failure():
    def speed(p, y, t, scale):
        return scale * (1 + p * jnp.tanh(y @ jnp.ones((1, 8))).mean(1, keepdims=True))

    # The row crosses the feature, so the change of its log-density is log((1 - p) / (1 + p)).
    gradient, p = gradient_and_status(speed), 0.3
    for scale in 1e2, 1e3, 1e4:
        result, status = gradient(p, jnp.full((1, 1), -0.4 * scale), scale)
        assert status == Status.OK
        np.testing.assert_allclose(result, -2 / (1 - p**2), rtol=2e-2)
    assert gradient(p, jnp.full((1, 1), -4e6), 1e7)[1] != Status.OK


def test_a_large_jump_in_time_does_not_stop_training():
    def pushed(p, y, t):
        return p * y + 300 * jnp.interp(t, jnp.array([0, 0.7, 0.7, 1]), jnp.array([0.0, 0, 1, 1]))

    result, status = gradient_and_status(pushed)(0.5, jnp.ones((1, 1)))
    assert status == Status.OK
    np.testing.assert_allclose(result, -1, rtol=1e-4)


def test_a_jump_in_time_that_only_the_derivative_shows_is_resolved():
    def gated(p, y, t):
        return p * y * jnp.interp(t, jnp.array([0, 0.7, 0.7, 1]), jnp.array([0.0, 0, 1, 1]))

    result, status = gradient_and_status(gated)(0.0, jnp.ones((1, 1)))
    assert status == Status.OK
    np.testing.assert_allclose(result, -0.3, rtol=5e-3)
