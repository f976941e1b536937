"""A state that both sides push onto a switch slides along it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import Adams, Dopri5, SolveError, Status, odeint, solve


def assert_same_with_gradient(solved, exact, *args, tolerance=2e-5):
    pairs = (jax.jit(jax.value_and_grad(fn))(*args) for fn in (solved, exact))
    for actual, desired in zip(*pairs, strict=True):
        assert_allclose(actual, desired, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("solver", [Dopri5(), Adams()], ids=repr)
def test_an_oscillator_with_dry_friction_loses_height_and_sticks(solver):
    def solved(p):
        def field(y, t):
            return jnp.stack([y[1], -y[0] - p[1] * jnp.sign(y[1])])

        return odeint(field, jnp.stack([p[0], 0]), [0, 30], solver=solver)[-1, 0]

    p = jnp.array([1, 0.085])
    assert_same_with_gradient(solved, lambda p: p[0] - 12 * p[1], p, tolerance=3e-4)


def test_a_block_breaks_loose_when_a_force_grows_or_jumps():
    def solved(p):
        def field(v, t):
            return p[0] * t + jnp.where(t > p[2], 5, 0.0) - p[1] * jnp.sign(v)

        return odeint(field, 0.05, [0, 3])[-1]

    def exact(p):
        loose = jnp.minimum(p[1] / p[0], p[2])
        return p[0] * (9 - loose**2) / 2 - p[1] * (3 - loose) + 5 * (3 - p[2])

    def total(fn):
        return lambda ps: jax.vmap(fn)(ps).sum()

    ps = jnp.array([[1, 1.2, 2.5], [0.3, 1.2, 2.0]])
    assert_same_with_gradient(total(solved), total(exact), ps)


def test_sliding_along_a_curve():
    def solved(radius):
        def field(y, t):
            return jnp.stack([-y[1], y[0]]) + jnp.where(y @ y < radius**2, 1, -2.0) * y

        return odeint(field, jnp.array([0.1, 0]), [0, 7])[-1, 0]

    assert_same_with_gradient(solved, lambda radius: radius * jnp.cos(7.0), 0.8)


def test_several_bodies_stick_one_after_another():
    def solved(p):
        def field(y, t):
            return y[1], p[0] - p[1] * jnp.sign(y[1])

        return odeint(field, (jnp.zeros(4), p[2] * jnp.array([1, 2, 2, 3.0])), [0, 9])[0][-1].sum()

    def exact(p):
        return 18 * p[2] ** 2 / (2 * (p[1] - p[0]))

    assert_same_with_gradient(solved, exact, jnp.array([0.3, 1, 1.1]))


def test_sliding_between_two_stairs():
    def solved(width):
        return odeint(lambda y, t: 2.5 - jnp.floor(y / width), 0.0, [0, 9])[-1]

    assert_same_with_gradient(solved, lambda width: 3 * width, 0.7)


def test_an_epidemic_is_held_at_the_level_that_triggers_a_lockdown():
    def ill(alarm, free):
        def field(y, t):
            infections = jnp.where(y[1] > alarm, 0.1, free) * y[0] * y[1]
            return jnp.stack(
                [y[2] / 180 - infections, infections - y[1] / 6, y[1] / 6 - y[2] / 180]
            )

        return odeint(field, jnp.array([0.99, 0.01, 0]), [0, 40])[-1, 1]

    held = jax.jit(ill)
    for alarm, free in np.random.default_rng(0).uniform([0.02, 0.3], [0.04, 0.5], (10, 2)):
        assert_allclose(held(alarm, free), alarm, rtol=1e-5)


@pytest.mark.unoptimized
def test_forward_mode_follows_the_sliding():
    def solved(c):
        return odeint(lambda y, t: jnp.where(y < c**2, 1, -1.0), 0.0, [0, 3])[-1]

    assert_allclose(jax.jit(lambda c: jax.jvp(solved, [c], [1.0]))(1.1), (1.21, 2.2), rtol=1e-5)


@jax.custom_vjp
def reverse_only(x):
    return x


reverse_only.defvjp(lambda x: (x, None), lambda _, bar: (bar,))

BEYOND = {
    "too many": (lambda y, t: -jnp.sign(y), np.linspace(0.1, 0.5, 17)),
    "jumps that interact": (lambda y, t: -jnp.sign(y) * (3 + jnp.sign(y)[::-1]), [0.1, 0.5]),
    "no forward mode": (lambda y, t: -jnp.sign(y) + reverse_only(y), [0.1]),
}


@pytest.mark.parametrize("name", BEYOND)
def test_sliding_that_cannot_be_followed_says_so(name):
    field, y0 = BEYOND[name]
    solution = solve(field, jnp.array(y0, float), [0, 2])
    assert solution.status == Status.SLIDING
    with pytest.raises(SolveError, match="sliding along a switch"):
        solution.check()


def test_a_controller_with_anti_windup_slides_along_the_kink_of_its_saturation():
    """The values are from small fixed steps in float64, and their central differences."""

    def end(gain):
        def field(y, t):
            demand = gain * (1 - y[0]) + y[1]
            supply = jnp.clip(demand, -1.2, 1.2)
            return jnp.stack([supply - y[0], jnp.where(supply == demand, 3 * (1 - y[0]), 0)])

        return odeint(field, jnp.zeros(2), [0, 5], mxstep=1000)[-1].sum()

    both = jax.jit(jax.value_and_grad(end))
    for gain in 1.0, 1.0001, 1.001, 0.999:  # Rounding gives each its own number of resets.
        assert_allclose(both(gain), (1.9893, 0.0133), atol=1e-4)
