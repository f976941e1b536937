"""Batch normalization as a flow."""

import math
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax

from .base import Flow
from .checks import check_count, promoting, wide_dtype


class MovingBatchNorm(Flow):
    """`y = (x - mean) / sqrt(var + eps) * exp(weight) + bias` along the last axis.

    `mean` and `var` are running statistics, in training too, so that the map is always invertible
    and its density exact (Grathwohl et al. 2019, FFJORD). A forward call with `is_training=True`
    uses them and then moves them towards those of the batch. Call it outside any `vmap`.

    Args:
        decay_rate: the share of the old statistics that an update keeps.
        eps: added to the variance.
        event_ndims: how many trailing axes make one row.
        cross_replica_axis: mesh axes of a `shard_map` to take the batch's statistics across.
        name: the module's name.
        from_first_batch: start from the statistics of the first training batch, and not from 0 and
            1. `eps` is then a share of that batch's variance, so the units of `x` do not matter.
    """

    def __init__(
        self,
        decay_rate: float = 0.9,
        eps: float = 1e-4,
        event_ndims: int = 1,
        cross_replica_axis: str | Sequence[str] | None = None,
        name: str | None = None,
        *,
        from_first_batch: bool = False,
    ):
        super().__init__(check_count("event_ndims", event_ndims, 1), name=name)
        if not (0 <= decay_rate <= 1 and eps >= 0):
            raise ValueError(f"Need 0 <= decay_rate <= 1 and eps >= 0, not {decay_rate} and {eps}.")
        self._from_first = from_first_batch
        self._decay_rate, self._eps, self._axis = decay_rate, eps, cross_replica_axis

    @promoting()
    def transform(
        self, x: jax.Array, *, context: Any = None, reverse: bool = False, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        shape, dtype = x.shape[-1:], wide_dtype(x)
        weight = hk.get_parameter("weight", shape, dtype, jnp.zeros)
        bias = hk.get_parameter("bias", shape, dtype, jnp.zeros)
        mean = hk.get_state("mean", shape, dtype, jnp.zeros)
        var = hk.get_state("var", shape, dtype, jnp.ones)
        first_var = hk.get_state("first_var", shape, dtype, jnp.zeros) if self._from_first else None
        if is_training and not reverse:
            rows = lax.stop_gradient(x).astype(dtype).reshape(-1, *shape)
            mean, var, first_var = self._update(rows, mean, var, first_var)

        eps = self._eps if first_var is None else self._eps * jnp.where(first_var > 0, first_var, 1)
        log_scale = weight - 0.5 * jnp.log(var + eps)
        if reverse:
            log_scale, mean, bias = -log_scale, bias, mean
        z = ((x - mean) * jnp.exp(log_scale) + bias).astype(x.dtype)
        return z, log_scale.sum() * math.prod(x.shape[x.ndim - self._ndims : -1])

    def _update(self, x: jax.Array, mean: Any, var: Any, first_var: Any) -> tuple[Any, Any, Any]:
        """Moves the statistics towards those of `x`, and returns the ones for this call to use."""

        def total(value: Any) -> Any:
            return value if self._axis is None else lax.psum(value, self._axis)

        count = total(len(x))
        if count == 0:
            return mean, var, first_var
        batch_mean, rate = total(x.sum(0)) / count, 1 - self._decay_rate
        if count > 1:  # One row says nothing about the variance.
            batch_var = total(jnp.square(x - batch_mean).sum(0)) / (count - 1)
            if first_var is not None:
                starts = (first_var == 0) & (batch_var > 0)
                mean, var = jnp.where(starts, batch_mean, mean), jnp.where(starts, batch_var, var)
                first_var = jnp.where(starts, batch_var, first_var)
                hk.set_state("first_var", first_var)
            hk.set_state("var", var + rate * (batch_var - var))
        hk.set_state("mean", mean + rate * (batch_mean - mean))
        return mean, var, first_var
