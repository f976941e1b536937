"""Refines a latent code by gradient descent on the loss that the model was trained with."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import hk_ode

from ..config import Config
from ..model import PointFlow

_POINTS = 2048  # points kept per cloud; each step uses a slice of them
_TIMES, _ROWS = 8, 32
_RATE = 0.05  # the initial learning rate, as a fraction of the code's root mean square


def points_of(cloud: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return np.resize(rng.permutation(cloud), (_POINTS, 3))


def fit(
    net: PointFlow,
    codes: jax.Array,
    clouds: jax.Array,
    seeds: jax.Array,
    config: Config,
    steps: int,
) -> tuple[jax.Array, None]:
    """Refines the codes of a batch of shapes, each independently of the others."""
    keys = jax.vmap(jax.random.key)(seeds.astype(jnp.uint32))
    size = jnp.sqrt(jnp.mean(codes**2, axis=1, keepdims=True))

    def loss(codes: jax.Array, step: jax.Array) -> jax.Array:
        points = jax.lax.dynamic_slice_in_dim(
            clouds, step * _TIMES * _ROWS % _POINTS, _TIMES * _ROWS, axis=1
        )
        fresh = jax.vmap(jax.random.fold_in, (0, None))(keys, step)
        if config.objective == "likelihood":
            result = net.point_flow(points, codes, divergence="hutchinson", keys=fresh)
            return -jnp.sum(jnp.asarray(result.log_prob)) / (_TIMES * _ROWS)
        groups, power = points.reshape(-1, _TIMES, _ROWS, 3), config.training.time_power
        rows = net.point_flow.matching_loss(
            groups, codes, fresh, power, among=clouds, is_training=False
        )
        return rows.sum() / (_TIMES * _ROWS)

    gradient = jax.grad(hk_ode.lift(loss, codes, jnp.int32(0)))
    adam = optax.adam(optax.linear_schedule(_RATE, 0, steps))

    def descend(step: jax.Array, carry: Any) -> Any:
        codes, state = carry
        change, state = adam.update(gradient(codes, step), state)
        return codes + (size * change).astype(codes.dtype), state

    first = jnp.int32(0)
    return jax.lax.fori_loop(first, first + steps, descend, (codes, adam.init(codes)))[0], None
