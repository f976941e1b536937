import haiku as hk
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from hk_ode import CNF, RK4, ODEfunc, jacobian_norm, kinetic_energy

from .tools import KEY, assert_gradient, normal, random_params, run, shapes_at_init


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.unoptimized
def test_integrals_have_their_closed_forms(x64, reverse):
    rates, end = np.array([[0.5, -1.0], [0.2, 0.7]]), 0.8

    def own(at):
        return at.t * at.divergence + (at.dy / at.y).sum((-2, -1))

    def model(x):
        cnf = CNF(
            ODEfunc(lambda y, t: rates[None] * y), T=end, rtol=1e-10, atol=1e-10, event_ndims=2
        )
        return cnf.solve(x, reverse=reverse, penalties=(kinetic_energy, jacobian_norm, own))

    x = normal(3, 2, 2)
    result = run(model, x)
    data = x * np.exp(-rates * end) if reverse else x
    kinetic, jacobian, custom = result.penalties
    assert_allclose(kinetic, (data**2 * rates / 2 * np.expm1(2 * rates * end)).sum((1, 2)))
    assert_allclose(jacobian, end * np.sum(rates**2))
    assert_allclose(custom, (end**2 / 2 + end) * rates.sum())
    assert result.logp is None


@pytest.mark.parametrize("options", [{}, {"noise": "gaussian", "num_probes": 3}])
def test_jacobian_norm_is_unbiased_and_can_be_exact(options):
    matrix, zeros = normal(3, 3), np.zeros(20000)

    def model(y):
        func = ODEfunc(lambda y, t: jnp.matmul(y, matrix, precision="highest"), **options)
        return [
            func((y, zeros, zeros), 0.0, divergence=divergence, penalties=[jacobian_norm])[2]
            for divergence in (None, "exact")
        ]

    estimates, exact = run(model, np.ones((20000, 3)))
    assert_allclose(exact, np.sum(matrix**2), rtol=1e-6)
    assert abs(estimates.mean() - exact[0]) < 4 * estimates.std() / np.sqrt(20000)


def solve(x, penalties):
    func = ODEfunc(lambda y, t: jnp.tanh(hk.Linear(2)(y) + t))
    return CNF(func, train_T=True, solver=RK4(2)).solve(x, jnp.ones(3), penalties=penalties)


@pytest.mark.unoptimized
def test_penalties_leave_the_flow_and_its_probes_alone(x64):
    x = normal(3, 2)
    plain = run(lambda x: solve(x, ()), x)
    penalised = run(lambda x: solve(x, (kinetic_energy, jacobian_norm)), x)
    assert_allclose(penalised.x, plain.x)
    assert_allclose(penalised.logp, plain.logp)


@pytest.mark.unoptimized
def test_gradients_match_finite_differences(x64):
    def model(x):
        kinetic, jacobian = solve(x, (kinetic_energy, jacobian_norm)).penalties
        return jnp.sum(kinetic + 2 * jacobian)

    x, apply = normal(3, 2), hk.transform(model).apply
    assert_gradient(lambda v: apply(v[0], KEY, v[1]), (random_params(model, x), x))


@pytest.mark.parametrize(
    ("misuse", "error", "message"),
    [
        (lambda x: solve(x, [lambda at: at.dy.sum()]), ValueError, r"each row, \(3,\)"),
        (lambda x: solve(x, kinetic_energy), TypeError, "a list of functions"),
        (lambda x: solve(x, ["kinetic"]), TypeError, "a list of functions"),
        (
            lambda x: ODEfunc(jnp.add)((x, None, x[:, 0]), 0.0, penalties=[kinetic_energy]),
            ValueError,
            "need a logp",
        ),
    ],
)
@pytest.mark.unoptimized
def test_misuse_gets_a_message_that_names_the_cause(misuse, error, message):
    with pytest.raises(error, match=message):
        shapes_at_init(misuse, normal(3, 2))
