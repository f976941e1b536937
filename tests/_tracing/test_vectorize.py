"""Operations that a field repeats for many leaves are batched, with the same results."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import hk_ode
from hk_ode._jax.graph import Graph
from hk_ode._jax.packing import Packing
from hk_ode._tracing.vectorize import vectorized

pytestmark = pytest.mark.unoptimized

RNG = np.random.default_rng(0)
SHAPES = [(3,), (), (2, 3), (3,), (0,)] * 10 + [(5,)]
LEAVES = [jnp.asarray(RNG.normal(size=shape), jnp.float32) for shape in SHAPES]
RATES = [jnp.asarray(rate, jnp.float32) for rate in RNG.uniform(0.5, 1.5, len(SHAPES))]


def with_gain(gain):
    """Acts as the identity, with a custom derivative of `gain` that the trace does not show."""
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], gain * tangents[0]))
    return identity


FIELDS = {
    "a rate for each": lambda y, t, p: [-r * jnp.tanh(x) + t for r, x in zip(p, y, strict=True)],
    "a number for each": lambda y, t, p: [i * jax.nn.relu(x) * p[0] for i, x in enumerate(y)],
    "neighbours": lambda y, t, p: [y[i - 5].sum() * p[i] - x for i, x in enumerate(y)],
    "a common norm": lambda y, t, p: [x / sum(jnp.sum(z**2) for z in y[:12]) for x in y],
    "no operand of its own": lambda y, t, p: [jnp.full_like(x, jnp.sin(t)) for x in y],
    "as they are": lambda y, t, p: y,
    "rules of the user": lambda y, t, p: [with_gain(i)(x) for i, x in enumerate(y)],
    "a stopped root at 0": lambda y, t, p: [
        jnp.sqrt(x * x * 2.0) if i else jax.lax.stop_gradient(jnp.sqrt(x * x * 0.0))
        for i, x in enumerate(y)
    ],
    "a branch": lambda y, t, p: [
        jax.lax.cond(x.sum() > 9, lambda x: jnp.sqrt(x - 9), jnp.sin, x) for x in y
    ],
}


@pytest.mark.parametrize("name", FIELDS)
def test_values_and_gradients_do_not_change(name):
    packing = Packing.of(LEAVES)
    args = RATES, packing.pack(LEAVES), jnp.float32(0.3)
    graph, captured = Graph.trace(
        lambda p, y, t: packing.pack(FIELDS[name](packing.unpack(y), t, p)), *args
    )
    captured, (*rates, y, t) = list(captured), jax.tree.leaves(args)

    def loss(merges, rates, y, t):
        given = graph, [*captured, *rates]
        own, consts = vectorized(*given) if merges else given
        return (own(*consts, y, t)[0] * np.arange(len(y), dtype=np.float32)).sum()

    found, expected = (jax.value_and_grad(loss, (1, 2, 3))(x, rates, y, t) for x in (True, False))
    for a, b in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        assert_allclose(a, b, rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("solver", [hk_ode.Dopri5(), hk_ode.JaxDopri5()], ids=repr)
def test_a_solve_compiles_a_function_once_for_each_shape_of_leaf(solver):
    def loss(rates):
        def field(y, t):
            return [-rate * jnp.expm1(x) for rate, x in zip(rates, y, strict=True)]

        return sum(x[1].sum() for x in hk_ode.odeint(field, LEAVES, [0, 1], solver=solver))

    def exact(rates):
        pairs = zip(rates, LEAVES, strict=True)
        return -sum(jnp.log1p(jnp.expm1(-x) * jnp.exp(-rate)).sum() for rate, x in pairs)

    lowered = jax.jit(jax.grad(loss)).lower(RATES)
    shapes = re.findall(r"exponential_minus_one .*: tensor<(.*)>", lowered.as_text())
    assert "10x2x3xf32" in shapes and "2x3xf32" not in shapes
    assert_allclose(lowered.compile()(RATES), jax.grad(exact)(RATES), rtol=1e-4, atol=1e-5)


def test_a_timed_switch_and_a_jump_of_many_leaves_are_met():
    def field(y, t):
        return [jnp.where(t < 1, -x, 0) for x in y]

    jumps = hk_ode.Jumps([0.5], lambda y, t, _: [2 * x for x in y])
    ys = hk_ode.odeint(field, list(np.arange(32.0)), [0, 2], jumps=jumps, solver=hk_ode.Dopri5())
    assert_allclose(np.array(ys)[:, 1], 2 * np.arange(32) / np.e, rtol=1e-5)


def test_weights_that_the_leaves_share_are_not_copied():
    def field(y, t, a, b):
        return [jnp.tanh(x @ a.T) * jnp.tanh(x @ b.T) for x in y]

    def end(*weights):
        return hk_ode.odeint(field, [np.ones(7)] * 32, [0, 1], *weights, solver=hk_ode.Euler(1))

    text = jax.jit(end).lower(jnp.eye(7), jnp.eye(7)).as_text()
    assert "tensor<32x7xf32>" in text and not re.search(r"<\d\d+x7x7xf32>", text)


def test_a_constant_with_an_infinite_slope_does_not_spoil_the_derivative_of_another():
    def end(first):
        rates = [first, *jnp.arange(31.0)]
        field = lambda y, t: [-jnp.sqrt(q) * x for q, x in zip(rates, y, strict=True)]  # noqa: E731
        return sum(hk_ode.odeint(field, [1.0] * 32, [0, 1], solver=hk_ode.RK4(50)))[1]

    assert_allclose(jax.jit(jax.jacfwd(end))(1.0), -0.5 / np.e, rtol=1e-5)


def test_merging_does_not_cost_auto_its_implicit_steps(monkeypatch):
    monkeypatch.setattr("hk_ode._methods.switching._JACOBIAN_ENTRIES", 32 * 32)

    def field(y, t):
        return [-1e4 * (x - 1) * (2 + jnp.tanh(x * jnp.arange(2.0)).mean()) for x in y]

    solution = hk_ode.solve(field, [0.0] * 32, [0, 1], mxstep=300)
    assert solution.ok
    assert_allclose(np.array(solution.ys)[:, 1], 1, rtol=1e-5)


def test_fixed_exponents_of_negative_leaves_do_not_spoil_the_derivative_of_another():
    def end(first):
        powers = [first, *(jnp.float32(2) for _ in range(31))]
        field = lambda y, t: [-(a**b) for a, b in zip(y, powers, strict=True)]  # noqa: E731
        ys = hk_ode.solve(field, [1.0] + [-0.5] * 31, [0, 1.0], solver=hk_ode.Dopri5()).ys
        return sum(y[-1] for y in ys)

    # The first leaf ends at `first ** (1 / (1 - first))`.
    assert_allclose(jax.jacfwd(end)(jnp.float32(2)), np.log(2) / 2 - 1 / 4, rtol=1e-4)
