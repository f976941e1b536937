"""With default tolerances, the units of the state and of time do not matter."""

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from hk_ode import Diffrax, JaxDopri5, odeint

both = pytest.mark.parametrize(
    "solver", [JaxDopri5(), Diffrax(diffrax.Tsit5())], ids=lambda s: type(s).__name__
)

# Each is a field of `(xp, y, t, a)`, its start and its end time.
PROBLEMS = {
    "a seed grows": (lambda xp, y, t, a: [a * y[0] * (1 - y[0]), -y[1]], [1e-9, 1], 20),
    "a spring settles": (lambda xp, y, t, a: [y[1], 9 * (a - y[0]) - 2 * y[1]], [0, 0], 30),
    "a ramp starts late": (
        lambda xp, y, t, a: [a * xp.maximum(t - 3.6, 0) - y[0], y[0] - y[1]],
        [0, 0],
        4,
    ),
    "a ramp meets a trace": (
        lambda xp, y, t, a: [a * xp.maximum(t - 3.6, 0) - y[0], y[0] - y[1]],
        [1e-15, 1e-12],
        4,
    ),
    "a slope is only rounding": (
        lambda xp, y, t, a: [xp.sin(t) - a * y[0], xp.sin(y[0]) ** 2 + xp.cos(y[0]) ** 2 - 1],
        [1, 0],
        5,
    ),
}
UNITS = [(1, 1, 1)] + [
    units for x in (1e-9, 1e9) for units in [(x, x, 1), (x, 1, 1), (1, x, 1), (1, 1, x)]
]


def exact_end(name, a):
    field, y0, end = PROBLEMS[name]
    options = dict(rtol=1e-12, atol=[1e-20 if y else 1e-14 for y in y0], max_step=0.2)
    return solve_ivp(lambda t, y: field(np, y, t, a), (0, end), y0, "DOP853", **options).y[:, -1]


@both
def test_values_and_gradients_in_any_units(solver):
    fields = [lambda *x, f=f: jnp.stack(f(jnp, *x)) for f, _, _ in PROBLEMS.values()]

    @jax.jit
    def run(number, y0, end, units):
        scale, second = units[:2], units[2]

        def first_entry(a):
            def func(y, t):
                return jax.lax.switch(number, fields, y / scale, t / second, a) * scale / second

            y = odeint(func, y0 * scale, [0, end * second], solver=solver)[1] / scale
            return y[0], y

        return jax.grad(first_entry, has_aux=True)(1.0)

    # The errors of the seed's steps add up over 20 doublings, and diffrax takes longer steps.
    bound = 1e-5 if solver == JaxDopri5() else 1e-4
    for number, (name, (_, y0, end)) in enumerate(PROBLEMS.items()):
        value, slope = (
            exact_end(name, 1),
            (exact_end(name, 1.0001) - exact_end(name, 0.9999)) / 2e-4,
        )
        for units in UNITS:
            gradient, y = run(number, np.float32(y0), np.float32(end), np.float32(units))
            assert_allclose(y, value, bound, bound, err_msg=f"{name}, {units}")
            assert_allclose(gradient, slope[0], 3 * bound, bound, err_msg=f"{name}, {units}")


def test_the_gradient_of_a_circuit_in_farads_and_henries():
    def voltage(parts):
        func = lambda y, t: [y[1] / parts[0], -(y[0] + parts[2] * y[1]) / parts[1]]  # noqa: E731
        return odeint(func, jnp.array([1.0, 0]), [0, 1e-6], solver=JaxDopri5())[1, 0]

    def exact(parts):
        decay = parts[2] / (2 * parts[1])
        rate = jnp.sqrt(1 / (parts[0] * parts[1]) - decay**2)
        return jnp.exp(-decay * 1e-6) * (jnp.cos(rate * 1e-6) + decay / rate * jnp.sin(rate * 1e-6))

    parts = np.array([1e-9, 1e-6, 2])
    with jax.enable_x64():
        expected = np.asarray(jax.grad(exact)(parts))
    assert_allclose(jax.jit(jax.grad(voltage))(parts), expected, rtol=2e-4)


@both
def test_a_large_entry_that_decays_keeps_its_absolute_accuracy(solver):
    ys = odeint(lambda y, t: -y, 1e6, [0, 14, 30], solver=solver)
    assert_allclose(ys, 1e6 * np.exp([0, -14, -30]), rtol=2e-5, atol=2e-6)


def test_an_implicit_solver_follows_the_sizes_too(x64):
    func = lambda y, t: [y[0] * (1 - y[0]), 1e4 * (y[0] - y[1])]  # noqa: E731
    end = odeint(func, jnp.array([1e-9, 0]), [0, 20], solver=Diffrax(diffrax.Kvaerno5()))[1]
    assert_allclose(end, 1 / (1 + 1e9 * np.exp(-20)), rtol=1e-3)


@both
def test_an_atol_that_is_given_is_absolute(solver):
    def evaluations(atol):
        calls = []

        def func(y, t):
            jax.debug.callback(calls.append, t)
            return 1e-9 * jnp.cos(20 * t)

        odeint(func, 0.0, [0, 1], atol=atol, solver=solver)
        jax.effects_barrier()
        return len(calls)

    assert evaluations(1e-6) < evaluations(None) / 1.5


def test_the_backward_solve_returns_to_a_small_start_from_a_large_peak():
    def field(xp, y, rate):
        new = rate * y[0] * y[2]
        return xp.stack([-new, new - 3 * y[1], 0.01 * y[1] - 3 * y[2]])

    y0, t = np.array([3.5e8, 0, 0.3]), np.linspace(0, 5.7, 6)

    def exact(rate):
        options = {"t_eval": t, "rtol": 1e-11, "atol": 1e-12}
        return solve_ivp(lambda _, y: field(np, y, rate), t[[0, -1]], y0, **options).y[0].sum()

    def solved(rate):
        return odeint(lambda y, _: field(jnp, y, rate), y0, t)[:, 0].sum()

    slope = (exact(1.7e-5 + 1e-10) - exact(1.7e-5 - 1e-10)) / 2e-10
    assert_allclose(jax.jit(jax.grad(solved))(1.7e-5), slope, rtol=2e-4)
