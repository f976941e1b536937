import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hk_ode
from hk_ode import ODEfunc

from .tools import normal, run, shapes_at_init


@pytest.mark.parametrize("num_probes", [1, 4, 19])
@pytest.mark.parametrize("noise", ["rademacher", "gaussian"])
def test_estimator_has_the_mean_and_variance_of_theory(noise, num_probes):
    rows, matrix = 40000, normal(4, 4) + np.eye(4)

    def model(y):
        func = ODEfunc(lambda y, t: y @ matrix, noise=noise, num_probes=num_probes)
        return -func((y, jnp.zeros(rows)), 0.0)[1]

    estimates = run(model, np.ones((rows, 4)))
    symmetric = (matrix + matrix.T) / 2
    diagonal = np.sum(np.diag(matrix) ** 2) if noise == "rademacher" else 0
    variance = 2 * (np.sum(symmetric**2) - diagonal) / num_probes
    assert abs(estimates.mean() - np.trace(matrix)) < 4 * np.sqrt(variance / rows)
    assert_allclose(estimates.var(), variance, rtol=0.05)


@pytest.mark.parametrize("size", [1, 3, 37])
def test_exact_divergence_of_a_nonlinear_field(x64, size):
    matrix, y = normal(size, size), normal(2, 3, size, seed=1)

    def model(y, gain):
        func = ODEfunc(lambda y, t, gain: gain * jnp.sin(y @ matrix + t), "exact")
        return func((y, jnp.zeros((2, 3))), 0.5, gain)

    dy, minus_div = run(model, y, 2.0, key=None)
    assert_allclose(dy, 2 * np.sin(y @ matrix + 0.5))
    assert_allclose(minus_div, -2 * np.cos(y @ matrix + 0.5) @ np.diag(matrix))


@pytest.mark.parametrize(
    ("y", "logp", "size"),
    [
        ((3,), (), 3),
        ((3,), (1,), 3),
        ((3, 3), (3, 1), 3),
        ((5, 1), (5, 1), 1),
        ((2, 1, 4, 4), (2, 1), 16),
        ((2, 4, 4, 3), (2,), 48),
    ],
)
def test_logp_says_what_a_row_is(y, logp, size):
    def model(y, logp):
        return ODEfunc(lambda y, t: 2 * y)((y, logp), 0.0)[1]

    minus_div = run(model, np.ones(y), np.zeros(logp))
    assert minus_div.shape == logp
    assert_allclose(minus_div, -2 * size)


@pytest.mark.parametrize("solver", [None, hk_ode.Dopri5()], ids=repr)
def test_in_odeint_probes_stay_the_same_throughout(solver):
    matrix = normal(3, 3)

    def model(y):
        func = ODEfunc(lambda y, t: y @ matrix, noise="gaussian")
        return hk_ode.odeint(func, (y, jnp.zeros((6, 1))), [0, 0.5, 1], solver=solver)[1]

    with jax.checking_leaks():
        logp = run(model, normal(6, 3))
    assert logp.shape == (3, 6, 1) and len(np.unique(logp[2])) == 6
    assert_allclose(logp[2], 2 * logp[1], rtol=1e-4)


def test_the_field_runs_once_whatever_the_divergence():
    calls = []

    def field(y, t):
        calls.append(t)
        return y

    def model(y):
        func = ODEfunc(field, num_probes=5)
        assert func((y, None), 0)[1] is None
        func((y, jnp.zeros(2)), 1)
        func((y, jnp.zeros(2)), 2, divergence="exact")

    shapes_at_init(model, np.ones((2, 3)))
    assert calls == [0, 1, 2]


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda y: ODEfunc([64, 64]), TypeError, "field must be a function"),
        (lambda y: ODEfunc(jnp.add, "brute"), ValueError, "'hutchinson', 'exact'"),
        (lambda y: ODEfunc(jnp.add, noise="normal"), ValueError, "'gaussian'"),
        (lambda y: ODEfunc(jnp.add, num_probes=0), ValueError, "at least 1"),
        (lambda y: ODEfunc(jnp.add, num_probes=1.5), ValueError, "integer"),
        (lambda y: ODEfunc(jnp.add)(y, 0.0), TypeError, "y, logp"),
        (lambda y: ODEfunc(jnp.add)((y, jnp.zeros(3)), 0.0), ValueError, r"\(2,\) or \(2, 1\)"),
        (lambda y: ODEfunc(lambda y, t: y.T)((y, None), 0.0), ValueError, r"\(2, 3\).*\(3, 2\)"),
        (lambda y: ODEfunc(lambda y, t: None)((y, y[:, 0]), 0.0), ValueError, "return an array"),
    ],
)
@pytest.mark.unoptimized
def test_misuse_gets_a_message_that_names_the_cause(misuse, error, message):
    with pytest.raises(error, match=message):
        shapes_at_init(misuse, np.ones((2, 3)))


def test_a_field_with_a_linear_solve_keeps_forward_mode():
    """The probe is multiplied by the transposed Jacobian only if the field has a `custom_vjp`."""
    inverse = np.array([[1.0, 2.0], [0.0, 3.0]])

    def rates(y):
        func = ODEfunc(lambda y, t: jnp.linalg.solve(np.linalg.inv(inverse), y))
        return func((y, 0.0, 0.0), 0.0, penalties=[hk_ode.jacobian_norm])

    _, minus_trace, norm = run(rates, np.ones(2))
    probe = np.array([1, (-minus_trace - 4) / 2])  # e.Je is 4 + 2 e0 e1, and e0 squares to 1.
    assert_allclose(norm, np.square(inverse @ probe).sum(), rtol=1e-5)
