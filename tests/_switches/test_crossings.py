"""Values and derivatives across switches, against closed forms."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import hk_ode
from hk_ode import RK4, Adams, Bosh3, Dopri8, Event, JaxDopri5, Jumps, Tsit5, odeint, solve
from hk_ode._switches import detection


@pytest.fixture(autouse=True)
def _without_sliding(request, monkeypatch):
    """No field here slides. Leaving that program out halves the time to compile."""
    if "with_sliding" not in request.fixturenames:
        monkeypatch.setattr(detection, "_may_slide", lambda *_: False)


@pytest.fixture
def with_sliding():
    """The test compiles all that a user's program does."""


def close(actual, desired, tolerances=10):
    assert_allclose(actual, desired, rtol=tolerances * 1e-6, atol=tolerances * 1e-6)


def with_gradient(fn, *args):
    return jax.jit(jax.value_and_grad(fn))(*args)


def two_rates(c):
    return lambda y, t: jnp.where(y < c, 2, 0.5)


def decays(p):
    """y' = -a y above the threshold c, and -b y below it."""
    return lambda y, t: jnp.where(y > p[2], -p[0] * y, -p[1] * y)


def decayed(p, t=2.0):
    crossing = jnp.log(p[3] / p[2]) / p[0]
    after = p[2] * jnp.exp(-p[1] * (t - crossing))
    return jnp.where(t < crossing, p[3] * jnp.exp(-p[0] * t), after)


P = np.array([1.5, 0.3, 0.4, 1.2], np.float32)


@pytest.mark.core
def test_a_threshold_has_a_gradient_with_no_options(with_sliding):
    close(with_gradient(lambda c: odeint(two_rates(c), 0.0, [0, 2])[-1], 1.0), (1.75, 0.75))


@pytest.mark.unoptimized
@pytest.mark.parametrize("solver", [Tsit5(), Bosh3(), Dopri8(), Adams(checkpoints=4)], ids=repr)
def test_every_adaptive_solver_locates_both_kinds(solver):
    times = np.array([0, 0.5, 1, 2], np.float32)

    def solved(p):
        def field(y, t):
            return jnp.stack([decays(p)(y[0], t), jnp.where(t < p[2], p[0], -y[1])])

        return odeint(field, jnp.stack([p[3], 0.0]), times, solver=solver)[1:].sum()

    def exact(p):
        return (decayed(p, times[1:]) + p[0] * p[2] * jnp.exp(p[2] - times[1:])).sum()

    for actual, desired in zip(with_gradient(solved, P), with_gradient(exact, P), strict=True):
        close(actual, desired, 30)


def test_each_lane_has_its_own_crossing_in_either_direction_of_time():
    def solved(p, end):
        return odeint(decays(p), p[3], jnp.stack([0, end]))[-1]

    def exact(p, end):
        backwards = p[2] * jnp.exp(-p[0] * (end + jnp.log(p[2] / p[3]) / p[1]))
        return jnp.where(end > 0, decayed(p, end), backwards)

    ps = jnp.array([P, P, [1, 2, 0.01, 1], [0.5, 2, 0.8, 0.3]])
    ends = jnp.array([2, 0.3, 2, -1.5])

    def gradients(fn):
        return jax.jit(jax.grad(lambda *args: jax.vmap(fn)(*args).sum(), (0, 1)))(ps, ends)

    for actual, desired in zip(gradients(solved), gradients(exact), strict=True):
        close(actual, desired)


@pytest.mark.unoptimized
def test_forward_mode_and_second_derivatives():
    def solved(p):
        return odeint(decays(p), p[3], [0, 2])[-1]

    def curvature(fn):
        return jax.jit(lambda p: jax.jvp(jax.grad(fn), [p], [P])[1])(P)

    close(jax.jit(jax.jacfwd(solved))(P), jax.grad(decayed)(P))
    close(curvature(solved), curvature(decayed), 100)


def test_an_event_at_the_same_place_changes_nothing():
    def solved(c):
        mark = Event(lambda y, t: y - c, update=lambda y, t: y)
        solution = solve(two_rates(c), 0.0, [0, 2], events=mark)
        return solution.ys[-1], solution.event_counts

    gradient, count = jax.jit(jax.grad(solved, has_aux=True))(1.0)
    close(gradient, 0.75)
    assert count == 1


def test_a_terminal_event_at_the_same_place_sees_the_field_before_it():
    def stop(c):
        return solve(two_rates(c), 0.0, [0, 2], events=Event(lambda y, t: y - c)).end_time

    def amount(end):
        field, event = lambda y, t: jnp.where(t < end, 1.0, 0), Event(lambda y, t: end - t)
        return odeint(field, 0.0, [0, 2], events=event)[-1]

    close(with_gradient(stop, 1.0), (0.5, 0.5))
    close(with_gradient(amount, 0.98), (0.98, 1))


