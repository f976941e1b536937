"""Mass matrices, and differential-algebraic equations of index 1."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import expm
from scipy.optimize import brentq

import hk_ode

MATRIX = np.array([[2.0, 1.0], [0.5, 3.0]])


def decay_on_a_parabola(y, t, k=1.0):
    """With `mass = (1, 0)`, `x = x0 exp(-k t)` and `z = x^2`."""
    return {"x": -k * y["z"] / y["x"], "z": y["z"] ** 3 - y["x"] ** 6}


CONSTRAINED = {"x": 1, "z": 0}


@pytest.mark.parametrize("solver", [None, hk_ode.Tsit5()])
@pytest.mark.unoptimized
def test_a_regular_matrix_has_a_gradient(solver):
    def end(matrix):
        ys = hk_ode.odeint(lambda y, t: -y, jnp.ones(2), [1, 0], mass=matrix, solver=solver)
        return ys[-1].sum()

    def exact(matrix):
        return jax.scipy.linalg.expm(jnp.linalg.inv(matrix)).sum()

    got, want = (jax.jit(jax.value_and_grad(f))(jnp.float32(MATRIX)) for f in (end, exact))
    np.testing.assert_allclose(np.append(*got), np.append(*want), rtol=1e-4, atol=1e-5)


@pytest.mark.core
def test_a_known_regular_matrix_serves_any_solver():
    ys = hk_ode.odeint(lambda y, t: -y, np.ones(2), [0, 1], mass=MATRIX, solver=hk_ode.RK4(20))
    np.testing.assert_allclose(ys[-1], expm(-np.linalg.inv(MATRIX)).sum(1), rtol=1e-5)


@pytest.mark.unoptimized
def test_a_constraint_holds_between_steps_and_in_two_derivatives(x64):
    def outputs(x):  # Second derivatives have no error control of their own.
        y0, t = {"x": x[0], "z": x[0] ** 2}, [0, 0.3, 1]
        ys = hk_ode.odeint(decay_on_a_parabola, y0, t, x[1], mass=CONSTRAINED, rtol=1e-10)
        return ys["z"].sum()

    def exact(x):
        return (x[0] ** 2 * jnp.exp(-2 * x[1] * jnp.array([0, 0.3, 1]))).sum()

    def derivatives(f, x):
        return jnp.hstack(jax.tree.leaves(jax.jvp(jax.value_and_grad(f), [x], [x])))

    got, want = (
        jax.jit(derivatives, static_argnums=0)(f, jnp.array([1.5, 0.7])) for f in (outputs, exact)
    )
    np.testing.assert_allclose(got, want, rtol=1e-7)


def test_a_circuit_in_si_units_follows_a_step_of_its_source():
    """A capacitor between two resistors. No row of its matrix is 0, and both voltages jump."""

    def voltage(on, capacity):
        def currents(u, t):
            return jnp.stack([jnp.where(t > on, 5.0, 0.0) - u[0], -u[1]]) / 1e3

        mass = capacity * jnp.array([[1.0, -1], [-1, 1]])
        return hk_ode.odeint(currents, jnp.zeros(2), [0, 3e-6], mass=mass)[-1, 1]

    def exact(on, capacity):
        return 2.5 * jnp.exp((on - 3e-6) / (2e3 * capacity))

    got, want = (jax.jit(jax.value_and_grad(f, (0, 1)))(1e-6, 1e-9) for f in (voltage, exact))
    np.testing.assert_allclose(jax.tree.leaves(got), jax.tree.leaves(want), rtol=1e-4)


def test_robertson_with_its_total_as_a_constraint():
    def field(y, t):
        slow, fast, back = 0.04 * y[0], 3e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return [back - slow, slow - fast - back, y.sum() - 1]

    ys = hk_ode.odeint(field, jnp.array([1.0, 0, 0]), [0, 1e5], mass=np.diag([1, 1, 0]))
    np.testing.assert_allclose(ys[-1], [1.78659211e-2, 7.27475146e-8, 0.982134006], rtol=1e-4)


def test_a_start_or_an_update_off_the_constraints_fails():
    def status(start, update):
        jumps = hk_ode.Jumps([0.5], lambda y, t, i: {"x": 2.0, "z": update})
        y0 = {"x": 1.0, "z": start}
        return hk_ode.solve(decay_on_a_parabola, y0, [0, 1], mass=CONSTRAINED, jumps=jumps).status

    found = jax.vmap(status)(jnp.array([1, 1.01, 1]), jnp.array([4, 4, 4.04]))
    assert found.tolist() == [hk_ode.Status.OK, *[hk_ode.Status.INCONSISTENT] * 2]


def test_index_2_fails():
    with pytest.raises(hk_ode.SolveError, match="index 2"):
        hk_ode.odeint(lambda y, t: [y[1], y[0] - t], [0.0, 1.0], [0, 1], mass=[1, 0])


@pytest.mark.core
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mass": np.ones(3)}, r"matrix of shape \(2, 2\)"),
        ({"mass": {"a": 1}}, r"matrix of shape \(2, 2\)"),
        ({"mass": [1, np.nan]}, "finite"),
        ({"mass": 1j}, "real"),
        ({"mass": [[1, 2], [2, 4]], "solver": hk_ode.Dopri5()}, "singular"),
    ],
)
def test_a_bad_mass_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        hk_ode.odeint(lambda y, t: -y, jnp.ones(2), [0, 1], **options)


def test_a_diode_follows_a_large_step_of_its_source():
    def field(y, t):
        return [y[1], jnp.where(t > 1, 5.0, 0.0) - y[1] - 1e-9 * jnp.expm1(y[1] / 0.025)]

    charge, voltage = hk_ode.odeint(field, [0.0, 0.0], [0, 3], mass=[1, 0])
    exact = brentq(lambda v: 5 - v - 1e-9 * np.expm1(v / 0.025), 0, 1)
    np.testing.assert_allclose([charge[-1], voltage[-1]], [2 * exact, exact], rtol=1e-5)


def test_the_derivative_of_an_output_at_a_first_jump_keeps_the_constraint():
    def first(scale):
        func = lambda y, t: jnp.stack([-y[0], y[1] - 2 * y[0]])  # noqa: E731
        jumps = hk_ode.Jumps([0.0], lambda y, t, i: jnp.stack([scale, 3.0]) * y)
        y0, mass = jnp.array([1.0, 2.0]), jnp.array([1.0, 0.0])
        return hk_ode.solve(func, y0, [0, 1], jumps=jumps, mass=mass).ys[0]

    np.testing.assert_allclose(jax.jit(jax.jacrev(first))(3.0), [1, 2], rtol=1e-5)
