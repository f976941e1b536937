"""The tolerance covers the gradient, also where the solution shows nothing of it."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import expm
from scipy.optimize import brentq

from hk_ode import Adams, Bosh3, Dopri5, Dopri8, JaxDopri5, Status, Tsit5, solve

TOL = dict(rtol=1e-5, atol=1e-5)

# For each: the slope of (clock, p, q) as `matrix @ y + (1, 0, 0) + a * push * cos(rate t + phase)`.
# The last number is the derivative of the final state's sum by `a`, at `a = 0`.
CASES = {
    "fast forcing": (0, 0, 0, (1, 0, 0), 40, 0, 1, np.sin(40) / 40),
    "fast decay at rest": (0, 30, 0, (0, 1, 0), 0, 0, 2, 1 / 30),
    "oscillator at rest": (0, 0, 12, (0, 0, 1), 0, 0, 3, (1 - np.cos(36) + np.sin(36)) / 12),
    "a new term": (0.1, 0, 0, (1, 0, 0), 2 * np.pi, -np.pi / 2, 10, -0.10058),
}


def final_sum(a, case, solver, wrap=lambda x: x):
    slow, fast, turn, push, rate, phase, end = case

    def func(y, t):
        free = jnp.stack([1 - slow * y[0], turn * y[2] - fast * y[1], -turn * y[1]])
        return wrap(free + a * push * jnp.cos(rate * t + phase))

    return solve(func, jnp.zeros(3), [0, end], solver=solver, **TOL).ys[-1].sum()


def on_all_cases(derivative):
    *columns, expected = (np.array(x, np.float32) for x in zip(*CASES.values(), strict=True))
    return jax.jit(jax.vmap(lambda case: derivative(jnp.float32(0), case)))(columns), expected


@pytest.mark.parametrize(
    "solver",
    [Dopri5(), Tsit5(checkpoints=4), Bosh3(), Dopri8(), Adams(), Dopri5(norm="rms"), JaxDopri5()],
    ids=repr,
)
def test_a_term_that_starts_at_zero_has_the_right_gradient(solver):
    assert_allclose(*on_all_cases(jax.grad(lambda *x: final_sum(*x, solver))), atol=3e-4)


def test_a_term_that_starts_at_zero_has_the_right_forward_derivative():
    assert_allclose(*on_all_cases(jax.jacfwd(lambda *x: final_sum(*x, Dopri5()))), atol=1e-4)


def test_a_term_at_zero_is_right_through_a_custom_vjp_that_jax_cannot_differentiate_again():
    def on_host(x):
        return jax.pure_callback(lambda x: x, jax.typeof(x), x, vmap_method="expand_dims")

    identity = jax.custom_vjp(on_host)
    identity.defvjp(lambda x: (on_host(x), None), lambda _, bar: (on_host(bar),))
    gradient = jax.grad(lambda *x: final_sum(*x, Dopri5(), identity))
    assert_allclose(*on_all_cases(gradient), atol=2e-4)


def test_without_control_only_a_state_that_is_wholly_at_rest_is_safe():
    solver = Dopri5(norm="rms", control_gradient=False)

    @jax.jit
    @jax.grad
    def gradient(a, clock):
        func = lambda y, t: jnp.stack([clock, a - 30 * y[1]])  # noqa: E731
        return solve(func, jnp.zeros(2), [0, 2], solver=solver, **TOL).ys[-1, 1]

    assert_allclose(gradient(0.0, 0.0), 1 / 30, atol=1e-4)
    assert abs(gradient(0.0, 1.0)) > 1e3


def test_one_row_among_many_has_the_right_gradient():
    rates = np.r_[40, np.zeros(9999)].astype(np.float32)

    def loss(a):
        func = lambda y, t: 1 + a * jnp.cos(rates * t)  # noqa: E731
        return solve(func, jnp.zeros(10000), [0, 1], solver=Dopri5(), **TOL).ys[-1].sum()

    assert_allclose(jax.jit(jax.grad(loss))(jnp.zeros(10000))[0], np.sin(40) / 40, atol=2e-4)


@pytest.mark.parametrize("solver", [Dopri5(), JaxDopri5()], ids=repr)
def test_one_parameter_among_many_has_the_right_gradient(solver):
    """It drives an integral, which the field does not read, through two wide layers."""

    def model():
        def func(y, t):
            a = hk.get_parameter("a", (), init=jnp.zeros)
            hidden = hk.Linear(64, name="first")(jnp.full(64, a * jnp.cos(40 * t)) + 0 * y[0].sum())
            return -0.1 * hk.Linear(64, name="own")(y[0]), hk.Linear(64, name="last")(hidden).sum()

        return solve(func, (jnp.ones(64), 0.0), [0, 1], solver=solver, **TOL).ys[1][-1]

    transformed = hk.without_apply_rng(hk.transform(model))
    params = jax.jit(transformed.init)(jax.random.key(0))
    gain = (params["first"]["w"] @ params["last"]["w"]).sum()
    gradient = jax.jit(jax.grad(transformed.apply))(params)
    assert_allclose(gradient["~"]["a"] / gain, np.sin(40) / 40, atol=3e-4)


def test_fast_modes_of_a_large_matrix_at_rest_are_resolved():
    rng = np.random.default_rng(0)
    skew = rng.normal(size=(40, 40))
    w = skew - skew.T - np.eye(40)

    def loss(y0):
        func = lambda y, t: (y[0] @ np.float32(w), 1.0)  # noqa: E731
        return solve(func, (y0, 0.0), [0, 2], solver=Dopri5(), **TOL).ys[0][-1].sum()

    assert_allclose(jax.jit(jax.grad(loss))(jnp.zeros(40)), expm(2 * w).sum(1), atol=2e-3)


def test_a_singular_derivative_is_right_and_does_not_stall_the_solve():
    def end(rate):
        func = lambda y, t: rate * jnp.sqrt(jnp.abs(y)) + 1  # noqa: E731
        solution = solve(func, 0.0, [0, 1], solver=Dopri5())
        return solution.ys[-1], solution

    def exact(rate):
        return brentq(lambda root: rate * root - np.log1p(rate * root) - rate**2 / 2, 0, 9) ** 2

    gradient, solution = jax.grad(end, has_aux=True)(1.0)
    assert solution.status == Status.OK and solution.num_evals < 1000
    assert_allclose(gradient, (exact(1.0001) - exact(0.9999)) / 2e-4, rtol=1e-5)


def test_a_large_state_does_not_hide_a_small_term():
    def end(a, y0):
        func = lambda y, t: -0.1 * y + a * jnp.sin(2 * np.pi * t)  # noqa: E731
        return solve(func, y0, [0, 10], solver=Dopri5(), **TOL).ys[-1]

    gradients = jax.jit(jax.vmap(jax.grad(end), (None, 0)))(0.0, np.array([1, 1e4, 1e7]))
    assert_allclose(gradients, -0.10058, atol=1e-4)


@pytest.mark.parametrize("solver", [Bosh3(), Dopri5()], ids=repr)
def test_steps_stay_stable_after_a_state_has_settled_to_the_last_bit(solver):
    def end(y0, level, rate):
        func = lambda y, t: rate * (level - y)  # noqa: E731
        return solve(func, y0, [0, 50], solver=solver, **TOL).ys[-1]

    rates = np.linspace(5, 50, 256, dtype=np.float32)
    y0_bar, level_bar = jax.jit(jax.vmap(jax.grad(end, (0, 1)), (None, None, 0)))(2.0, 1.0, rates)
    assert_allclose(y0_bar, 0, atol=1e-3)
    assert_allclose(level_bar, 1, atol=1e-3)


@pytest.mark.parametrize("hidden", [False, True])
def test_one_coupling_that_starts_at_zero_in_a_large_matrix_has_the_right_gradient(hidden):
    coupling, mixing = np.eye(40, k=1, dtype="f"), np.full((40, 40), 0.5, "f")
    coupling[1:] = 0

    def end(a):
        def func(y, t):
            return (y @ mixing if hidden else y) @ (a * jnp.cos(40 * t) * coupling)

        return solve(func, jnp.eye(40)[0], [0, 1], solver=Dopri5(), **TOL).ys[-1, 1]

    assert_allclose(jax.jit(jax.grad(end))(0.0), np.sin(40) / (80 if hidden else 40), atol=1e-3)


def test_lanes_share_the_weights_and_their_direction():
    def end(w, y0, rate):
        return solve(lambda y, t: rate * jnp.tanh(y @ w), y0, [0, 1], solver=Adams()).ys[-1].sum()

    gradient = jax.jit(jax.grad(lambda *args: jax.vmap(end, (None, 0, 0))(*args).sum()))
    program = gradient.lower(jnp.ones((50, 50)), jnp.ones((7, 50)), jnp.ones(7)).as_text()
    assert "<50x50xf32>" in program and "7x50x50" not in program


def test_a_row_of_a_square_layer_is_controlled_although_its_own_output_is_unused():
    def end(weights):
        def field(y, t):
            hidden = jnp.append(jnp.tanh(y @ jnp.full((2, 31), 0.3)), jnp.cos(200 * t))
            return (hidden @ weights)[:2]

        return solve(field, jnp.ones(2), [0, 1.0], solver=Dopri5()).ys[-1, 0]

    gradient = jax.jit(jax.grad(end))(jnp.zeros((32, 32)))
    assert abs(gradient[-1, 0] - np.sin(200) / 200) < 2e-5
