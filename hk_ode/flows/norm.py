"""Batch normalization as a flow."""

import math
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
from jax import lax

from .base import Flow, check_count, promoting, read_rows, wide_dtype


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
    """

    def __init__(
        self,
        decay_rate: float = 0.9,
        eps: float = 1e-4,
        event_ndims: int = 1,
        cross_replica_axis: str | Sequence[str] | None = None,
        name: str | None = None,
    ):
        super().__init__(name=name)
        if not (0 <= decay_rate <= 1 and eps >= 0):
            raise ValueError(f"Need 0 <= decay_rate <= 1 and eps >= 0, not {decay_rate} and {eps}.")
        self.event_ndims = check_count("event_ndims", event_ndims, 1)
        self._decay_rate, self._eps, self._axis = decay_rate, eps, cross_replica_axis

    @promoting()
    def __call__(
        self,
        x: Any,
        logpx: Any = None,
        *,
        context: Any = None,
        reverse: bool = False,
        is_training: bool = False,
        divergence: str | None = None,
    ) -> Any:
        """Returns `z`, or `(z, logpz)` if `logpx` is given, as `CNF` does."""
        x, logpx, rows = read_rows(x, logpx, self.event_ndims)
        shape, dtype = x.shape[-1:], wide_dtype(x)
        weight = hk.get_parameter("weight", shape, dtype, jnp.zeros)
        bias = hk.get_parameter("bias", shape, dtype, jnp.zeros)
        mean = hk.get_state("mean", shape, dtype, jnp.zeros)
        var = hk.get_state("var", shape, dtype, jnp.ones)
        if is_training and not reverse:
            self._update(lax.stop_gradient(x).astype(dtype).reshape(-1, *shape), mean, var)

        log_scale = weight - 0.5 * jnp.log(var + self._eps)
        if reverse:
            log_scale, mean, bias = -log_scale, bias, mean
        z = ((x - mean) * jnp.exp(log_scale) + bias).astype(x.dtype)
        if logpx is None:
            return z
        return z, logpx - log_scale.sum() * math.prod(x.shape[len(rows) : -1])

    def _update(self, x: jax.Array, mean: jax.Array, var: jax.Array) -> None:
        def total(value: Any) -> Any:
            return value if self._axis is None else lax.psum(value, self._axis)

        count = total(len(x))
        if count == 0:
            return
        batch_mean = total(x.sum(0)) / count
        rate = 1 - self._decay_rate
        hk.set_state("mean", mean + rate * (batch_mean - mean))
        if count > 1:  # One row says nothing about the variance.
            batch_var = total(jnp.square(x - batch_mean).sum(0)) / (count - 1)
            hk.set_state("var", var + rate * (batch_var - var))
