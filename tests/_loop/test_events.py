"""Events against closed forms: where they fire, what they do, and their derivatives."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hk_ode import (
    RK4,
    Adams,
    Bosh3,
    Dopri5,
    Euler,
    Event,
    Jumps,
    Midpoint,
    SolveError,
    Status,
    solve,
)

BALL = np.array([10, 9.81, 0.8], np.float32)  # Height, gravity, restitution.


def fall(y, t, g):
    return jnp.stack([y[1], -g])


def bouncing(ball, t, **options):
    h, g, e = ball
    bounce = Event(lambda y, t, g: y[0], -1, lambda y, t, g: jnp.stack([y[0], -e * y[1]]))
    return solve(fall, jnp.stack([h, 0 * h]), t, g, events=bounce, **options)


def height(ball, t, bounces):
    """The closed form, at a time after the given number of bounces."""
    h, g, e = ball
    first = jnp.sqrt(2 * h / g)
    if bounces == 0:
        return h - g * t**2 / 2
    since = t - first - sum(2 * first * e**n for n in range(1, bounces))
    return g * first * e**bounces * since - g * since**2 / 2


def test_an_event_ends_the_solve_and_later_outputs_hold_its_state():
    def landing(h, g, t):
        ground = Event(lambda y, t, g: y[0], -1)
        solution = solve(fall, jnp.stack([h, 0 * h]), t, g, events=ground)
        return (solution.end_time, solution.ys[2, 1]), solution

    t = jnp.array([0.0, 1, 2, 5])
    derivatives = jax.jit(jax.jacrev(landing, (0, 1, 2), has_aux=True))
    (of_time, of_speed), solution = derivatives(10.0, 9.81, t)
    when, speed = np.sqrt(20 / 9.81), np.sqrt(20 * 9.81)
    assert solution.ok and solution.event_counts == 1 and solution.event_counts.shape == ()
    assert_allclose(solution.end_time, when, rtol=1e-6)
    assert_allclose(solution.ys, [[10, 0], [5.095, -9.81], [0, -speed], [0, -speed]], atol=2e-5)
    assert_allclose(np.hstack(of_time), [when / 20, -when / 2 / 9.81, 1, 0, 0, 0], atol=1e-5)
    assert_allclose(np.hstack(of_speed), [-speed / 20, -speed / 2 / 9.81, 0, 0, 0, 0], atol=1e-4)

    (of_time, _), solution = derivatives(10.0, 9.81, t / 5)  # It ends before the ball lands.
    assert (solution.end_time, solution.event_counts) == (1, 0)
    assert_allclose(np.hstack(of_time), [0, 0, 0, 0, 0, 1], atol=1e-6)


@pytest.mark.parametrize(
    "solver, derivative",
    [
        (Dopri5(checkpoints=2), jax.jacrev),
        (None, jax.jacfwd),
        (Adams(checkpoints=8), jax.jacrev),
        (Midpoint(3, checkpoints=2), jax.jacrev),
    ],
)
@pytest.mark.unoptimized
def test_a_ball_bounces_with_the_derivatives_of_the_closed_form(solver, derivative):
    def solved(ball, t):
        solution = bouncing(ball, t, solver=solver)
        return solution.ys[1:, 0], solution

    def exact(ball, t):
        return jnp.stack([height(ball, t[i + 1] - t[0], i) for i in range(3)])

    t = jnp.array([1.0, 2, 4, 6])
    got, solution = jax.jit(derivative(solved, (0, 1), has_aux=True))(BALL, t)
    assert solution.event_counts == 2 and solution.end_time == 6
    assert_allclose(solution.ys[1:, 0], exact(BALL, t), rtol=3e-5)
    assert_allclose(np.hstack(got), np.hstack(jax.jacfwd(exact, (0, 1))(BALL, t)), 1e-4, 1e-4)


def test_rounding_takes_little_energy_from_a_hundred_elastic_bounces():
    y, v = bouncing(np.array([10, 9.81, 1], np.float32), [0, 300]).ys[-1]
    assert y + v**2 / (2 * 9.81) == pytest.approx(10, rel=5e-4)


def test_bounces_that_pile_up_are_a_failure_and_never_a_fall_through_the_ground():
    t = np.linspace(0, 20, 81)
    balls = np.stack([BALL * [1, 1, 0] + [0, 0, e] for e in (0.8, 0.05, 0.3, 0.5, 0.7, 0.85)])
    solution = jax.jit(jax.vmap(lambda ball: bouncing(ball, t)))(balls.astype(np.float32))
    e, first = balls[:, 2], np.sqrt(20 / 9.81)
    rest = first * (1 + e) / (1 - e)
    assert_array_equal(solution.status, Status.ENDLESS_EVENTS)
    assert_allclose(solution.end_time, rest, rtol=1e-4)
    assert_array_equal(np.isfinite(solution.ys[..., 0]), t < rest[:, None])
    landings = first * (1 + 2 * np.cumsum(np.r_[0, 0.8 ** np.arange(1, 40)]))
    exact = [height(BALL, time, int((landings < time).sum())) for time in t[t < rest[0]]]
    # Rounding decides this error: it varies from 2e-5 to 3e-4 over heights within 3% of this one.
    allowed = 1e-4 if jax.default_backend() == "cpu" else 4e-4
    assert_allclose(solution.ys[0, : len(exact), 0], exact, atol=allowed)
    with pytest.raises(SolveError, match=r"ENDLESS_EVENTS.*t = 12\.85.*without end"):
        solution.check()


@pytest.mark.core
def test_an_update_that_stops_the_state_on_the_ground_never_lets_it_fall_through():
    heights, gravities = np.random.default_rng(0).uniform(0.1, 20, (2, 200))
    balls = np.stack([heights, 1 + gravities, 0 * heights], 1).astype(np.float32)
    solutions = jax.jit(jax.vmap(lambda ball: bouncing(ball, [0, 9])))(balls)
    assert_array_equal(solutions.status, Status.ENDLESS_EVENTS)


def test_the_times_of_many_events_do_not_drift():
    def end(rate):
        reset = Event(lambda y, t: y - 1, update=lambda y, t: jnp.where(y >= 1, 0, y))
        return solve(lambda y, t: rate - y, 0.0, [0, 2500], events=reset).ys[-1]

    def exact(rate):
        return rate * -np.expm1(-(2500 % np.log(rate / (rate - 1))))

    # There are 3,606 periods, and each may be off by a tolerance.
    value, gradient = jax.jit(jax.value_and_grad(end))(2.0)
    assert_allclose(value, exact(2), atol=3e-3)
    assert_allclose(gradient, (exact(2 + 1e-9) - exact(2 - 1e-9)) / 2e-9, rtol=3e-3)


def test_each_lane_has_its_own_events():
    """None; one in the first step; two in one step, listed late first; one at an output time."""

    def lane(levels):
        def step_up(j):
            return Event(lambda y, t: y[0] - levels[j], 1, lambda y, t: y.at[1].mul(2).at[1].add(j))

        options = {"events": [step_up(0), step_up(1)], "solver": Euler(1)}
        solution = solve(lambda y, t: jnp.array([1.0, 0]), jnp.arange(2.0), [0, 1, 2], **options)
        return solution.ys[:, 1], solution.event_counts

    levels = jnp.array([[9, 9], [1e-6, 9], [1.6, 1.5], [1.5, 1.6], [1, 9], [0.5, 0.5], [0, 2]])
    ys, counts = jax.jit(jax.vmap(lane))(levels)
    assert_array_equal(counts, [[0, 0], [1, 0], [1, 1], [1, 1], [1, 0], [1, 1], [0, 1]])
    assert_array_equal(ys[:, 1:], [[1, 1], [2, 2], [1, 6], [1, 5], [2, 2], [5, 5], [1, 3]])


@pytest.mark.parametrize("solver", [Dopri5(), Euler(1)], ids=repr)
def test_crossings_that_the_ends_of_a_step_do_not_show_are_found(solver):
    """The state is a straight line, so one step could span them all."""

    def counts(rate, sign):
        conditions = [
            (lambda y, t: jnp.sin(rate * y), 1),
            (lambda y, t: jnp.sin(rate * y), -1),
            (lambda y, t: jnp.abs(y - 3.3) - 1 / rate**2, 0),  # A thin obstacle.
            (lambda y, t: jnp.abs(y - 3.3) + 1e-3, 0),  # One that is missed.
        ]
        events = [Event(condition, way, lambda y, t: y) for condition, way in conditions]
        t = jnp.stack([5 - 5 * sign, 5 + 5 * sign])
        return solve(lambda y, t: sign, 0.0, t, events=events, solver=solver).event_counts

    rates = np.random.default_rng(0).uniform(2, 60, 200).astype(np.float32)
    zeros = np.floor(10 * rates / np.pi)
    expected = np.stack([zeros // 2, zeros - zeros // 2, 0 * zeros + 2, 0 * zeros], 1)
    signs = np.resize(np.float32([1, -1]), 200)  # Every other lane runs backwards in time.
    assert_array_equal(jax.jit(jax.vmap(counts))(rates, signs), expected)


def test_events_at_one_time_keep_their_own_derivatives():
    """Two balls land together, and each moves with its own height alone."""

    def heights(start):
        def bounce(j):
            return Event(lambda y, t: y[0, j], -1, lambda y, t: y.at[1, j].mul(-0.8))

        def field(y, t):
            return jnp.stack([y[1], jnp.full(2, -9.81)])

        y0, events = jnp.stack([start, 0 * start]), [bounce(0), bounce(1)]
        return solve(field, y0, [0, 2], events=events, solver=RK4(2)).ys[-1, 0]

    exact = jax.grad(height)(BALL, 2.0, 1)[0]
    assert_allclose(jax.jit(jax.jacrev(heights))(jnp.full(2, 10.0)), exact * np.eye(2), atol=1e-5)


@pytest.mark.core
def test_gradients_reach_the_parameters_of_field_condition_and_update_backwards_in_time():
    """y grows from 1 as time falls, and is reset at a ceiling. It fires twice."""

    def parameter(name, value):
        return hk.get_parameter(name, (), init=hk.initializers.Constant(value))

    @hk.transform
    def model(y0):
        event = Event(
            lambda y, t: y - parameter("ceiling", 2.0), 1, lambda y, t: parameter("reset", 0.5) * y
        )
        field = lambda y, t: -parameter("rate", 0.9) * y  # noqa: E731
        return solve(field, y0, [2, 0], events=event, solver=Bosh3(checkpoints=8))

    def loss(params, y0):
        return jax.vmap(lambda y0: model.apply(params, None, y0).ys[-1])(y0).sum()

    def exact(params, y0):
        p = params["~"]
        return (y0 * jnp.exp(2 * p["rate"]) * p["reset"] ** jnp.array([2.0, 1, 0])).sum()

    y0 = jnp.array([1.0, 0.5, 0.1])
    with jax.checking_leaks():
        params = model.init(jax.random.key(0), 1.0)
        got = jax.jit(jax.value_and_grad(loss, (0, 1)))(params, y0)
    expected = jax.value_and_grad(exact, (0, 1))(params, y0)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-4), got, expected)


@pytest.mark.parametrize("solver", [Dopri5(checkpoints=3), RK4(8, checkpoints=3)], ids=repr)
def test_lanes_that_end_at_different_times_hold_their_states_and_gradients(solver):
    """They decay to a sinking floor: in the first step, in the middle, and never."""
    times, weights, scales = np.arange(5.0), np.arange(1.0, 6.0), np.array([1.9, 1.0, 0.01])

    def parameter(name, value):
        return hk.get_parameter(name, (), init=hk.initializers.Constant(value))

    @hk.transform
    def model(y0, scale):
        floor = Event(lambda y, t: y - scale * parameter("floor", 0.5) * jnp.exp(-0.1 * t))
        options = {"events": floor, "hmax": 1 / 8, "solver": solver}
        return solve(lambda y, t: -parameter("rate", 0.7) * y, y0, times, **options).ys

    def exact(params, _, y0, scale):
        p = params["~"]
        crossing = jnp.log(y0 / (scale * p["floor"])) / (p["rate"] - 0.1)
        return y0 * jnp.exp(-p["rate"] * jnp.minimum(times, crossing))

    def results(lane):
        def loss(params, y0):
            ys = jax.vmap(lane, (None, None, 0, 0))(params, None, y0, scales)
            return (ys @ weights).sum(), ys

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(params, np.array([1.0, 2.0, 3.0]))

    with jax.checking_leaks():
        params = model.init(jax.random.key(0), 1.0, 1.0)
        got = results(model.apply)
    jax.tree.map(lambda a, b: assert_allclose(a, b, 1e-4, 1e-5), got, results(exact))


def test_an_event_keeps_the_order_of_a_fixed_step_solver(x64):
    def error(steps):
        floor = Event(lambda y, t: y - 0.3)
        end = solve(lambda y, t: -y, 1.0, [0, 2], events=floor, solver=RK4(steps)).end_time
        return abs(end + np.log(0.3))

    assert error(10) / error(100) > 5000


def test_a_failed_lane_keeps_its_earlier_outputs_and_spares_the_shared_gradient():
    """The lanes: sound; a NaN condition; a NaN update; too many events; NaN past the event only."""

    def lane(speed, limit, factor, level):
        condition = lambda y, t: jnp.sqrt(limit - y) * (y - level)  # noqa: E731
        event = Event(condition, 1, lambda y, t: factor * (speed * y))
        return solve(lambda y, t: speed, 0.0, [0, 1, 2], events=event, mxstep=20, solver=Euler(1))

    def loss(speed):
        lanes = jnp.array(
            [[9, 0.5, 1.5], [1.2, 1, 9], [9, np.nan, 1.5], [9, 0.99, 1.5], [1.8, 0.5, 1.5]]
        )
        solution = jax.vmap(lane, (None, 0, 0, 0))(speed, *lanes.T)
        return solution.ys[:, 1].sum() + jnp.where(
            solution.ok, solution.ys[:, 2], 0
        ).sum(), solution

    gradient, solution = jax.jit(jax.grad(loss, has_aux=True))(1.0)
    failures = Status.NON_FINITE, Status.NON_FINITE, Status.ENDLESS_EVENTS
    assert_array_equal(solution.status, [Status.OK, *failures, Status.OK])
    assert_allclose(solution.ys[:, 1:], [[1, 1.25], *[[1, np.nan]] * 3, [1, 1.25]], rtol=1e-6)
    assert_allclose(solution.end_time[1:3], [1.2, 1.5], rtol=1e-6)
    assert_allclose(gradient, 5 + 2 * (2 + 0.75), rtol=1e-5)


def test_an_event_at_the_time_of_a_jump_is_not_lost_to_rounding():
    def landing(h):
        kink, ground = Jumps(jnp.sqrt(2 * h[None] / 9.81)), Event(lambda y, t, g: y[0], -1)
        options = {"events": ground, "jumps": kink, "solver": RK4(3)}
        return solve(fall, jnp.stack([h, 0 * h]), [0, 3], 9.81, **options).end_time

    heights = np.linspace(1, 20, 1000, dtype=np.float32)
    assert_allclose(jax.jit(jax.vmap(landing))(heights), np.sqrt(2 * heights / 9.81), rtol=1e-5)


def test_a_bump_in_a_flat_condition_is_found():
    def entry(centre):
        bump = Event(lambda y, t: jnp.exp(-((y - centre) ** 2)) - 0.5)
        return solve(lambda y, t: 1.0, 0.0, [0, 100], events=bump, solver=Euler(1)).end_time

    centres = np.linspace(5, 95, 200, dtype=np.float32)
    assert_allclose(jax.jit(jax.vmap(entry))(centres), centres - np.log(2) ** 0.5, rtol=1e-5)


def test_a_step_function_gives_the_time_and_no_false_gradient():
    def end(speed):
        switch = Event(lambda y, t: jnp.sign(y - 0.3))
        return solve(lambda y, t: speed, 0.0, [0, 1], events=switch, solver=Euler(1)).end_time

    assert_allclose(jax.jit(jax.value_and_grad(end))(2.0), [0.15, np.nan], rtol=1e-6)
