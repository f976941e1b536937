"""Fixed maps of single entries, which bring data to the scale and the support of a `CNF`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .base import Flow
from .checks import promoting, wide_dtype


class Logit(Flow):
    """`z = log(x - low) - log(high - x)`, from a box to the whole space.

    Outside the box `z` is NaN and the log-density minus infinity, and a `SequentialFlow` keeps
    such a row from harming the others. A point on a face counts as one rounding inside it.

    >>> import haiku as hk, hk_ode, jax.numpy as jnp
    >>> log_prob = hk.transform(lambda x: hk_ode.Logit(0, 4).log_prob(x))
    >>> print(log_prob.apply({}, None, jnp.array([[2.0], [5.0]])).round(3))
    [-0.919   -inf]

    Args:
        low: a number, or an array that broadcasts to the event.
        high: likewise.
        event_ndims: as for `Flow`.
        name: the module's name.
    """

    def __init__(
        self, low: Any, high: Any, *, event_ndims: int | None = None, name: str | None = None
    ):
        super().__init__(event_ndims, name=name)
        if _is_concrete(low, high) and not _is_positive(np.subtract(high, low, dtype=float)):
            raise ValueError(f"Logit needs finite bounds with low < high, not {low} and {high}.")
        self._bounds = low, high

    @promoting()
    def transform(
        self, x: jax.Array, *, context: Any = None, reverse: bool = False, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        wide, low, high = _like(x, *self._bounds)
        width = high - low
        if reverse:
            # Measured from the nearer face, a point keeps its precision and cannot leave the box.
            gap = width * jax.nn.sigmoid(jnp.where(wide < 0, wide, -wide))
            log_det = jnp.log(width) + jax.nn.log_sigmoid(wide) + jax.nn.log_sigmoid(-wide)
            z = jnp.where(wide < 0, low + gap, high - gap).astype(x.dtype)
            if x.dtype != wide.dtype:  # Rounding to 16 bits could cross a face.
                inward = jnp.nextafter(
                    *jax.lax.stop_gradient((z, (low + high).astype(z.dtype) / 2))
                )
                z = jnp.where((z < low) | (z > high), inward, z)
            return z, log_det

        def log_of(gap: jax.Array) -> jax.Array:
            return jnp.log(jnp.where(gap <= 0, jnp.finfo(gap.dtype).epsneg * width, gap))

        outside, below, above = (
            (wide < low) | (wide > high),
            log_of(wide - low),
            log_of(high - wide),
        )
        z = jnp.where(outside, jnp.nan, below - above).astype(x.dtype)
        return z, jnp.where(outside, -jnp.inf, jnp.log(width) - below - above)


class Standardize(Flow):
    """`z = (x - mean) / std`. Each is a number, or an array that broadcasts to the event."""

    def __init__(
        self, mean: Any, std: Any, *, event_ndims: int | None = None, name: str | None = None
    ):
        super().__init__(event_ndims, name=name)
        if _is_concrete(mean, std) and not (np.isfinite(mean).all() and _is_positive(std)):
            raise ValueError(
                f"Standardize needs a finite mean and a positive std, not {mean} and {std}. "
                "A column that is constant has no density: leave it out."
            )
        self._moments = mean, std

    @promoting()
    def transform(
        self, x: jax.Array, *, context: Any = None, reverse: bool = False, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        wide, mean, std = _like(x, *self._moments)
        z = wide * std + mean if reverse else (wide - mean) / std
        return z.astype(x.dtype), jnp.log(std) if reverse else -jnp.log(std)


def _like(x: jax.Array, *values: Any) -> list[jax.Array]:
    """`x` and the values, all in its shape and in float32 or better."""
    arrays = [jnp.asarray(value, wide_dtype(x)) for value in (x, *values)]
    for array in arrays:
        trailing = zip(array.shape[::-1], x.shape[::-1], strict=False)
        if array.ndim > x.ndim or any(n not in (1, m) for n, m in trailing):
            raise ValueError(
                f"The flow was given an array of shape {array.shape}, which does not broadcast to "
                f"x of shape {x.shape}. Give one number, or one for each entry of the event."
            )
    return [jnp.broadcast_to(array, x.shape) for array in arrays]


def _is_concrete(*values: Any) -> bool:
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def _is_positive(value: Any) -> bool:
    return bool(np.all(np.isfinite(value) & np.greater(value, 0)))
