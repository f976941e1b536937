"""Orders of convergence, of the coefficients and of the loop that runs them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from hk_ode import RK4, Bosh3, Dopri5, Euler, Midpoint, Tsit5, odeint
from hk_ode._methods import tableaux
from hk_ode._methods.dop853 import DOP853


def trees(order):
    """The rooted trees with `order` nodes, each a sorted tuple of subtrees."""
    if order == 1:
        return {()}
    return {
        tuple(sorted((*trunk, branch)))
        for size in range(1, order)
        for trunk in trees(order - size)
        for branch in trees(size)
    }


def condition(a, tree):
    """Butcher's elementary weights of a tree, with its size and its density."""
    weights, size, density = np.ones(len(a)), 1, 1
    for branch in tree:
        inner, nodes, factor = condition(a, branch)
        weights, size, density = weights * (a @ inner), size + nodes, density * factor
    return weights, size, density * size


def order_of(a, b, share=1.0):
    for order in range(1, 10):
        for weights, _, density in (condition(a, tree) for tree in trees(order)):
            if abs(b @ weights - share**order / density) > 1e-12:
                return order - 1


@pytest.mark.parametrize(
    "name, order, dense_order",
    [
        ("EULER", 1, None),
        ("MIDPOINT", 2, None),
        ("RK4", 4, None),
        ("BOSH3", 3, 3),
        ("DOPRI5", 5, 4),
        ("TSIT5", 5, 4),
    ],
)
@pytest.mark.core
def test_order_conditions(name, order, dense_order):
    tableau = getattr(tableaux, name)
    assert order_of(tableau.a, tableau.b) == tableau.order == order
    if dense_order:
        assert order_of(tableau.a, tableau.b - tableau.error) == order - 1
        dense = tableau.dense if tableau.basis is None else tableau.basis @ tableau.dense
        for share in 0.2, 0.5, 0.9:
            weights = share * np.polynomial.polynomial.polyval(1 - share, dense)
            assert order_of(tableau.a, weights, share) >= dense_order


@pytest.mark.core
def test_order_conditions_of_dopri8():
    assert order_of(DOP853.a, DOP853.b) == DOP853.order == 8
    assert order_of(DOP853.a, DOP853.b - DOP853.error) == 5
    for share in 0.2, 0.5, 0.9:
        factors = np.polynomial.polynomial.polyval(1 - share, DOP853.basis)
        assert order_of(DOP853.a, share * factors @ DOP853.dense, share) == 7


def errors(solver, t, **options):
    """The equation is y' = y^2 cos t, which is neither linear nor autonomous."""

    def ys(t):
        return odeint(lambda y, t: y**2 * jnp.cos(t), 0.5, t, solver=solver, **options)

    return np.abs(jax.jit(ys)(t) - 1 / (2 - np.sin(t)))


@pytest.mark.parametrize("method, order", [(Euler, 1), (Midpoint, 2), (RK4, 4)])
@pytest.mark.core
def test_fixed_steps_converge_at_their_order(method, order, x64):
    coarse, fine = (errors(method(steps), np.array([0, 1.0]))[1] for steps in (32, 64))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.15)


@pytest.mark.parametrize("solver, order", [(Bosh3(), 3), (Dopri5(), 5), (Tsit5(), 5)], ids=repr)
def test_adaptive_steps_and_dense_output_converge_at_their_order(solver, order, x64):
    t = np.linspace(0, 2, 998)
    coarse, fine = (errors(solver, t, rtol=1, atol=1, hmax=hmax).max() for hmax in (0.04, 0.02))
    assert np.log2(coarse / fine) == pytest.approx(order, abs=0.5)
