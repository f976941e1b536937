"""Reverse-mode derivatives of derivatives, against those of closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import RK4, Dopri5, Event, Jumps, odeint, solve

STARTS = np.float32([0.2, 0.5, 1.5])


def logistic(solver):
    def solved(p, y0):
        return odeint(lambda y, t: p[0] * y * (1 - y), y0, [0.0, 0.5, p[1]], solver=solver)[1:]

    return solved


def closed_form(p, y0):
    return 1 / (1 + (1 / y0 - 1) * jnp.exp(-p[0] * jnp.stack([0.5, p[1]])))


def gradient_penalty(model, p):
    slope = jax.grad(lambda y0: (model(p, y0) ** 2).sum())
    return (jax.vmap(slope)(STARTS) ** 2).sum()


def meta_learning(model, p):
    def task(y0):
        loss = jax.jit(lambda p: ((model(p, y0) - 0.5) ** 2).sum())
        return loss(p - 0.3 * jax.grad(loss)(p))

    return jax.vmap(task)(STARTS).sum()


def forward_mode_penalty(model, p):
    return (jax.jacfwd(model, 1)(p, 0.2) ** 2).sum()


@pytest.mark.unoptimized
@pytest.mark.parametrize(
    "outer, solver",
    [
        (gradient_penalty, Dopri5(checkpoints=2)),
        (meta_learning, RK4(8)),
        (forward_mode_penalty, RK4(8)),
    ],
)
def test_grad_of_a_derivative(outer, solver):
    got, exact = (
        jax.jit(jax.value_and_grad(outer, 1), static_argnums=0)(model, jnp.array([1.3, 1.2]))
        for model in (logistic(solver), closed_form)
    )
    assert_allclose(np.hstack(got), np.hstack(exact), rtol=2e-4)


@pytest.mark.unoptimized
def test_grad_of_grad_passes_through_the_times_of_jumps_and_events():
    """y decays from 1, gains 1 at a time, and ends the solve at 1/4."""

    def solved(p):
        jumps, floor = Jumps(p[1:], lambda y, t, i: y + 1), Event(lambda y, t: y - 0.25)
        options = {"jumps": jumps, "events": floor, "solver": RK4(200)}
        return solve(lambda y, t: -p[0] * y, 1.0, [0, 4], **options).end_time

    def exact(p):
        return p[1] + jnp.log(4 * (jnp.exp(-p[0] * p[1]) + 1)) / p[0]

    def second(fn):
        return jax.jit(jax.grad(lambda p: (jax.grad(fn)(p) ** 2).sum()))(jnp.array([1.1, 0.4]))

    assert_allclose(second(solved), second(exact), rtol=2e-4, atol=1e-4)


@pytest.mark.unoptimized
def test_a_third_derivative_in_reverse_mode_is_refused():
    def end(k):
        return odeint(lambda y, t: -k * y, 1.0, [0, 1], solver=RK4(2))[-1]

    with pytest.raises(ValueError, match=r"up to the second.*forward mode"):
        jax.eval_shape(jax.grad(jax.grad(jax.grad(end))), 1.0)
