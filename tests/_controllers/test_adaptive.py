"""The tolerance covers every entry of the state, at any scale."""

import diffrax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hk_ode
from hk_ode import RK4, Adams, Bosh3, Diffrax, Dopri5, JaxDopri5, Status, Tsit5, odeint, solve

each_loop = pytest.mark.parametrize(
    "solver", [Dopri5(), JaxDopri5(), Diffrax(diffrax.Tsit5())], ids=lambda s: type(s).__name__
)


def error_of_the_fast_rotation(solver, rows):
    rates = np.r_[30, np.full(rows - 1, 0.1)].astype(np.complex64)
    y0 = jnp.ones(rows, jnp.complex64)
    ys = odeint(lambda y, t: 1j * rates * y, y0, [0, 1], rtol=1e-3, atol=1e-3, solver=solver)
    return abs(ys[-1, 0] - np.exp(30j))


@pytest.mark.parametrize(
    "solver", [Dopri5(), Diffrax(diffrax.Dopri5())], ids=lambda s: type(s).__name__
)
def test_a_hard_row_is_as_accurate_among_easy_ones_as_alone(solver):
    alone = error_of_the_fast_rotation(solver, 1)
    assert error_of_the_fast_rotation(solver, 4096) < 1.05 * alone < 0.2


def test_the_root_mean_square_lets_easy_rows_hide_a_hard_one():
    assert error_of_the_fast_rotation(Dopri5(norm="rms"), 4096) > 1


def test_a_log_density_does_not_depend_on_the_other_rows():
    @hk.transform
    def log_prob(x):
        return hk_ode.CNF(hk_ode.ODEfunc(lambda y, t: -jnp.tanh(10 * y), "exact")).log_prob(x)

    z = np.arcsinh(np.sinh(5) * np.exp(-10)) / 10
    exact = -0.5 * (z**2 + np.log(2 * np.pi)) + np.log(np.tanh(10 * z) / np.tanh(5))
    x = np.r_[0.5, np.full(65535, 3)].astype(np.float32)[:, None]
    crowded, alone = (log_prob.apply({}, None, rows)[0] for rows in (x, x[:1]))
    assert_allclose(crowded, exact, atol=0.01)
    assert_allclose(crowded, alone, atol=1e-3)


def test_nan_in_one_entry_of_many_is_not_lost_in_the_maximum():
    limits = np.r_[np.full(5000, 9), 0.5, np.full(5000, 9)].astype(np.float32)
    solution = solve(lambda y, t: jnp.sqrt(limits - t), 0 * limits, [0, 1], solver=Dopri5())
    assert solution.status == Status.NON_FINITE
    assert_allclose(solution.end_time, 0.5, atol=1e-3)


@each_loop
def test_atol_may_be_a_pytree_like_the_state(solver):
    def end(rate):
        def func(y, t):
            return {
                "large": 0 * y["large"],
                "mixed": jnp.stack([0, rate * 1e-9 * jnp.cos(rate * t)]),
            }

        y0, atol = {"large": jnp.ones(3), "mixed": jnp.zeros(2)}, {"large": 1, "mixed": [1, 1e-15]}
        return odeint(func, y0, [0, 1], rtol=1e-6, atol=atol, solver=solver)["mixed"][-1, 1] * 1e9

    assert_allclose(jax.jit(jax.value_and_grad(end))(20.0), [np.sin(20), np.cos(20)], atol=1e-3)


def test_a_flow_takes_one_atol_for_its_rows_and_one_for_its_integrals():
    @hk.transform
    def steps(atol, logpx):
        cnf = hk_ode.CNF(hk_ode.ODEfunc(lambda y, t: jnp.cos(20 * t) * y, "exact"), atol=atol)
        return cnf.solve(jnp.zeros((3, 2)), logpx).solution.num_steps

    def count(atol, logpx):
        return steps.apply({}, None, atol, logpx)

    assert count((1, 1e-7), jnp.zeros(3)) > count((1, 1e-7), None)


@each_loop
def test_one_leaf_may_have_no_atol_beside_one_that_has(solver):
    func = lambda y, t: (-y[0], -y[1])  # noqa: E731
    ys = odeint(func, (1.0, 1e-2), [0, 10], atol=(0, 1e-6), solver=solver)
    assert_allclose([ys[0][1], ys[1][1]], np.exp(-10) * np.array([1, 1e-2]), rtol=1e-3)


@each_loop
def test_atol_may_be_zero(solver):
    def end(y0):
        func = lambda y, t: (-y[0], 100.0)  # noqa: E731
        return odeint(func, (y0, 0.0), [0, 60], atol=0, solver=solver)[0][-1]

    assert_allclose(jax.jit(jax.value_and_grad(end))(1.0), np.exp(-60), rtol=1e-3)


@pytest.mark.parametrize("solver", [Dopri5(), Tsit5(), Bosh3()], ids=repr)
def test_a_pulse_is_found_while_the_state_rests_or_moves_steadily(solver):
    def area(start, drift):
        func = lambda y, t: drift + jnp.float32((start < t) & (t < start + 1))  # noqa: E731
        return odeint(func, 0.0, np.linspace(0, 10, 101), solver=solver)[-1] - 10 * drift

    starts, drifts = np.tile(np.arange(1, 90) / 10, 2), np.repeat([0, 0.1], 89)
    assert_allclose(jax.jit(jax.vmap(area))(starts, drifts), 1, atol=2e-3)


@pytest.mark.parametrize("solver", [Dopri5(), Adams(), RK4(1000)], ids=repr)
def test_increments_below_the_rounding_of_the_state_add_up(solver):
    ys = odeint(lambda y, t: 1e-3, 1000.0, [0, 10], hmax=0.01, solver=solver)
    assert_allclose(ys[-1], 1000.01, atol=1e-4, rtol=0)
