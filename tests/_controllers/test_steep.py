"""A continuous function that stands in for a switch has the right gradient, or none."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import Adams, Auto, Dopri5, Event, JaxDopri5, Jumps, SolveError, Status, solve

SIGNS = {
    "tanh": jnp.tanh,
    "clip": lambda u: jnp.clip(u, -1, 1),
    "ratio": lambda u: u / jnp.sqrt(u**2 + 1),
}
WIDTHS = np.geomspace(1e-10, 1e-3, 36, dtype="f")
DISTANCES = np.random.default_rng(0).uniform(0.3, 0.9, len(WIDTHS)).astype("f")


def crossing(sign, distance, width, **options):
    """The speed changes from 0.5 to 1.5 at 0, so the end has a derivative of -3 in `distance`."""
    solution = solve(lambda y, t: 1 + sign(y / width) / 2, -distance, [0, 3.0], **options)
    return solution.ys[-1], solution.status


@pytest.mark.parametrize(
    "solver, name",
    [(Auto(), name) for name in SIGNS]
    + [(Adams(), "tanh"), (JaxDopri5(), "tanh"), (JaxDopri5(), "clip")],
    ids=lambda x: x if isinstance(x, str) else type(x).__name__,
)
def test_the_gradient_is_right_or_nan_at_every_width(solver, name):
    gradient = jax.grad(lambda *a: crossing(SIGNS[name], *a, solver=solver)[0])
    found = jax.jit(jax.vmap(gradient))(DISTANCES, WIDTHS)
    assert np.isfinite(found[WIDTHS > 1e-4]).all()
    assert_allclose(found[np.isfinite(found)], -3, rtol=3e-3)


@pytest.mark.parametrize("solver", [Dopri5(), JaxDopri5()], ids=["native", "jax"])
@pytest.mark.parametrize(
    "sign",
    [
        lambda y, width: jnp.tanh(jnp.ones((1, 1)) @ y / width),
        lambda y, width: y / jnp.sqrt(y @ y + width**2),
    ],
    ids=["projected", "normalised"],
)
def test_a_small_product_does_not_hide_it(sign, solver):
    def end(distance, width):
        field = lambda y, t: 1 + sign(y, width) / 2  # noqa: E731
        return solve(field, -distance[None], [0, 3.0], solver=solver).ys[-1, 0]

    found = jax.jit(jax.vmap(jax.grad(end)))(DISTANCES, WIDTHS)
    assert np.isfinite(found[WIDTHS > 1e-4]).all()
    assert_allclose(found[np.isfinite(found)], -3, rtol=3e-3)


@pytest.mark.parametrize("solver", [Dopri5(), JaxDopri5()], ids=["native", "jax"])
@pytest.mark.parametrize(
    "step",
    [
        lambda t: jnp.interp(t, jnp.array([0, 1.3, 1.3, 3]), jnp.array([0.0, 0, 1, 1])),
        lambda t: 1 / (1 + jnp.exp(1e8 * (1.3 - t))),
    ],
    ids=["repeated knot", "logistic"],
)
def test_a_jump_at_a_fixed_time_is_not_refused(step, solver):
    def end(gain):
        field = lambda y, t: gain * step(t) + 0 * jnp.tanh(y)  # noqa: E731
        return solve(field, 1.0, [0, 3.0], solver=solver).ys[-1]

    assert_allclose(jax.jit(jax.grad(end))(1.0), 1.7, rtol=1e-3)


@pytest.mark.parametrize("root", [jnp.cbrt, lambda x: x ** (1 / 3)], ids=["cbrt", "power"])
def test_a_root_of_the_remaining_time_is_not_refused(root):
    def end(gain):
        field = lambda y, t: gain * root(1 - t) + 0 * jnp.tanh(y)  # noqa: E731
        return solve(field, 1.0, [0, 1.0], solver=JaxDopri5()).ys[-1]

    assert_allclose(jax.jit(jax.grad(end))(1.0), 3 / 4, rtol=1e-4)


def test_the_continuous_adjoint_resolves_it_beside_a_forcing():
    def end(distance, width):
        def field(y, t):
            return jnp.stack([1 + jnp.tanh(y[0] / width) / 2, y[0] * jnp.cos(t)])

        return solve(field, jnp.stack([-distance, 0]), [0, 3.0], solver=JaxDopri5()).ys[-1, 1]

    found = jax.jit(jax.vmap(jax.grad(end), (0, None)))(DISTANCES, 1e-7)
    assert_allclose(found, 2 * np.sin(2 * DISTANCES) - 3 * np.sin(3), atol=2e-3)


def test_only_a_differentiated_solve_is_refused_and_the_error_gives_a_remedy():
    def end(distance):
        solution = solve(lambda y, t: 1 + y / (abs(y) + 1e-12) / 2, -distance, [0, 3.0])
        solution.check()
        return solution.ys[-1]

    assert_allclose(end(0.5), 3, rtol=1e-3)
    with pytest.raises(SolveError, match=r"TOO_STEEP.*sign\(v\)"):
        jax.jvp(end, [0.5], [1.0])


def test_a_steep_function_of_the_time_is_refused_only_if_its_time_is_differentiated():
    def end(gain, start):
        field = lambda y, t: gain * jax.nn.sigmoid((t - start) / 1e-9) + 0 * jnp.tanh(y)  # noqa: E731
        solution = solve(field, 1.0, [0, 3.0], solver=Dopri5())
        return solution.ys[-1], solution.status

    assert_allclose(jax.grad(end, 0, has_aux=True)(1.0, 1.3)[0], 1.7, rtol=1e-3)
    assert jax.grad(end, 1, has_aux=True)(1.0, 1.3)[1] == Status.TOO_STEEP


def test_a_located_ramp_is_not_refused():
    def end(start):
        field = lambda y, t: jax.nn.hard_sigmoid((t - start) * 1e8) + 0 * jnp.tanh(y)  # noqa: E731
        return solve(field, 1.0, [0, 3.0], solver=Dopri5()).ys[-1]

    assert_allclose(jax.jit(jax.grad(end))(1.3), -1, rtol=1e-4)


def test_a_state_that_stays_in_the_steep_part_is_not_refused():
    def product(rate, width):
        def field(y, t):
            uptake = rate * y[0] / (abs(y[0]) + width)
            return jnp.stack([-uptake, uptake - y[1]])

        solution = solve(field, jnp.array([1.0, 0]), [0, 3.0], mxstep=1000)
        return solution.ys[-1, 1], solution.status

    gradient = jax.vmap(jax.grad(product, has_aux=True), (None, 0))
    found, status = jax.jit(gradient)(1.0, np.geomspace(3e-7, 1e-5, 12, dtype="f"))
    # Where explicit steps chatter across the steep part, the solve reaches its step limit.
    assert Status.TOO_STEEP not in status and (status == Status.OK).sum() >= 6
    # The product is `rate * (exp(1 / rate) - 1) * exp(-3)`.
    assert_allclose(found[status == Status.OK], -np.exp(-3), rtol=1e-3)


@pytest.mark.parametrize("solver", [Dopri5(), JaxDopri5()], ids=["native", "jax"])
def test_friction_from_rest_is_not_refused(solver):
    def speed(force):
        return solve(lambda v, t: force - v / (abs(v) + 1e-12), 0.0, [0, 2.0], solver=solver).ys[-1]

    assert_allclose(jax.jit(jax.grad(speed))(2.0), 2, rtol=1e-4)


@pytest.mark.parametrize("solver", [Dopri5(), JaxDopri5()], ids=["native", "jax"])
def test_a_jump_that_the_user_chose_to_ignore_is_not_refused(solver):
    held = lambda u: jax.lax.stop_gradient(jnp.tanh(u))  # noqa: E731
    for sign, switches in (jnp.tanh, "ignore"), (held, "locate"):
        gradient = jax.grad(crossing, 1, has_aux=True)
        found, status = gradient(sign, 0.5, 1e-20, solver=solver, switches=switches)
        assert status == Status.OK and abs(found + 1) < 1e-5


def test_a_state_that_a_dose_lifts_out_of_the_steep_part_is_not_refused():
    def left(rate):
        def field(y, t):
            return jnp.stack([-2 * y[0], 2 * y[0] - rate * y[1] / (0.01 + y[1])])

        dose = Jumps(jnp.array([700.0]), update=lambda y, t, i: y.at[0].add(100))
        return solve(field, jnp.zeros(2), [0, 705.0], jumps=dose).ys[-1, 1]

    # The elimination is saturated for all but a thousandth of the five hours.
    assert_allclose(jax.jit(jax.grad(left))(10.0), -5, rtol=2e-3)


def test_an_algebraic_variable_may_have_a_kink():
    def end(gain):
        def field(y, t):
            return jnp.stack([1 - y[1], y[1] - gain * jnp.maximum(y[0] - 0.5, 0)])

        return solve(field, jnp.zeros(2), [0, 2.0], mass=jnp.array([1.0, 0])).ys[-1, 0]

    # The end is `0.5 + (1 - exp(-1.5 gain)) / gain`.
    assert_allclose(jax.jit(jax.grad(end))(1.0), 2.5 * np.exp(-1.5) - 1, rtol=1e-4)


def test_the_continuous_adjoint_accepts_a_kink_in_time_and_a_late_start():
    def lagged(onset):
        field = lambda y, t: jnp.maximum(t - onset, 0) - y  # noqa: E731
        return solve(field, 1.0, [0, 20.0], solver=JaxDopri5()).ys[-1]

    def seasonal(rate, start):
        field = lambda y, t: 1 + jnp.sin(2 * jnp.pi * t) - rate * y / (1 + y)  # noqa: E731
        return solve(field, 1.0, start + jnp.linspace(0, 5, 11), solver=JaxDopri5()).ys.sum()

    assert_allclose(jax.jit(jax.grad(lagged))(10.0), np.expm1(-10), rtol=1e-4)
    gradient = jax.jit(jax.grad(seasonal))
    assert_allclose(gradient(1.0, 2000.0), gradient(1.0, 0.0), rtol=1e-4)


def test_a_spike_that_ends_in_a_reset_is_not_refused():
    def spike_time(gain):
        spike = Event(lambda y, t: y - 5.5, update=lambda y, t: 0 * y, record=1)
        field = lambda y, t: gain * jnp.exp(y) + 0 * jnp.tanh(y)  # noqa: E731
        solution = solve(field, -7.0, [0, 1097.0], events=spike)
        return solution.event_times[0] + 0 * solution.ys[-1]

    assert_allclose(jax.jit(jax.grad(spike_time))(1.0), np.exp(-5.5) - np.exp(7), rtol=1e-4)
