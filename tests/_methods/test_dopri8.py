"""What sets Dopri8 apart: few evaluations at tight tolerances, and outputs that keep to them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import solve_ivp

from hk_ode import Dopri5, Dopri8, Event, odeint, solve
from hk_ode._methods.dop853 import DOP853

TIMES = np.linspace(0, 10, 201)


@pytest.mark.core
def test_it_is_cheaper_and_more_accurate_than_dopri5_at_a_tight_tolerance(x64):
    def pull(y, t):
        return jnp.concatenate([y[2:], -y[:2] / (y[:2] @ y[:2]) ** 1.5])

    start = np.array([0.5, 0, 0, np.sqrt(3)])  # An orbit of period 2 pi.
    eighth, fifth = (
        solve(pull, start, [0, 2 * np.pi], rtol=1e-12, atol=1e-12, solver=solver)
        for solver in (Dopri8(), Dopri5())
    )
    assert np.abs(eighth.ys[1] - start).max() < min(np.abs(fifth.ys[1] - start).max(), 1e-10)
    assert eighth.num_evals < fifth.num_evals


def test_outputs_are_right_where_stability_limits_the_steps_and_after_a_kink():
    """In float32, where the interpolant's large coefficients could also cost digits."""

    def lane(rate, corner):
        def field(y, t):
            return -rate * y[0], jnp.abs(t - corner)

        return solve(field, (1.0, 0.0), TIMES, solver=Dopri8()).ys

    rates, corners = np.geomspace(0.1, 500, 200), np.linspace(1, 9, 200)
    decays, areas = jax.jit(jax.vmap(lane))(rates, corners)
    since = TIMES - corners[:, None]
    assert_allclose(decays, np.exp(-np.outer(rates, TIMES)), atol=5e-6)
    assert_allclose(areas, (corners[:, None] ** 2 + since * np.abs(since)) / 2, 1e-4, 1e-4)


@pytest.mark.unoptimized
def test_the_gradient_passes_through_outputs_and_an_event(x64):
    def outputs(rate):
        refill = Event(lambda y, t: y - 0.4, -1, lambda y, t: 2 * y)
        options = {"rtol": 1e-11, "atol": 1e-11, "solver": Dopri8(checkpoints=3)}
        return solve(lambda y, t: -rate * y, 1.0, [0, 0.5, 1.5], events=refill, **options).ys

    exact = [0, -0.5 * np.exp(-0.5), -3 * np.exp(-1.5)]
    assert_allclose(jax.jit(jax.jacrev(outputs))(1.0), exact, atol=1e-10)


def test_its_large_weights_do_not_make_a_long_orbit_drift_in_float32():
    """Weights that are simply rounded leave these up to 5e-3 off."""

    def func(y, t):
        return y[0] * (1 - y[1]), y[1] * (y[0] - 1)

    starts = np.float32([[0.4, 0.35], [1.7, 1.9], [0.5, 1.8]])
    ends = jax.jit(
        jax.vmap(
            lambda y: odeint(lambda y, t: jnp.stack(func(y, t)), y, [0, 500], solver=Dopri8())[1]
        )
    )(starts)
    for start, end in zip(starts.astype(float), ends, strict=True):
        exact = solve_ivp(
            lambda t, y: func(y, t), (0, 500), start, "DOP853", rtol=1e-11, atol=1e-11
        )
        assert_allclose(end, exact.y[:, -1], atol=5e-4)


def test_its_tableau_keeps_the_conditions_of_orders_1_to_3_in_float32():
    tableau = DOP853.rounded(np.dtype("float32"))
    a, b, c = (np.float64(np.float32(x)) for x in (tableau.a, tableau.b, tableau.c))
    assert_allclose([b.sum(), b @ c, b @ c**2], [1, 1 / 2, 1 / 3], rtol=0, atol=4e-9)
    assert_allclose(b @ a @ c, 1 / 6, rtol=0, atol=2e-8)


def test_instability_in_a_decayed_state_is_not_taken_for_rounding_noise():
    def end(start):
        func = lambda y, t: jnp.stack([-y[0], 100 * (y[0] - y[1])])  # noqa: E731
        return odeint(func, jnp.stack([start, 0]), [0, 14], solver=Dopri8())[-1, 1]

    starts = np.linspace(1e6, 1.2e6, 200, dtype=np.float32)
    assert_allclose(jax.jit(jax.vmap(end))(starts), starts * np.exp(-14) / 0.99, rtol=1e-3)