def test_a_switch_that_stops_the_state_does_not_hide_an_event_there():
    def empty(y0, rate):
        drain = lambda y, t: jnp.where(y > 0, -rate - y, 0)  # noqa: E731
        return solve(drain, y0, [0, 5], events=Event(lambda y, t: y)).end_time

    y0, rate = np.random.default_rng(0).uniform(0.5, 2, (2, 100))
    close(jax.jit(jax.vmap(empty))(y0, rate), np.log1p(y0 / rate))


def test_a_compared_value_can_come_to_rest_on_its_threshold_and_leave_it():
    def solved(c):
        def field(y, t):
            clipped, table = jnp.minimum(y, c), jnp.array([1.0, 2, 4])
            return jnp.stack(
                [
                    jnp.where(clipped[0] < c, 2, 0.5) + jnp.where(clipped[0] > c, 9, 0),
                    jnp.where(clipped[1] < c, -2, -0.5),
                    table[jnp.clip(t / c, 0, 2).astype(int)],
                ]
            )

        return odeint(field, jnp.array([0, 1.5, 0]), [0, 3])[-1]

    def exact(c):
        return jnp.stack([1.5 + 0.75 * c, c - 2 * (3 - 2 * (1.5 - c)), 12 - 5 * c])

    cs = jnp.linspace(0.6, 1.4, 20)
    pairs = (
        jax.jit(jax.vmap(lambda c, f=f: (f(c), jax.jacrev(f)(c))))(cs) for f in (solved, exact)
    )
    for actual, desired in zip(*pairs, strict=True):
        close(actual, desired)


def test_thresholds_can_be_padded_with_nan_or_infinity():
    starts = jnp.array([1, jnp.nan, jnp.inf])
    close(odeint(lambda y, t: jnp.where(t >= starts, 1, 0.0).sum(), 0.0, [0, 2])[-1], 1)


def test_the_samples_of_a_held_input_do_not_use_up_the_step_limit():
    close(odeint(lambda y, t: jnp.floor(t), 0.0, [0, 100], mxstep=20)[-1], 4950)


def test_an_update_can_carry_the_state_across_a_switch():
    def solved(p):
        dose = Jumps([1.0], lambda y, t, i: y + p[3])
        return odeint(decays(p), 0.1, [0, 3], jumps=dose)[-1]

    def exact(p):
        return decayed(p.at[3].add(0.1 * jnp.exp(-p[1])))

    for actual, desired in zip(with_gradient(solved, P), with_gradient(exact, P), strict=True):
        close(actual, desired)


@pytest.mark.core
def test_no_pulse_is_missed_and_each_end_has_its_own_derivative():
    # The first two pulses meet, and the third has no width.
    windows = jnp.array([[5, 20], [20, 55], [70, 70], [100, 100.1]])
    heights = jnp.array([1.0, 2, 4, 3])

    def solved(windows):
        def field(y, t):
            return (
                -0.1 * y + jnp.where((windows[:, 0] <= t) & (t < windows[:, 1]), heights, 0).sum()
            )

        return odeint(field, 0.0, [0, 110])[-1]

    def exact(windows):
        return 10 * heights @ jnp.diff(jnp.exp(-0.1 * (110 - windows)))[:, 0]

    pairs = zip(with_gradient(solved, windows), with_gradient(exact, windows), strict=True)
    for actual, desired in pairs:
        close(actual, desired)


@pytest.mark.parametrize("backwards", [False, True])
def test_a_duty_cycle_has_derivatives_with_respect_to_its_period_and_its_width(backwards):
    def solved(p):
        def field(y, t):
            return -0.003 * y + jnp.where(t % p[0] < p[1], 1, 0.0)

        return odeint(field, 0.0, np.arange(231.0)[:: -1 if backwards else 1])[-1]

    def exact(p):
        starts = p[0] * jnp.arange(10.0)
        weights = jnp.exp(0.003 * starts).sum() * jnp.expm1(0.003 * p[1]) / 0.003
        return -weights if backwards else weights * np.exp(-0.003 * 230, dtype=np.float32)

    p = jnp.array([24.0, 8.0])
    for actual, desired in zip(with_gradient(solved, p), with_gradient(exact, p), strict=True):
        close(actual, desired)


@pytest.mark.parametrize("index", ["floor", "cast", "search"])
def test_a_held_input_takes_one_step_for_each_sample(index):
    knots = np.arange(1, 100, dtype=np.float32) / 10
    sample = {
        "floor": lambda t: jnp.floor(10 * t).astype(int),
        "cast": lambda t: (t / 0.1).astype(int),
        "search": lambda t: jnp.searchsorted(knots, t, side="right"),
    }[index]

    def solved(u):
        solution = solve(lambda y, t: jnp.take(u, sample(t)), 0.0, [0, 10])
        return solution.ys[-1], solution.num_steps

    gradient, steps = jax.jit(jax.grad(solved, has_aux=True))(jnp.zeros(100))
    close(gradient, np.full(100, 0.1), 2)
    assert steps <= 105


