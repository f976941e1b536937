"""Helpers shared by the tests of flows."""

import haiku as hk
import jax
import numpy as np

KEY = jax.random.key(0)


def normal(*shape, seed=0):
    """Float64 draws, which JAX rounds to float32 unless the test is in 64-bit mode."""
    return np.random.default_rng(seed).normal(size=shape)


def shapes_at_init(fn, *args):
    """The shapes of the parameters and of the state."""
    return jax.eval_shape(hk.transform_with_state(fn).init, KEY, *args)


def random_params(fn, *args, scale=0.7):
    rng = np.random.default_rng(1)
    params, _ = shapes_at_init(fn, *args)
    return jax.tree.map(lambda p: (scale * rng.normal(size=p.shape)).astype(p.dtype), params)


def run(fn, *args, params=None, key=KEY):
    """Applies `fn` under `jit`, and returns NumPy arrays."""
    params = random_params(fn, *args) if params is None else params
    return jax.tree.map(np.asarray, jax.jit(hk.transform(fn).apply)(params, key, *args))


def assert_gradient(loss, inputs, rtol=1e-6):
    """Compares each leaf's gradient along a random direction with a central difference."""
    both = jax.jit(jax.value_and_grad(loss))
    leaves, structure = jax.tree.flatten(inputs)
    for i, gradient in enumerate(jax.tree.leaves(both(inputs)[1])):
        step = 1e-5 * normal(*np.shape(gradient), seed=i)
        up, down = (
            float(both(structure.unflatten([*leaves[:i], leaves[i] + s, *leaves[i + 1 :]]))[0])
            for s in (step, -step)
        )
        assert up != down
        np.testing.assert_allclose(np.vdot(gradient, step), (up - down) / 2, rtol=rtol)
