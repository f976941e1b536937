"""Fixed elementwise maps, which bring data to the scale and the support that a `CNF` expects."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .base import Flow
from .checks import promoting, wide_dtype


class Logit(Flow):
    """Maps a box to unbounded space by `z = log(x - low) - log(high - x)`.

    The term for an infinite bound is omitted, so `Logit(0, inf)` is the logarithm. An entry with no
    finite bound is unchanged.

    Outside the box, `z` is NaN and the log-density is minus infinity. A `SequentialFlow` keeps such
    a row from affecting the others. A point exactly on the boundary is treated as lying one
    rounding error inside the box.

    >>> import haiku as hk, hk_ode, jax.numpy as jnp
    >>> log_prob = hk.transform(lambda x: hk_ode.Logit(0, 4).log_prob(x))
    >>> print(log_prob.apply({}, None, jnp.array([[2.0], [5.0]])).round(3))
    [-0.919   -inf]

    Args:
        low: the lower bound, as a number or an array that broadcasts to the event. `None` is minus
            infinity.
        high: the upper bound, in the same form. `None` is infinity.
        event_ndims: as for `Flow`.
        name: the module's name.
    """

    def __init__(
        self, low: Any, high: Any, *, event_ndims: int | None = None, name: str | None = None
    ):
        super().__init__(event_ndims, name=name)
        low, high = -np.inf if low is None else low, np.inf if high is None else high
        if _is_concrete(low, high) and not np.all(np.less(low, high)):
            raise ValueError(f"Logit needs bounds with low < high, not {low} and {high}.")
        self._bounds = low, high

    @promoting()
    def transform(
        self, x: jax.Array, *, context: Any = None, reverse: bool = False, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        wide, low, high = _like(x, *self._bounds)
        box = _Box.of(low, high)
        if reverse:
            z, log_det = box.inverse(wide)
            z = z.astype(x.dtype)
            if x.dtype != wide.dtype:  # Rounding to 16 bits could cross a bound.
                z = jax.lax.optimization_barrier(z)  # A GPU would compare the unrounded value.
                inward = jnp.where(z < low, jnp.inf, -jnp.inf).astype(z.dtype)
                inward = jnp.nextafter(jax.lax.stop_gradient(z), inward)
                z = jnp.where((z < low) | (z > high), inward, z)
            return z, log_det
        z, log_det = box.forward(wide)
        outside = (wide < low) | (wide > high) | jnp.isinf(wide)
        return jnp.where(outside, jnp.nan, z).astype(x.dtype), jnp.where(outside, -jnp.inf, log_det)


class _Box(NamedTuple):
    """Bounds with finite placeholders for the infinite ones, which keeps gradients finite."""

    low: jax.Array
    high: jax.Array
    width: jax.Array
    has_low: jax.Array
    has_high: jax.Array

    @classmethod
    def of(cls, low: jax.Array, high: jax.Array) -> "_Box":
        has_low, has_high = low != -jnp.inf, high != jnp.inf
        low, high = jnp.where(has_low, low, 0), jnp.where(has_high, high, 0)
        return cls(low, high, jnp.where(has_low & has_high, high - low, 1), has_low, has_high)

    def forward(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Maps `x` to unbounded space, and returns the log-determinant of each entry too."""
        scale = jnp.where(
            self.has_low & self.has_high, self.width, jnp.abs(self.low) + jnp.abs(self.high)
        )
        rounding = jnp.maximum(jnp.finfo(x.dtype).epsneg * scale, jnp.finfo(x.dtype).tiny)

        def log_of(gap: jax.Array, exists: jax.Array) -> jax.Array:
            return jnp.log(jnp.where(exists, jnp.where(gap <= 0, rounding, gap), 1))

        below, above = log_of(x - self.low, self.has_low), log_of(self.high - x, self.has_high)
        z = jnp.where(self.has_low | self.has_high, below - above, x)
        return z, jnp.log(self.width) - below - above

    def inverse(self, z: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The inverse of `forward`."""
        both, one = self.has_low & self.has_high, self.has_low ^ self.has_high
        # Measuring from the nearer bound preserves precision and keeps the point in the box.
        from_low = jnp.where(both, z < 0, self.has_low)
        depth = jnp.where(from_low, z, -z)
        log_gap = jnp.where(one, depth, 0)
        gap = jnp.where(both, self.width * jax.nn.sigmoid(depth), jnp.exp(log_gap))
        x = jnp.where(both | one, jnp.where(from_low, self.low + gap, self.high - gap), z)
        log_det = jnp.log(self.width) + jax.nn.log_sigmoid(z) + jax.nn.log_sigmoid(-z)
        return x, jnp.where(both, log_det, log_gap)


class Standardize(Flow):
    """The fixed affine map `z = (x - mean) / std`.

    `mean` and `std` are numbers, or arrays that broadcast to the event.
    """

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
    """Returns `x` and the values, broadcast to the shape of `x` and in at least float32."""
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
