"""`lift` turns a function that uses Haiku modules into a pure one."""

from types import SimpleNamespace

import diffrax
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optimistix
import pytest
from numpy.testing import assert_allclose

from hk_ode import lift

KEY, X = jax.random.key(0), np.array([0.3, -1.2], np.float32)


def layer(tree):
    noise = jax.random.normal(hk.next_rng_key(), (2,))
    return {"x": jnp.sin(hk.Linear(2)(tree["x"]) + noise), "count": tree["count"] + 1}


@pytest.mark.core
def test_a_lifted_function_has_the_parameters_keys_and_gradient_of_one_plain_call():
    def model(x, lifted):
        tree = {"x": x, "count": jnp.zeros((), int)}
        if lifted:
            pure = lift(layer, tree)
            tree = jax.lax.fori_loop(0, 1, lambda _, tree: pure(tree), tree)
        else:
            tree = layer(tree)
        count = jnp.float32(tree["count"])
        return hk.Linear(1)(tree["x"])[0] * count + jax.random.normal(hk.next_rng_key())

    def results(lifted):
        transformed = hk.transform(lambda x: model(x, lifted))
        params = transformed.init(KEY, X)
        return params, jax.jit(jax.value_and_grad(transformed.apply))(params, KEY, X)

    with jax.checking_leaks():
        jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-5), results(True), results(False))


def test_a_lifted_function_is_a_pytree_of_what_it_captured():
    w = jnp.array([2.0, 3.0])
    doubled = jax.tree.map(lambda leaf: 2 * leaf, lift(lambda x: w * x, X))
    assert_allclose(jax.jit(lambda pure: pure(X))(doubled), 2 * w * X)


@pytest.mark.parametrize(
    "args, message",
    [
        ((X,), "an example for each argument"),
        ((X[:1], 1), r"args\[0\] of type float32\[2\], but is called with float32\[1\]"),
        ((X, 0.5), r"args\[1\] of type int32"),
    ],
)
def test_arguments_unlike_the_examples_are_refused(args, message):
    pure = lift(lambda x, n: x**n, X, 2)
    assert_allclose(pure(np.array([2, 3]), 2), [4, 9])
    with pytest.raises(TypeError, match=message):
        pure(*args)


def scale(x):
    """Multiplies x by a Haiku parameter."""
    return hk.Linear(1, with_bias=False, w_init=hk.initializers.Constant(-0.4))(x[None])[0]


def sde(x):
    """dy = a y dt + b y o dW ends at y0 exp(a + b W)."""
    drift, noise = (lift(lambda t, y, args: scale(y), 0.0, 0.0, None) for _ in range(2))
    path = diffrax.VirtualBrownianTree(0, 1, 2**-7, (), KEY)
    terms = diffrax.MultiTerm(diffrax.ODETerm(drift), diffrax.ControlTerm(noise, path))
    solution = diffrax.diffeqsolve(terms, diffrax.Heun(), 0, 1, 2**-7, x, max_steps=128)
    return solution.ys[0], lambda a, b: x * jnp.exp(a + b * path.evaluate(0.0, 1.0))


def cde(x):
    """dy = a y dX ends at y0 exp(a (X(1) - X(0))). This adjoint needs the captured arrays."""
    path = diffrax.LinearInterpolation(jnp.linspace(0, 1, 3), jnp.stack([0, x, 2.0]))
    term = diffrax.ControlTerm(lift(lambda t, y, args: scale(y), 0.0, x, None), path).to_ode()
    adjoint = diffrax.BacksolveAdjoint()
    solution = diffrax.diffeqsolve(term, diffrax.Midpoint(), 0, 1, 2**-7, x, adjoint=adjoint)
    return solution.ys[0], lambda a: x * jnp.exp(2 * a)


def fixed_point(x):
    step = lift(lambda y, x: scale(y) + x, x, x)
    solution = optimistix.fixed_point(step, optimistix.FixedPointIteration(1e-6, 1e-6), x, x)
    return solution.value, lambda a: x / (1 - a)


@pytest.fixture
def no_stack_walk(monkeypatch):
    """Equinox reads the locals of all frames for its error messages. Python then keeps a copy of
    them, which trips the leak checker in diffrax and optimistix even without Haiku."""
    monkeypatch.setattr("equinox._errors.traceback", SimpleNamespace(walk_stack=lambda _: ()))


@pytest.mark.unoptimized
@pytest.mark.usefixtures("standard_promotion", "no_stack_walk")
@pytest.mark.parametrize("problem", [sde, cde, fixed_point])
def test_other_libraries_loop_over_and_differentiate_a_lifted_function(problem):
    def both(x):
        solved, exact = problem(x)
        return jnp.stack([solved, exact(*(p["w"][0, 0] for p in hk.get_params().values()))])

    model = hk.transform(both)

    def sums(params):
        return jax.vmap(model.apply, (None, None, 0))(params, None, X).sum(0)

    def loss(params, weights):
        return sums(params) @ weights

    # From JAX 0.11, Equinox's loops trip the leak checker even without Haiku.
    with jax.check_tracer_leaks(jax.__version_info__ < (0, 11)):
        params = jax.jit(model.init)(KEY, X[0])
        step = jax.jit(jax.value_and_grad(loss))
        got, expected = (step(params, weights) for weights in jnp.eye(2))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=5e-3), got, expected)
