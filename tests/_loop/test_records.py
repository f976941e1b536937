"""The solution as a function, and the times of events."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hk_ode


@pytest.mark.parametrize(
    "solver", [hk_ode.Rodas5P(), hk_ode.Dopri8(), hk_ode.Adams(), hk_ode.RK4(64)]
)
def test_evaluate_follows_a_solve_backwards_in_time(solver):
    solution = hk_ode.solve(
        lambda y, t: {"x": t * y["x"]}, {"x": 1}, [2, 0], dense=True, solver=solver
    )
    times = np.array([[0.3, 2, 2.1], [0, 1.234, -0.1]])
    exact = np.where((times >= 0) & (times <= 2), np.exp(times**2 / 2 - 2), np.nan)
    np.testing.assert_allclose(solution.evaluate(times)["x"], exact, rtol=2e-5)


@pytest.mark.unoptimized
@pytest.mark.parametrize("solver", [hk_ode.Tsit5(checkpoints=2), hk_ode.RK4(32)])
def test_evaluate_has_derivatives_across_a_jump_in_lanes(solver):
    def value(x):
        rate, start, dose, time = x
        jumps = hk_ode.Jumps(dose[None], lambda y, t, i: y + 1)
        options = {"jumps": jumps, "dense": 100, "solver": solver}
        return hk_ode.solve(
            lambda y, t: -rate * y, 2.0, jnp.stack([start, 3.0]), **options
        ).evaluate(time)

    def exact(x):
        rate, start, dose, time = x
        return 2 * jnp.exp(rate * (start - time)) + jnp.where(
            time >= dose, jnp.exp(rate * (dose - time)), 0
        )

    x = jnp.array([[1, 0.5, 2, 1.2], [0.7, 0, 1, 2.5], [0.5, 0, 1, 3], [1, 0, 1, 1]])
    got, want = (jax.jit(jax.vmap(jax.value_and_grad(f)))(x) for f in (value, exact))
    np.testing.assert_allclose(np.column_stack(got), np.column_stack(want), atol=2e-5)


def test_lanes_hold_their_last_state_or_fail_past_the_steps_that_are_kept():
    def solve(rate):
        stop = hk_ode.Event(lambda y, t: y[0] - 0.5 * (rate < 10) + 2.0 * (rate > 10))
        options = {"events": stop, "dense": 20, "solver": hk_ode.Tsit5()}
        field = lambda y, t: rate * jnp.stack([y[1], -y[0]])  # noqa: E731
        return hk_ode.solve(field, jnp.array([0.0, 1]), [0, 5], **options)

    with jax.numpy_dtype_promotion("standard"):
        solution = jax.jit(jax.vmap(solve))(jnp.array([1.0, 50]))
    assert solution.status.tolist() == [hk_ode.Status.OK, hk_ode.Status.DENSE_LIMIT]
    exact = [[np.sin(0.01), 0.5], [np.sin(0.5), np.nan]]
    np.testing.assert_allclose(solution.evaluate([0.01, 4])[..., 0], exact, rtol=1e-5)


@pytest.mark.unoptimized
@pytest.mark.parametrize("derivative", [jax.jacrev, jax.jacfwd])
def test_the_times_of_spikes_have_derivatives(derivative):
    def times(current):
        spike = hk_ode.Event(lambda y, t: y - 1, update=lambda y, t: 0.0, record=3)
        half = hk_ode.Event(lambda y, t: t - 2.5, update=lambda y, t: y, record=2)
        options = {"events": [half, spike], "solver": hk_ode.Tsit5(checkpoints=4)}
        found = hk_ode.solve(lambda y, t: current - y, 0.0, [1, 4], **options).event_times
        return found[1], found

    currents = jnp.array([2, 1.5])
    slopes, (halves, spikes) = jax.jit(jax.vmap(derivative(times, has_aux=True)))(currents)
    np.testing.assert_allclose(halves, [[2.5, np.inf]] * 2)
    counts = np.array([[1, 2, 3], [1, 2, np.inf]])
    np.testing.assert_allclose(spikes, 1 + counts * np.log([[2], [3]]), rtol=1e-5)
    np.testing.assert_allclose(slopes, [[-0.5, -1, -1.5], [-4 / 3, -8 / 3, 0]], rtol=1e-4)


@pytest.mark.core
def test_init_has_both_without_solving():
    @hk.transform
    def model(y):
        event = hk_ode.Event(lambda y, t: y[0], record=2)
        solution = hk_ode.solve(lambda y, t: hk.Linear(2)(y), y, [0, 1], events=event, dense=True)
        np.testing.assert_array_equal(solution.evaluate([0.5]), [y])
        np.testing.assert_array_equal(solution.event_times, [np.inf] * 2)

    assert list(model.init(jax.random.key(0), jnp.ones(2))) == ["linear"]


@pytest.mark.core
def test_bad_requests_are_refused():
    def solve(**options):
        return hk_ode.solve(lambda y, t: -y, 1.0, [0.0], **options)

    with pytest.raises(ValueError, match="dense=True"):
        solve().evaluate(0.0)
    with pytest.raises(ValueError, match="JaxDopri5 does not support dense output"):
        solve(dense=True, solver=hk_ode.JaxDopri5())
    with pytest.raises(ValueError, match="dense must be at most"):
        solve(dense=10**9)
    with pytest.raises(ValueError, match="record must be at least"):
        hk_ode.Event(lambda y, t: y, record=-1)


def test_evaluate_keeps_the_rounding_error_of_a_traced_time(x64):
    t = np.array([2**20, 2**20 + 1], np.float32)
    solution = hk_ode.solve(lambda y, t: jnp.ones_like(y), np.float32(0), t, dense=64)
    np.testing.assert_allclose(jax.jit(solution.evaluate)(np.float64(2**20 + 0.3)), 0.3, rtol=1e-5)


def test_evaluate_keeps_the_precision_of_timestamps_and_shows_the_state_after_a_jump():
    start, offsets = 1_700_000_000.1, np.array([0.6, 1.2, 2.3, 3.0, 4.8, 5.2])
    jumps = hk_ode.Jumps(start + offsets, lambda y, t, i: y + 1)
    options = {"jumps": jumps, "dense": True, "solver": hk_ode.Dopri5()}
    solution = hk_ode.solve(lambda y, t: 1.0, 0.0, [start, start + 6], **options)
    np.testing.assert_allclose(solution.evaluate(jumps.times), offsets + np.arange(1, 7), rtol=1e-5)
    np.testing.assert_allclose(solution.evaluate([1_700_000_001]), 1.9, rtol=1e-5)
    assert np.isnan(solution.evaluate([start - 1, np.inf, -np.inf])).all()


def test_a_derivative_that_would_miss_a_switch_is_refused_here_too():
    def value(a):
        field = lambda y, t: a * jax.nn.one_hot(jnp.argmin(y), 2)  # noqa: E731
        options = {"dense": 8, "solver": hk_ode.Dopri5()}
        return hk_ode.solve(field, jnp.array([0.0, 1]), [0, 1], **options).evaluate(0.5)[0]

    with pytest.raises(ValueError, match="would be wrong"):
        jax.eval_shape(jax.grad(value), 0.5)
