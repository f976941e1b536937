"""Rodas5P on stiff problems, against closed forms and SciPy."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.integrate import solve_ivp
from scipy.linalg import expm

import hk_ode
from hk_ode._inputs.options import read_options
from hk_ode._inputs.state import StateTree
from hk_ode._jax.matrices import inverse
from hk_ode._methods.base import Segment
from hk_ode._methods.rosenbrock import Rosenbrock

RODAS = hk_ode.Rodas5P()


def robertson(y, t, k):
    slow, fast, back = k[0] * y[0], k[1] * y[1] ** 2, k[2] * y[1] * y[2]
    return [back - slow, slow - fast - back, fast]


def following(y, t, a):
    """Its solution is `a cos t`."""
    return -1e6 * (y - a * jnp.cos(t)) - a * jnp.sin(t)


@pytest.mark.parametrize("size", [1, 5, 20])
def test_the_inverse_pivots_whatever_the_scales_of_the_rows(size):
    rng = np.random.default_rng(0)
    matrices = np.eye(size)[::-1] + 0.1 * rng.normal(size=(3, size, size)) * (1 - np.eye(size))
    scales = 10.0 ** rng.integers(-9, 9, (3, size, 1))
    got = np.asarray(inverse(jnp.float32(matrices * scales)))
    np.testing.assert_allclose(got * scales.mT, np.linalg.inv(matrices), atol=1e-5)
    assert not np.isfinite(inverse(jnp.zeros((1, size, size)))).any()


def test_a_step_has_order_5_and_its_interpolant_order_4(x64):
    method = Rosenbrock(read_options(StateTree(1.0), 1e-6, 1e-6, 1, 1))
    h, y = jnp.array([0.04, 0.02]), jnp.full((2, 1), 1 / (2 - np.sin(1)))
    t = jnp.ones_like(h)

    @jax.jit
    def step():
        field = lambda y, t: jnp.cos(t)[:, None] * y**2  # noqa: E731
        result = method.step(field, y, method.blank_memory(y, t), t, h)
        return result.y, method.interpolant(Segment(t, h, y, result.dense)).at(t + h / 3)

    for got, time, order in zip(step(), (t + h, t + h / 3), (5, 4), strict=True):
        errors = np.abs(got[:, 0] - 1 / (2 - np.sin(time)))
        assert np.log2(errors[0] / errors[1]) == pytest.approx(order + 1, abs=0.35)


@pytest.mark.core
def test_outputs_between_long_steps_are_within_tolerance(x64):
    t = np.linspace(0, 10, 101)
    solution = hk_ode.solve(following, 1.0, t, 1.0, rtol=1e-3, atol=1e-3, solver=RODAS)
    np.testing.assert_allclose(solution.ys, np.cos(t), atol=3e-3)
    assert solution.num_steps < 30


def test_robertson_in_float32_agrees_with_radau_in_lanes_and_in_any_units():
    k, t = np.array([0.04, 3e7, 1e4]), np.array([0, 1, 100, 1e5])

    def radau(k):
        options = {"t_eval": t, "rtol": 1e-10, "atol": 1e-16}
        return solve_ivp(
            lambda t, y: robertson(y, t, k), t[[0, -1]], [1, 0, 0], "Radau", **options
        ).y.T

    def loss(k, units):
        field = lambda y, t: units * jnp.stack(robertson(y / units, t, k))  # noqa: E731
        ys = hk_ode.odeint(field, units * jnp.array([1.0, 0, 0]), t, solver=RODAS) / units[None]
        return ys[-1, 0], ys

    units = jnp.array([[1.0, 1, 1], [1e-9, 1, 1e9], [1e6, 1e-6, 1]])
    slopes, ys = jax.jit(jax.vmap(jax.grad(loss, has_aux=True), (None, 0)))(jnp.float32(k), units)
    np.testing.assert_allclose(ys, np.broadcast_to(radau(k), ys.shape), rtol=1e-4)
    moves = k * np.array([1e-4, 0, 0])
    exact = (radau(k + moves) - radau(k - moves))[-1, 0] / (2 * moves[0])
    np.testing.assert_allclose(slopes[:, 0], exact, rtol=1e-4)


def test_second_derivatives_with_respect_to_a_rate_and_the_end_time_with_few_checkpoints(x64):
    def end(x):
        solver = hk_ode.Rodas5P(checkpoints=4)
        return hk_ode.odeint(
            following, x[0] ** 2, jnp.stack([0.0, x[1]]), x[0] ** 2, solver=solver
        )[-1]

    x = jnp.array([1.5, 2.0])
    exact = jax.hessian(lambda x: x[0] ** 2 * jnp.cos(x[1]))(x)
    np.testing.assert_allclose(jax.jit(jax.hessian(end))(x), exact, atol=1e-4)


def test_a_haiku_field_on_a_complex_pytree():
    @hk.without_apply_rng
    @hk.transform
    def model(y):
        def field(y, t):
            pull = hk.get_parameter("rate", (), init=jnp.ones)
            # The imaginary part makes it linear over the reals only.
            return {
                "z": -2e3j * y["z"].imag.astype("complex64") - pull.astype("complex64") * y["z"]
            }

        return hk_ode.odeint(field, y, [0.0, 2.0], solver=RODAS)["z"][-1].real

    y = {"z": jnp.complex64(3 + 1j)}
    value, slope = jax.jit(jax.value_and_grad(model.apply))(model.init(None, y), y)
    assert value == pytest.approx(3 * np.exp(-2), rel=1e-5)
    assert slope["~"]["rate"] == pytest.approx(-6 * np.exp(-2), rel=1e-5)


def test_a_gradient_at_rest_is_controlled(x64):
    matrix = np.array([[-1e5, 1e5, 0], [0, -0.1, 5], [0, -5, -0.1]])
    end = lambda y: hk_ode.odeint(lambda y, t: matrix @ y, y, [0, 3], solver=RODAS)[-1]  # noqa: E731
    np.testing.assert_allclose(jax.jit(jax.jacfwd(end))(jnp.zeros(3)), expm(3 * matrix), atol=1e-6)


def test_a_jacobian_from_before_a_kink_does_not_hold_the_state_back(x64):
    def field(y, t):
        return jnp.cos(t) - 1e9 * jnp.maximum(y - 1, 0)

    ys = hk_ode.odeint(field, 1.0, [0, 2, 3], solver=RODAS)
    np.testing.assert_allclose(ys[1:], np.sin([2, 3]), atol=1e-6)


def test_a_blow_up_fails_and_keeps_the_outputs_before_it():
    solution = hk_ode.solve(lambda y, t: y**2, 1.0, [0.0, 0.5, 2.0], solver=RODAS)
    assert not solution.ok
    np.testing.assert_allclose(solution.ys, [1, 2, np.nan], rtol=1e-5)


@pytest.mark.core
def test_what_has_no_dense_jacobian_is_refused():
    with pytest.raises(ValueError, match="at most 4,096 entries, but it has 5000"):
        hk_ode.solve(lambda y, t: -y, jnp.ones(5000), [0, 1], solver=RODAS)
    negative = jax.custom_vjp(lambda y: -y)
    negative.defvjp(lambda y: (-y, None), lambda _, bar: (-bar,))
    with pytest.raises(TypeError, match="no forward-mode derivative"):
        hk_ode.solve(lambda y, t: negative(y), 1.0, [0, 1], solver=RODAS)


@pytest.mark.unoptimized
def test_an_infinite_second_derivative_gives_nan_rather_than_a_gradient_that_is_slightly_off():
    def end(start):
        def field(y, t):
            return jnp.stack([-(y[0] ** 2), -((y[0] * y[1]) ** 1.5)])

        return hk_ode.solve(field, start, [0, 1e3], solver=RODAS).ys[-1, 0]

    slope = jax.jit(jax.grad(end))
    assert slope(jnp.array([1, 1e-3]))[0] == pytest.approx(1001**-2, rel=1e-4)
    assert np.isnan(slope(jnp.array([1.0, 0]))[0])


@pytest.mark.unoptimized
def test_few_steps_are_rejected_as_van_der_pol_approaches_its_jumps(x64):
    def field(y, t):
        return jnp.stack([y[1], 1e3 * (1 - y[0] ** 2) * y[1] - y[0]])

    options = {"solver": hk_ode.Rodas5P(), "rtol": 1e-5, "atol": 1e-5}
    solution = hk_ode.solve(field, jnp.array([2.0, 0]), [0, 3000], **options)
    assert solution.ys[-1, 0] == pytest.approx(-1.510607, abs=1e-4)  # From SciPy's Radau.
    attempts = int(solution.num_evals) / 9
    assert attempts < 1.3 * int(solution.num_steps)  # Without prediction, the factor is over 1.5.


def test_rounded_coefficients_do_not_bias_the_gradient_of_a_long_solve():
    """A relative bias of 1e-6 in the backward pass would shift its phase by 3e-4."""

    def end(y0):
        return hk_ode.odeint(lambda y, t: jnp.stack([y[1], -y[0]]), y0, [0, 300], solver=RODAS)[-1]

    y0 = jnp.array([1.0, 0.0])
    ys, pull_back = jax.vjp(end, y0)
    # Every step rotates and scales, so the transposed steps must undo the rotation exactly.
    np.testing.assert_allclose(pull_back(ys)[0], (ys @ ys) * y0, atol=2e-5)
