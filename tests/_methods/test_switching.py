"""`Auto` changes between explicit and implicit steps in each lane."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp

import hk_ode


def test_each_lane_takes_the_steps_that_suit_it_and_has_its_true_gradient():
    def loss(a, rates, solver=None):
        def one(rate):
            field = lambda y, t: -rate * (y - a * jnp.cos(t)) - a * jnp.sin(t)  # noqa: E731
            return hk_ode.solve(field, a, jnp.linspace(0, 10, 11), solver=solver)

        solution = jax.vmap(one)(rates)
        return solution.ys.sum(), solution

    rates, exact = jnp.array([0.3, 1e3, 1e7]), np.cos(np.arange(11))
    slope, solution = jax.jit(jax.grad(loss, has_aux=True))(1.0, rates)
    np.testing.assert_allclose(solution.ys, np.tile(exact, (3, 1)), atol=2e-5)
    assert slope == pytest.approx(3 * exact.sum(), abs=1e-4)
    assert (solution.num_steps < 300).all()
    assert solution.num_evals[0] % 6 == 3  # The first lane took explicit steps only.


def test_no_explicit_stage_is_evaluated_while_every_lane_is_stiff():
    def calls_per_step(solver):
        calls = []

        def field(y, t):
            jax.debug.callback(lambda _: calls.append(1), t)
            return -1e7 * (y - jnp.cos(t)) - jnp.sin(t)

        solution = hk_ode.solve(field, 1.0, [0.0, 100.0], solver=solver)
        jax.effects_barrier()
        return len(calls) / solution.num_steps

    with jax.default_device(jax.devices("cpu")[0]):
        assert calls_per_step(hk_ode.Auto()) < calls_per_step(hk_ode.Rodas5P()) + 2


def test_a_lane_changes_back_once_it_is_no_longer_stiff(x64):
    def field(y, t):
        return -1e6 * jnp.exp(-10 * t) * (y - jnp.cos(t)) - jnp.sin(t)

    solution = hk_ode.solve(field, 1.0, [0.0, 100.0])
    assert solution.ys[-1] == pytest.approx(np.cos(100), abs=1e-6)
    assert solution.num_steps < 1500 and 2 * solution.num_evals < 17 * solution.num_steps


def test_a_lane_stays_implicit_through_the_transient_after_each_dose(x64):
    def steps(solver):
        def field(y, t):
            binding = 100 * y[0] * y[1] - 10 * y[2]
            drug = 20.0 * (t % 24 < 1).astype(float) - 0.1 * y[0] - binding
            return jnp.stack([drug, 0.2 * (1 - y[1]) - binding, binding - 0.1 * y[2]])

        options = {"solver": solver, "rtol": 1e-4, "atol": 1e-4}
        return hk_ode.solve(field, jnp.array([0.0, 1, 0]), [0, 240], **options).num_steps

    assert steps(hk_ode.Auto()) < steps(hk_ode.Rodas5P()) + 20


def test_a_drug_that_binds_quickly_under_infusions_that_nothing_declares(x64):
    def field(y, t, rate, xp=jnp):
        drug, target, bound = y
        binding = 1e3 * drug * target - 10 * bound
        infused = xp.where(t % 24 < 1, rate, 0)
        return xp.stack([infused - 0.1 * drug - binding, 1 - target - binding, binding - bound / 5])

    def end(rate):
        solution = hk_ode.solve(field, jnp.array([0.0, 1, 0]), [0, 48], rate)
        return solution.ys[-1, 2], solution.num_steps

    def radau(rate):
        y = [0, 1, 0]
        for a, b in (0, 1), (1, 24), (24, 25), (25, 48):
            slope = lambda t, y, middle=(a + b) / 2: field(y, middle, rate, np)  # noqa: E731
            y = solve_ivp(slope, (a, b), y, "Radau", rtol=1e-9, atol=1e-12).y[:, -1]
        return y[2]

    (value, steps), slope = jax.jit(jax.value_and_grad(end, has_aux=True))(50.0)
    assert value == pytest.approx(radau(50), rel=1e-6) and steps < 6000
    assert slope == pytest.approx((radau(50.01) - radau(49.99)) / 0.02, rel=1e-4)


def test_a_field_with_no_second_derivative_stays_explicit():
    @jax.custom_jvp
    def negative(y):
        return jax.pure_callback(np.negative, y, y, vmap_method="expand_dims")

    negative.defjvp(lambda y, dy: (jax.pure_callback(np.negative, *y, *y), -dy[0]))
    slope = jax.grad(lambda y: hk_ode.solve(lambda y, t: negative(y), y, [0, 1]).ys[-1])(1.0)
    assert slope == pytest.approx(np.exp(-1), rel=1e-5)


def test_implicit_steps_do_not_pass_over_a_smooth_pulse():
    def area(at):
        def field(y, t):
            return [300 * (1 + jnp.exp(-(((t - at) / 0.2) ** 2)) - y[0]), y[0] - 1]

        return hk_ode.solve(field, jnp.array([0, 1 / 300]), [0, 10]).ys[-1, 1]

    np.testing.assert_allclose(jax.vmap(area)(jnp.linspace(2, 9, 71)), 0.2 * np.pi**0.5, rtol=1e-3)


def test_the_rounding_of_large_entries_does_not_stall_the_gradient_for_a_small_capacity():
    def rise(power, capacity):
        def field(y, t):
            flow = 2 * (y[0] - y[1])
            return jnp.stack([(power - flow) / capacity, flow / 80])

        return hk_ode.solve(field, jnp.array([300.0, 300.0]), [0, 100]).ys[-1, 1] - 300

    def exact(power, capacity):
        """The heat supplied, less what keeps the first body warmer than the second."""
        return power * (100 - capacity * 40 / (80 + capacity)) / (80 + capacity)

    found, expected = (np.array(jax.jit(jax.grad(f, (0, 1)))(20.0, 1e-3)) for f in (rise, exact))
    assert found[0] == pytest.approx(expected[0], rel=1e-5)
    # This one divides the rounding of 300 by the capacity.
    assert found[1] == pytest.approx(expected[1], abs=300 * 2.0**-23 / 1e-3)
