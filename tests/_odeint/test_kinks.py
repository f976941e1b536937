"""Values and gradients meet the promised accuracy where the derivative of the field jumps."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm
from scipy.optimize import brentq

from hk_ode import Adams, Bosh3, Dopri5, Dopri8, Tsit5, odeint, solve

SOLVERS = [Dopri5(), Tsit5(), Bosh3(), Dopri8(), Adams()]
PROMISE = 1000  # The promised error bound, as a multiple of the tolerance.


def name_of(solver):
    return type(solver).__name__


def tolerances(result, exact):
    return np.max(np.abs(result - exact) / (1e-6 * (1 + np.abs(exact))))


KNOTS, LEVELS = np.linspace(0, 3, 12, dtype="f"), np.cos(2.4 * np.arange(12), dtype="f")

# Each case has a field of two entries that takes a parameter and NumPy or JAX, an initial state and
# a span.
FIELDS = {
    "contact": (lambda y, t, p, xp: (y[1], 1000 * p * xp.maximum(-y[0], 0) - 9.81), (1, 0), 2),
    "clip": (lambda y, t, p, xp: (y[1], -p * xp.clip(3 * y[0], -1, 1)), (1, 0), 10),
    "abs": (lambda y, t, p, xp: (y[1], -y[0] - p * xp.abs(y[0]) / 2), (1, 0), 10),
    "table": (lambda y, t, p, xp: (2 + p * xp.interp(y[0], KNOTS, LEVELS), y[0]), (0.1, 0), 1),
    "from zero": (lambda y, t, p, xp: (1 - 5 * p * xp.maximum(y[0] - 0.5, 0), y[0]), (0, 0), 1),
    "late ramp": (lambda y, t, p, xp: (xp.maximum(t - 3.6 * p, 0) - y[0], y[0]), (0, 0), 4),
}


@pytest.fixture(scope="module")
def exact():
    """For each field, the final sum and its gradient with respect to the start and parameter."""

    def answers(field, y0, span):
        def end(x):
            func = lambda t, y: field(y, t, x[2], np)  # noqa: E731
            return (
                solve_ivp(func, (0, span), x[:2], "DOP853", rtol=1e-12, atol=1e-12).y[:, -1].sum()
            )

        x = np.array([*y0, 1.0])
        return np.array([end(x), *((end(x + d) - end(x - d)) / 4e-5 for d in 2e-5 * np.eye(3))])

    return {name: answers(*case) for name, case in FIELDS.items()}


@pytest.mark.parametrize("solver", SOLVERS, ids=name_of)
def test_values_and_gradients_are_right_through_kinks(solver, exact):
    branches = [lambda *x, f=f: jnp.stack(f(*x, jnp)) for f, _, _ in FIELDS.values()]

    @jax.jit
    @jax.value_and_grad
    def end(x, case, span):
        func = lambda y, t: jax.lax.switch(case, branches, y, t, x[2])  # noqa: E731
        return odeint(func, x[:2], [0, span], solver=solver)[-1].sum()

    for case, (name, (_, y0, span)) in enumerate(FIELDS.items()):
        result = np.r_[end(np.float32([*y0, 1]), case, float(span))]
        assert tolerances(result, exact[name]) < PROMISE, name


@pytest.mark.parametrize("solver", [Dopri5(), Tsit5()], ids=name_of)
def test_a_plain_solve_is_right_after_many_contacts(solver):
    """An elastic ball is back at its height after each period."""
    heights, gravity, rate = np.linspace(0.5, 2, 16), 9.81, 30.0
    speeds = np.sqrt(2 * gravity * heights)
    periods = 2 * speeds / gravity + 2 * (np.pi - np.arctan(speeds * rate / gravity)) / rate

    def end(height, span):
        func = lambda y, t: (y[1], rate**2 * jnp.maximum(-y[0], 0) - gravity)  # noqa: E731
        return jnp.stack(odeint(func, (height, 0.0), [0, span], solver=solver))[:, -1]

    ends = jax.jit(jax.vmap(end))(heights, 4 * periods)
    assert tolerances(ends, np.stack([heights, 0 * heights], 1)) < PROMISE


def network(seed, rows, width):
    rng = np.random.default_rng(seed)
    y0, first, last = (rng.normal(size=s) for s in ((rows, 4), (4, width), (width, 4)))
    return np.float32(y0), np.float32(first / 2), np.float32(last / width**0.5)


def exact_gradient(y, first, last):
    """The gradient of a row's sum at time 3. Between kinks, the flow is a matrix exponential."""
    y, first, last = (np.float64(x) for x in (y, first, last))
    t, jacobian, active = 0, np.eye(4), y @ first > 0
    while t < 3:
        matrix, h = (first * active) @ last, min(0.02, 3 - t)

        def unit_input(time, unit, y=y, matrix=matrix):
            return y @ expm(time * matrix) @ first[:, unit]

        crossed = np.flatnonzero((unit_input(h, slice(None)) > 0) != active)
        if crossed.size:
            h, unit = min((brentq(unit_input, 1e-10, h, (j,), 1e-13), j) for j in crossed)
            active[unit] ^= True
        flow = expm(h * matrix)
        t, y, jacobian = t + h, y @ flow, jacobian @ flow
    return jacobian.sum(1)


