"""`lift` makes a pure function of one that uses Haiku modules."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

from hk_ode._tracing.lifting import lift

KEY, X = jax.random.key(0), np.array([0.3, -1.2], np.float32)


def layer(tree):
    noise = jax.random.normal(hk.next_rng_key(), (2,))
    return {"x": jnp.sin(hk.Linear(2)(tree["x"]) + noise), "count": tree["count"] + 1}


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
