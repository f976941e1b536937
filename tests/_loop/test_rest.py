"""Solves whose last time is infinite."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hk_ode


def test_a_steady_state_with_a_conserved_total_has_its_gradient_even_from_rest():
    def rest(x):
        def field(y, t):
            flux = x[2] * y[0] - x[3] * y[1]
            return jnp.stack([-flux, flux])

        return hk_ode.solve(field, x[:2], jnp.array([0, jnp.inf])).ys[-1, 1]

    def exact(x):
        return (x[0] + x[1]) * x[2] / (x[2] + x[3])

    x = jnp.array([[1, 0, 2, 3], [3, 2, 2, 3], [1e-6, 0, 2e-7, 3e-7], [1e3, 0, 2e6, 3e6]])
    got, want = (jax.jit(jax.vmap(jax.value_and_grad(f)))(x) for f in (rest, exact))
    np.testing.assert_allclose(np.column_stack(got), np.column_stack(want), rtol=1e-4)


def test_slow_processes_are_no_rest_and_what_never_rests_fails(x64):
    def solve(matrix, source):
        field = lambda y, t: matrix @ y + source  # noqa: E731
        return hk_ode.solve(field, jnp.array([1.0, 2]), [0, 1, np.inf], mxstep=2000)

    cases = [
        ([[-1e3, 0], [0, -1e-9]], [3e3, 0], [3, 0]),
        ([[-1e3, 1e3], [1e3, -1e3 - 1e-6]], [0, 0], [0, 0]),  # A leak behind an equilibrium.
        ([[-1e6, 1e6], [1e6, -1e6 - 1e-5]], [0, 0], [0, 0]),
        ([[-1e3, 0], [0, -1]], [0, 1e-15], [0, 1e-15]),  # It ends far below its peak.
        ([[0, 0], [0, 0]], [0, 0], [1, 2]),
        ([[-1, 5], [-5, -1]], [0, 0], [0, 0]),
        ([[0, 1], [-1, 0]], [0, 0], [np.nan] * 2),
        ([[-1, 0], [0, 0]], [0, 1e-12], [np.nan] * 2),
    ]
    matrices, sources, ends = (np.array(x, float) for x in zip(*cases, strict=True))
    solution = jax.vmap(solve)(matrices, sources)
    statuses = [0] * 6 + [hk_ode.Status.NO_REST] * 2
    # Without fused multiply-adds, the rounding noise of the third field keeps the steps short.
    if jax.default_backend() != "cpu" and not solution.ok[2]:
        ends[2], statuses[2] = np.nan, hk_ode.Status.NO_REST
    np.testing.assert_allclose(solution.ys[:, -1], ends, atol=1e-9)
    assert solution.ys[3, -1, 1] == pytest.approx(1e-15, rel=0.01, abs=0)
    assert solution.status.tolist() == statuses
    assert np.isfinite(solution.ys[:, 1]).all() and np.isfinite(solution.end_time).all()


def test_rest_waits_for_jumps_switches_and_events_in_time():
    def field(y, t):
        return jnp.stack([jnp.where(t > 1e3, 2.0, 1.0) - y[0], 0])

    jumps = hk_ode.Jumps([1e4, np.inf], lambda y, t, i: y + 1)
    late = hk_ode.Event(lambda y, t: t - 1e5)
    solution = hk_ode.solve(field, jnp.ones(2), [0, np.inf], jumps=jumps, events=late)
    assert solution.ok and solution.end_time == pytest.approx(1e5)
    np.testing.assert_allclose(solution.ys[-1], [2, 2], rtol=1e-5)


def test_an_input_that_is_switched_on_at_strength_0_allows_a_rest():
    solution = hk_ode.solve(lambda y, t: 2 - y + jnp.where(t >= 1, 0.0, 0.0), 0.0, [0, np.inf])
    assert solution.ys[-1] == pytest.approx(2, rel=1e-5)


def test_an_explicit_solver_runs_until_an_event_in_either_direction():
    def landing(height, direction):
        ground, t = hk_ode.Event(lambda y, t: y[0]), jnp.array([0, direction * jnp.inf])
        options = {"events": ground, "solver": hk_ode.Dopri5()}
        return hk_ode.solve(lambda y, t: [y[1], -2.0], [height, 0.0], t, **options).end_time

    heights, directions = jnp.array([1e8, 4]), jnp.array([1.0, -1])
    times, slopes = jax.jit(jax.vmap(jax.value_and_grad(landing)))(heights, directions)
    np.testing.assert_allclose([times, slopes], [[1e4, -2], [5e-5, -0.25]], rtol=1e-5)


@pytest.mark.core
@pytest.mark.parametrize("solver", [hk_ode.Dopri5(), hk_ode.RK4(1), hk_ode.JaxDopri5()])
def test_a_solver_that_cannot_detect_a_steady_state_refuses(solver):
    with pytest.raises(ValueError, match="has no stopping criterion"):
        hk_ode.solve(lambda y, t: -y, 1.0, [0, np.inf], solver=solver)


@pytest.mark.core
def test_an_input_with_kinks_is_refused():
    def field(y, t):
        return jnp.interp(t, np.array([100.0, 101]), np.array([0.0, 1])) - y

    with pytest.raises(ValueError, match="func is not smooth in t"):
        hk_ode.solve(field, 0.0, [0, np.inf])
