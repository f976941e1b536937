"""Jumps against closed forms, and an ODE-RNN against a loop of plain solves."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import RK4, Adams, Dopri5, Euler, Event, Jumps, Status, odeint, solve

INF = np.inf


def test_the_time_of_a_break_in_the_field_has_a_gradient():
    def end(stop):
        return odeint(
            lambda y, t: jnp.where(t < stop, -0.7 * y, 0), 1.0, [0, 3], jumps=Jumps([stop])
        )

    assert_allclose(jax.jit(jax.jacfwd(end))(1.5), [0, -0.7 * np.exp(-1.05)], rtol=1e-5)


def test_no_stage_sees_the_field_from_the_wrong_side():
    def infusion(y, t):
        on = jnp.stack([(t >= 12) & (t < 12.25), (t > 12) & (t <= 12.25)])
        return -0.1 * y + jnp.where(on, 400, 0.0)

    solution = solve(infusion, jnp.full(2, 10.0), [0, 24], jumps=Jumps([12, 12.25]))
    exact = 10 * np.exp(-2.4) + 4000 * (np.exp(-1.175) - np.exp(-1.2))
    assert_allclose(solution.ys[-1], exact, rtol=1e-5)
    assert solution.num_evals < 120


@pytest.mark.parametrize("solver", [Dopri5(), Adams()], ids=repr)
@pytest.mark.core
def test_every_evaluation_is_counted(solver):
    calls, dose = [], Jumps([1.0], lambda y, t, i: y + 1)
    field = lambda y, t: jax.debug.callback(calls.append, t) or -y  # noqa: E731
    solution = solve(field, 1.0, [0, 3], jumps=dose, solver=solver)
    jax.effects_barrier()
    assert len(calls) == solution.num_evals


def test_a_path_of_straight_pieces_is_cheap_and_keeps_the_order(x64):
    slopes = np.random.default_rng(0).normal(0, 7, 50)

    def solved(**options):
        def field(y, t):
            return y * jnp.asarray(slopes)[jnp.floor(50 * t).astype(int)]

        solution = solve(field, 1.0, [0, 1], jumps=Jumps(np.arange(51) / 50), **options)
        return abs(solution.ys[-1] / np.exp(slopes.mean()) - 1), solution.num_evals

    error, evaluations = solved(rtol=1e-5, atol=1e-5)
    assert error < 1e-5 and evaluations < 700
    assert solved(solver=RK4(2))[0] / solved(solver=RK4(20))[0] > 5000


@pytest.mark.parametrize("solver", [Dopri5(checkpoints=3), RK4(8, checkpoints=3)], ids=repr)
@pytest.mark.core
def test_doses_differ_by_lane_and_have_every_gradient(solver):
    """Doses lie at both ends, at outputs, twice at one time and outside; time runs both ways."""
    t = jnp.array([[0, 1, 2, 2], [0, 1, 2, 3], [3, 2, 0.5, 0], [1, 1, 1, 1], [0, 1, 2, 3]])
    times = jnp.array(
        [[0, 1, 1, 2], [-1, 0.3, INF, 2.5], [4, 2.5, 0.5, INF], [0, 1, 1, 2], [INF] * 4]
    )
    weights = np.float32([1, -2, 3, 0.5])
    sign = jnp.where(t[:, -1] < t[:, 0], -1.0, 1.0)[:, None]
    given = (sign * times >= sign * t[:, :1]) & (sign * times <= sign * t[:, -1:])
    amounts = jnp.where(given, np.arange(1, 5, dtype=np.float32)[None], np.nan)

    def solved(rate, gain, y0, t, times, amounts):
        jumps = Jumps(times, lambda y, t, i, rate: y + gain * amounts[i] * (1 + t))
        return odeint(lambda y, t, rate: -rate * y, y0, t, rate, jumps=jumps, solver=solver)

    def exact(rate, gain, y0, t, times, amounts):
        sign, inside = jnp.where(t[-1] < t[0], -1.0, 1.0), jnp.isfinite(amounts)
        times, amounts = jnp.where(inside, times, 0), jnp.where(inside, amounts, 0)
        since = t[:, None] - times[None]
        doses = (gain * amounts * (1 + times))[None] * jnp.exp(-rate * since)
        return y0 * jnp.exp(-rate * (t - t[0])) + jnp.where(sign * since >= 0, doses, 0).sum(1)

    def results(lane):
        def loss(*args):
            ys = jax.vmap(lane, (None, None, 0, 0, 0, 0))(*args)
            return (ys @ weights).sum(), ys

        gradient = jax.jit(jax.grad(loss, range(6), has_aux=True))
        return gradient(0.7, 1.5, jnp.arange(5.0), t, times, amounts)

    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), results(solved), results(exact))


@pytest.mark.unoptimized
def test_one_call_is_an_ode_rnn(standard_promotion):
    rng = np.random.default_rng(0)
    times, values = np.sort(rng.uniform(0, 2, (4, 5))), rng.normal(size=(4, 5, 2))
    seen = np.arange(5) < np.array([[5], [3], [0], [4]])

    def networks():
        field, gru = hk.Linear(3), hk.GRU(3)
        return lambda h, t: jnp.tanh(field(h)), lambda h, x: gru(x, h)[0]

    def one_call(times, values, seen):
        field, observe = networks()
        values = jnp.where(seen[:, None], values, np.nan)
        jumps = Jumps(jnp.where(seen, times, INF), lambda h, t, i: observe(h, values[i]))
        return odeint(field, jnp.ones(3), [0, 2], jumps=jumps)[-1]

    def many_calls(times, values, seen):
        field, observe = networks()

        def interval(h, inputs):
            t, value, seen = inputs
            h = odeint(field, h, t, solver=RK4(16))[-1]
            return jnp.where(seen, observe(h, value), h), None

        spans = jnp.stack([jnp.pad(times, (1, 0)), jnp.append(times, 2)], 1)
        inputs = spans, jnp.pad(values, [(0, 1), (0, 0)]), jnp.append(seen, False)
        return hk.scan(interval, jnp.ones(3), inputs)[0]

    def results(encoder):
        def loss(params):
            encode = jax.vmap(hk.transform(encoder).apply, (None, None, 0, 0, 0))
            return (encode(params, None, times, values, seen) ** 2).sum()

        return jax.jit(jax.value_and_grad(loss))(params)

    with jax.checking_leaks():
        params = hk.transform(one_call).init(jax.random.key(0), times[0], values[0], seen[0])
        got = results(one_call)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), got, results(many_calls))


@pytest.mark.unoptimized
@pytest.mark.four_devices
def test_events_and_jumps_work_together_on_a_mesh():
    """Doses until a level is reached, between doses or never. A dose that passes it is no event."""
    mesh = jax.make_mesh((2,), ("lanes",), (jax.sharding.AxisType.Auto,))
    times = jnp.array([[0.5, 1.0], [0.5, 3.0], [INF, INF], [3.7, 9.0]])

    def lane(rate, dose, times):
        doses, full = Jumps(times, lambda y, t, i: y + dose), Event(lambda y, t: y - 4.5)
        options = {"jumps": doses, "events": full, "solver": Dopri5(checkpoints=2)}
        return solve(lambda y, t: rate, 0.0, [0, 4], **options).end_time

    def loss(rate, dose):
        lanes, whole, split = jax.vmap(lane, (None, None, 0)), jax.P(), jax.P("lanes")
        ends = jax.shard_map(lanes, mesh=mesh, in_specs=(whole, whole, split), out_specs=split)
        ends = ends(rate, dose, times)
        return ends.sum(), ends

    gradient, ends = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(1.0, 1.0)
    assert_allclose(ends, [2.5, 4, 4, 4], rtol=1e-6)
    assert_allclose(gradient, [-2.5, -2], rtol=1e-5)


@pytest.mark.unoptimized
def test_an_output_at_a_jump_shows_it_whatever_the_precision_of_either_time():
    def count(t, times):
        jumps = Jumps(times, lambda y, t, i: y + 1)
        return odeint(lambda y, t: 0.0, 0.0, t, jumps=jumps, solver=Euler(1))

    t = [0.1, 0.3, 0.7, 1.1]
    for outputs, times in (t, np.float32(t)), (np.float32(t), t), (1.7e9 + np.array(t),) * 2:
        assert_array_equal(count(outputs, times), [1, 2, 3, 4])
    assert_array_equal(jax.jit(lambda times: count(t, times))(jnp.array(t)), [1, 2, 3, 4])
    stamps = np.int32(1.7e9) + np.int32([10, 110])
    assert_array_equal(
        jax.jit(lambda s: count(1.7e9 + np.array([0, 100, 200]), s))(stamps), [0, 1, 2]
    )
    assert_array_equal(count([0.3], t), [1])
    assert_array_equal(count(t, []), [0, 0, 0, 0])


@pytest.mark.unoptimized
def test_traced_jump_times_out_of_order_fail_their_lane():
    def lane(times):
        return solve(lambda y, t: 1.0, 0.0, [0, 3], jumps=Jumps(times), solver=Euler(1))

    solution = jax.vmap(lane)(jnp.array([[2, 1], [1, np.nan], [9, 1]]))
    assert_array_equal(solution.status, [Status.BAD_TIMES, Status.BAD_TIMES, Status.OK])
    assert_array_equal(solution.ys[:, -1], [np.nan, np.nan, 3])


@pytest.mark.parametrize("solver", [Dopri5(), Adams(), RK4(20)], ids=lambda x: type(x).__name__)
def test_both_of_two_outputs_have_a_gradient_through_a_jump_at_the_start(solver):
    def outputs(x):
        jumps = Jumps([0.0], lambda y, t, i: x[1] * y)
        return odeint(lambda y, t: -x[2] * y, x[0], [0, 1], jumps=jumps, solver=solver)

    exact = [[3, 2, 0], np.exp(-0.5) * np.array([3, 2, -6])]
    assert_allclose(jax.jit(jax.jacrev(outputs))(jnp.array([2, 3, 0.5])), exact, rtol=1e-4)