def test_a_square_wave_from_a_sine():
    def solved(level, periods):
        def field(y, t):
            return jnp.where(jnp.sin(2 * np.pi * periods * t) > level, 1.0, 0)

        return odeint(field, 0.0, [0, 1])[-1]

    levels, periods = (x.ravel() for x in np.meshgrid([0, 0.5, 0.9, 0.99], np.arange(2.0, 200, 3)))
    values, gradients = jax.jit(jax.vmap(jax.value_and_grad(solved)))(levels + 1e-3, periods)
    close(values, 0.5 - np.arcsin(levels + 1e-3) / np.pi, 30)
    assert_allclose(gradients, -1 / np.pi / np.sqrt(1 - (levels + 1e-3) ** 2), rtol=1e-3)


def test_no_pulse_through_a_diode_is_missed():
    def charge(threshold):
        return odeint(lambda y, t: jnp.maximum(jnp.sin(t) - threshold, 0), 0.0, [0, 80 * np.pi])[-1]

    def exact(threshold):
        return 80 * (jnp.sqrt(1 - threshold**2) - threshold * jnp.arccos(threshold))

    # Each of the 40 pulses adds 5,000 tolerances.
    close(with_gradient(charge, 0.98), with_gradient(exact, 0.98), 200)


def test_a_staircase_in_the_state():
    def solved(p):
        return odeint(lambda y, t: p[0] * (1 + jnp.floor(y / p[1])), 0.0, [0, 1])[-1]

    def exact(p):  # It is on the fifth stair by then.
        return 4 * p[1] + 5 * p[0] * (1 - p[1] / p[0] * (1 + 1 / 2 + 1 / 3 + 1 / 4))

    p = jnp.array([1.1, 0.5])
    for actual, desired in zip(with_gradient(solved, p), with_gradient(exact, p), strict=True):
        close(actual, desired)


def test_entries_that_cross_together_each_get_their_derivative():
    gradient = jax.jit(jax.jacrev(lambda c: odeint(two_rates(c), jnp.zeros(3), [0, 2])[-1]))
    close(gradient(jnp.ones(3)), 0.75 * np.eye(3))


@pytest.mark.parametrize("branch", [jnp.where, lax.cond], ids=["where", "cond"])
def test_a_branch_need_not_be_defined_past_its_switch(branch):
    def field(y, t):
        if branch is jnp.where:
            return jnp.where(y > 0, -1 - jnp.sqrt(y), -1)
        return lax.cond(y > 0, lambda y: -1 - jnp.sqrt(y) * 1, lambda y: -2.0, y)

    empty = 2 - 2 * np.log(2)
    close(odeint(field, 1.0, [0, 1])[-1], (empty - 1) * (1 if branch is jnp.where else 2), 30)


def test_a_comparison_with_nan_is_false_until_its_argument_is_defined():
    def field(y, t):
        return jnp.stack([1, jnp.where(jnp.log(y[0]) < -1, 1, 0.0)])

    close(odeint(field, jnp.array([-1.0, 0]), [0, 3])[-1, 1], np.exp(-1))


def test_a_flag_in_the_state_rests_on_its_switch():
    def field(y, t):
        return jnp.stack([jnp.where(y[1] >= 1, 2, 1.0) + jnp.sign(y[2]), 0, 0])

    close(odeint(field, jnp.array([0.0, 1, 0]), [0, 3])[-1, 0], 6)


@pytest.mark.unoptimized
def test_haiku_parameters_and_other_dtypes():
    @hk.without_apply_rng
    @hk.transform
    def model():
        def field(y, t):
            c = hk.get_parameter("c", (), init=jnp.ones)
            return {"x": two_rates(c)(y["x"], t), "z": jnp.where(y["x"] < c, 1j * y["z"], 0)}

        end = odeint(field, {"x": 0.0, "z": jnp.complex64(1)}, [0, 2])
        return end["x"][-1] + end["z"][-1].imag

    value, gradient = with_gradient(model.apply, model.init(None))
    close((value, gradient["~"]["c"]), (1.75 + np.sin(0.5), 0.75 + np.cos(0.5) / 2))


@pytest.mark.unoptimized
@pytest.mark.four_devices
def test_inside_shard_map(with_sliding):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Auto,))

    def own(c, y0):
        def field(y, t):
            return two_rates(c)(y, t) * jnp.where(t < 2 * c, 1, 0.0)

        return odeint(field, y0, [0, 3])[-1]

    mapped = jax.shard_map(own, mesh=mesh, in_specs=(jax.P(), jax.P("x")), out_specs=jax.P("x"))
    gradient = jax.jit(jax.grad(lambda c: mapped(c, jnp.array([0, 0.2, 0.5, 1.5])).sum()))(1.0)
    close(gradient, 3 * 0.75 + 4)