def network_gradient(solver, **options):
    def loss(y0, first, last):
        func = lambda y, t: jax.nn.relu(y @ first) @ last  # noqa: E731
        return odeint(func, y0, [0, 3], solver=solver, **options)[-1].sum()

    return jax.jit(lambda *x: jax.grad(loss, (0, 1, 2))(*x)[0])


@pytest.fixture(scope="module")
def networks():
    drawn = [network(seed, 1, 32) for seed in range(20)]
    return [(x, exact_gradient(x[0][0], *x[1:])) for x in drawn]


@pytest.mark.parametrize("solver", [Dopri5(), Tsit5()], ids=name_of)
def test_relu_networks_have_the_right_gradient(solver, networks):
    """The step limit would suffice for the value, but not for every step that the kinks need."""
    gradient = network_gradient(solver, mxstep=250)
    assert all(tolerances(gradient(*x)[0], exact) < PROMISE for x, exact in networks)


@pytest.mark.parametrize("solver", [Adams(checkpoints=4096)], ids=name_of)
def test_a_batch_with_thousands_of_kinks_in_one_state_has_the_right_gradient(solver):
    y0, *weights = network(0, 128, 64)
    exact = np.array([exact_gradient(y, *weights) for y in y0[:32]])
    assert tolerances(network_gradient(solver)(y0, *weights)[:32], exact) < PROMISE


@pytest.mark.parametrize("solver", [Dopri5()], ids=name_of)
def test_a_guard_that_is_never_active_costs_no_accuracy(solver):
    def end(a):
        func = lambda y, t: 1 - 0.05 * jnp.maximum(y, 0) + a * jnp.cos(200 * t)  # noqa: E731
        return odeint(func, 10.0, [0, 10], solver=solver)[-1]

    exact = ((np.exp(2000j) - np.exp(-0.5)) / (0.05 + 200j)).real
    assert tolerances(jax.jit(jax.grad(end))(0.0), exact) < 30


@pytest.mark.parametrize("solver", [Dopri5(), Tsit5()], ids=name_of)
def test_a_kink_is_found_by_bisection(solver):
    """The step shrinks from 1 to 1e-6 in 20 halvings, and grows again in about half as many."""

    def end(level):
        func = lambda y, t: 1 - jnp.maximum(y - level, 0)  # noqa: E731
        solution = solve(func, 0.25, [0, level - 0.15], solver=solver)
        return solution.ys[-1], solution.num_evals

    levels = np.linspace(0.5, 2, 64, dtype="f")
    gradients, evals = jax.jit(jax.vmap(jax.grad(end, has_aux=True)))(levels)
    assert tolerances(gradients, 1) < 30
    assert evals.mean() < 6 * 35


def test_a_derivative_that_overflows_in_one_entry_does_not_stall_the_others():
    def end(start):
        func = lambda y, t: jnp.stack([-jax.nn.relu(y[0]), 100 * y[1]])  # noqa: E731
        return odeint(func, jnp.stack([start, start - 1]), [0, 2], solver=Dopri5())[-1, 0]

    assert tolerances(jax.jit(jax.grad(end))(1.0), np.exp(-2)) < 30


def ramp_errors(solver, ramp, widths):
    """The errors of a decay's value, and of its derivative with respect to the time of a ramp."""
    rng = np.random.default_rng(0)
    rate, start = np.float32(rng.uniform((0.5, 0.5), (10, 0.95), (len(widths), 2)).T)
    widths = np.float32(widths)

    def end(start, rate, width):
        func = lambda y, t: (ramp(t, y[1], start, width) - rate * y[0], 1.0)  # noqa: E731
        return odeint(func, (10.0, 0.0), [0, 1], solver=solver)[0][-1]

    value, gradient = jax.jit(jax.vmap(jax.value_and_grad(end)))(start, rate, widths)
    rate, start = np.float64(rate), np.float64(start)
    left = np.exp(rate * (start - 1)) * np.expm1(rate * widths) / (rate * widths)
    return tolerances(value, 10 * np.exp(-rate) + (1 - left) / rate), tolerances(gradient, -left)


def test_a_differentiated_solve_does_not_step_over_a_short_ramp_in_the_state():
    """After a decay, the error estimate of Dopri5 nearly cancels for a ramp early in the step."""
    ramp = lambda t, clock, start, width: jnp.clip((clock - start) / width, 0, 1)  # noqa: E731
    value, gradient = ramp_errors(Dopri5(), ramp, np.geomspace(2e-4, 1e-2, 200))
    assert value < 30 and gradient < PROMISE


RAMPS = {
    "clip": lambda x: jnp.clip(x, 0, 1),
    "relu": lambda x: jnp.minimum(jax.nn.relu(x), 1),
    "relu6": lambda x: jax.nn.relu6(6 * x) / 6,
    "where": lambda x: jnp.where(x < 0, 0, jnp.where(x > 1, 1, x)),
}


@pytest.mark.parametrize("name", RAMPS)
def test_a_ramp_in_time_is_right_however_steep(name):
    ramp = lambda t, clock, start, width: RAMPS[name]((t - start) / width)  # noqa: E731
    assert max(ramp_errors(None, ramp, np.geomspace(1e-9, 1e-2, 64))) < 100
