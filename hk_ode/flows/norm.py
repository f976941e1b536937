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

_STATE = "mean", "var", "first_var"


class MovingBatchNorm(Flow):
    """Batch normalization with running statistics, as a flow.

    It computes `y = (x - mean) / sqrt(var + eps) * exp(weight) + bias` along the last axis. `mean`
    and `var` are running statistics even in training, so that the map is always invertible and its
    density is exact (Grathwohl et al. 2019, FFJORD). A forward call with `is_training=True` first
    uses the statistics, and then updates them from the finite entries of the batch.

    Call this module outside any `vmap`. Its parameters are `weight` and `bias`. `from_first_batch`
    adds the state `first_var`.

    Args:
        decay_rate: the fraction of the old statistics that an update keeps.
        eps: added to the variance.
        event_ndims: the number of trailing axes that form one row.
        cross_replica_axis: the mesh axes of a `shard_map` over which to average the batch
            statistics.
        name: the module's name.
        from_first_batch: whether to initialise the statistics from the first training batch,
            instead of to 0 and 1. `eps` is then relative to that batch's variance, so the units of
            `x` do not matter.
    """

    _skips_nan = True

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
        if is_training is None and not reverse:
            raise ValueError(
                "A MovingBatchNorm learns its statistics only in training, so is_training is "
                "required: pass is_training=True to train, or is_training=False to leave them as "
                "they are."
            )
        updates = is_training and not reverse
        if updates:
            self._start(x)
        mean, var, first_var = self._statistics(x)
        if updates:
            count, batch_mean, batch_var, _ = self._batch_statistics(x)
            rate = 1 - self._decay_rate
            hk.set_state("mean", jnp.where(count > 0, mean + rate * (batch_mean - mean), mean))
            # One row says nothing about the variance.
            hk.set_state("var", jnp.where(count > 1, var + rate * (batch_var - var), var))

        eps = self._eps if first_var is None else self._eps * jnp.where(first_var > 0, first_var, 1)
        log_scale = weight - 0.5 * jnp.log(var + eps)
        if reverse:
            log_scale, mean, bias = -log_scale, bias, mean
        missing = ~jnp.isfinite(x)  # Keep these entries out of the other rows' gradient.
        z = ((jnp.where(missing, 0, x) - mean) * jnp.exp(log_scale) + bias).astype(x.dtype)
        log_det = log_scale.sum() * math.prod(x.shape[x.ndim - self._ndims : -1])
        return jnp.where(missing, x, z), log_det

    def _statistics(self, x: jax.Array) -> tuple[Any, Any, Any]:
        like = x.shape[-1:], wide_dtype(x)
        mean, var = hk.get_state("mean", *like, jnp.zeros), hk.get_state("var", *like, jnp.ones)
        return mean, var, hk.get_state("first_var", *like, jnp.zeros) if self._from_first else None

    @promoting()
    def _start(self, x: jax.Array) -> None:
        """With `from_first_batch`, initialises each column's statistics once the column varies."""
        if self._from_first:
            old, (_, mean, var, varies) = self._statistics(x), self._batch_statistics(x)
            for name, value, new in zip(_STATE, old, (mean, var, var), strict=True):
                hk.set_state(name, jnp.where((old[2] == 0) & varies, new, value))

    def _batch_statistics(self, x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array, jax.Array]:
        """Returns each column's count, mean and variance, and whether the column varies.

        Only finite entries are counted.
        """
        x = lax.stop_gradient(x).astype(wide_dtype(x)).reshape(-1, x.shape[-1])

        def total(values: jax.Array) -> jax.Array:
            here = values.sum(0, where=jnp.isfinite(x))
            return here if self._axis is None else lax.psum(here, self._axis)

        count = total(jnp.ones_like(x))
        mean = total(x) / jnp.maximum(count, 1)
        var = total(jnp.square(x - mean)) / jnp.maximum(count - 1, 1)
        # Rounding error in the mean gives even a constant column a small variance.
        rounding = total(x - mean) / jnp.maximum(count, 1)
        return count, mean, var, var > 4 * rounding**2