def test_a_flow_through_relu_has_the_gradient_of_its_density():
    @hk.without_apply_rng
    @hk.transform
    def log_prob(b):
        func = hk_ode.ODEfunc(lambda y, t: 1 + jax.nn.relu(y + b), divergence="exact")
        return hk_ode.CNF(func).log_prob(jnp.array([[-0.5]]))[0]

    def exact(b):
        time = 1 + (b - 0.5)  # Spent above the kink.
        return -((jnp.expm1(time) - b) ** 2) / 2 + time

    params = log_prob.init(None, 0.0)
    close(jax.jit(jax.grad(log_prob.apply, 1))(params, 0.0), jax.grad(exact)(0.0), 200)


def by_rank(y, t):
    return jnp.where(jnp.arange(2) == jnp.argmax(y), -1.0, 0)


@pytest.mark.core
def test_what_cannot_be_located_is_solved_but_not_differentiated():
    def end(y0, **options):
        return odeint(by_rank, y0, [0, 0.5], **options)[-1, 0]

    y0 = jnp.array([2.0, 1])
    close(end(y0), 1.5)
    for derivative in jax.grad, jax.jacfwd:
        with pytest.raises(ValueError, match=r'test_crossings.py:\d+.*rank.*switches="ignore"'):
            jax.eval_shape(derivative(end), y0)
    jax.eval_shape(jax.grad(lambda y0: end(y0, switches="ignore")), y0)


@pytest.mark.core
def test_a_solver_that_cannot_locate_refuses_a_derivative():
    def end(c):
        return odeint(two_rates(c), 0.0, [0, 2], solver=JaxDopri5())[-1]

    close(end(1.0), 1.75, 100)
    with pytest.raises(ValueError, match=r"test_crossings.py:\d+.*JaxDopri5 cannot locate"):
        jax.eval_shape(jax.grad(end), 1.0)


@pytest.mark.parametrize("options", [{"solver": RK4(8)}, {"switches": "ignore"}], ids=str)
def test_fixed_steps_and_the_option_leave_switches_alone(options):
    assert jax.jit(jax.grad(lambda c: odeint(two_rates(c), 0.0, [0, 2], **options)[-1]))(1.0) == 0


@pytest.mark.core
def test_a_continuous_field_compiles_to_the_same_program():
    def program(**options):
        def end(y0):
            return solve(lambda y, t: jax.nn.leaky_relu(-y) + jax.nn.elu(y), y0, [0, 1], **options)

        return jax.jit(end).lower(1.0).as_text()

    assert program() == program(switches="ignore")


@pytest.mark.core
def test_a_bad_policy_is_refused():
    with pytest.raises(ValueError, match='switches must be "locate" or "ignore", not False'):
        solve(two_rates(1), 0.0, [0, 1], switches=False)


SET_OFF = {
    "a ramp in time": lambda y, t, start: jnp.maximum(t - start, 0),
    "a ramp in the state": lambda y, t, start: jax.nn.relu(y[2] - start),
}


@pytest.mark.parametrize("name", SET_OFF)
def test_a_state_that_rests_on_a_switch_leaves_it_when_a_kink_sets_it_off(name):
    def time_above_zero(start):
        func = lambda y, t: (SET_OFF[name](y, t, start), jnp.where(y[0] > 0, 1.0, 0), 1.0)  # noqa: E731
        return odeint(func, (0.0, 0.0, 0.0), [0, 3])[1][-1]

    close(with_gradient(time_above_zero, 1.3), (1.7, -1))


def test_the_jumps_of_an_angle_and_of_a_test_for_saturation_are_located():
    def integral(rate):
        def func(y, t):
            saturated = y[0] != jnp.clip(y[0], -1, 1)
            return rate, jnp.arctan2(jnp.sin(y[0]), jnp.cos(y[0])) + jnp.where(saturated, 1, 0.0)

        return odeint(func, (0.0, 0.0), [0, 3])[1][-1]

    def exact(rate):
        return ((3 * rate - 2 * np.pi) ** 2 / 2 + 3 * rate - 1) / rate

    close(with_gradient(integral, 1.5), with_gradient(exact, 1.5))


def test_a_state_may_settle_on_a_switch():
    def func(y, t):
        return 3 * (1 - y[0]), jnp.where(y[0] > 1, 1e-9, 0) + jnp.where(y[0] > 0.5, 1.0, 0)

    close(jax.jit(lambda: odeint(func, (0.0, 0.0), [0, 25])[1][-1])(), 25 - np.log(2) / 3)
