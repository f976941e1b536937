"""A flow's base distribution. Like a context, its batch axes align with the rows from the left."""

import math
from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from .checks import row_sum, wide_dtype, without_derivative
from .manifolds import Manifold

_MIXTURE_ERROR = (
    "Samples from a mixture have no derivative with respect to its weights, so their gradient "
    "would lack a term. Train the weights by log_prob, or fix them with jax.lax.stop_gradient."
)


def is_distribution(value: Any) -> bool:
    return hasattr(value, "log_prob") and hasattr(value, "sample")


class Noise:
    """Samples rows and evaluates their density. `distribution=None` selects the manifold's base."""

    def __init__(self, distribution: Any, event_ndims: int, manifold: Manifold):
        if distribution is not None and not is_distribution(distribution):
            raise TypeError(
                "A base function must return a distribution with log_prob(z) and "
                f"sample(seed=, sample_shape=), not {distribution!r}."
            )
        self._distribution, self._event_ndims, self._manifold = distribution, event_ndims, manifold

    def log_prob(self, z: jax.Array) -> jax.Array:
        z = z.astype(wide_dtype(z))
        if self._distribution is None:
            return row_sum(self._manifold.log_density(z), self._event_ndims)
        rows, batch = self._rows_and_batch(z.shape)
        # Distributions broadcast from the right, so move their batch axes after the other row axes.
        left, right = tuple(range(len(batch))), tuple(range(len(rows) - len(batch), len(rows)))
        z = jnp.moveaxis(z, left, right)
        density = self._distribution.log_prob(z)
        if density.shape != z.shape[: len(rows)]:
            raise ValueError(
                f"The base's log_prob must give one value for each row, but gave {density.shape} "
                f"for z of shape {z.shape}. Wrap a distribution of single entries in Independent."
            )
        return jnp.moveaxis(density, right, left)

    def sample(self, shape: Sequence[int], dtype: Any) -> jax.Array:
        if (weights := _mixture_weights(self._distribution)) is not None:
            without_derivative(weights, _MIXTURE_ERROR)
        return self._sample(shape, dtype)

    def _sample(self, shape: Sequence[int], dtype: Any) -> jax.Array:
        if np.ndim(shape) != 1:
            raise TypeError(
                f"sample takes the shape of its result, event axes included, not {shape!r}: "
                f"for rows of size d, write sample(({shape}, d))."
            )
        if self._distribution is None:
            return self._manifold.sample(hk.next_rng_key(), tuple(shape), dtype)
        rows, batch = self._rows_and_batch(tuple(shape))
        batch += (1,) * (len(rows) - len(batch))
        counts = tuple(n if given == 1 else 1 for n, given in zip(rows, batch, strict=True))
        draws = self._distribution.sample(seed=hk.next_rng_key(), sample_shape=counts)
        # Each row axis now appears in both `counts` and `batch`, with size 1 in at least one.
        draws = draws.reshape(*counts, *batch, math.prod(shape[len(rows) :]))
        order = [axis for i in range(len(rows)) for axis in (i, len(rows) + i)]
        return draws.transpose(*order, draws.ndim - 1).reshape(shape).astype(dtype)

    def draws(self, count: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
        """Draws `count` samples of `shape`.

        They have no gradient, because the base could otherwise lower a loss by shrinking.
        """
        if self._distribution is None:
            return self._sample((count, *shape), dtype)
        axis = len(shape) - self._event_ndims
        draws = self._sample((*shape[:axis], count, *shape[axis:]), dtype)
        return jax.lax.stop_gradient(jnp.moveaxis(draws, axis, 0))

    def _rows_and_batch(self, shape: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        one = self._distribution.sample(seed=jax.random.key(0), sample_shape=()).shape
        split, own_split = len(shape) - self._event_ndims, len(one) - self._event_ndims
        rows, batch = shape[:split], one[:own_split]
        fits = len(batch) <= len(rows) and all(
            n in (1, m) for n, m in zip(batch, rows, strict=False)
        )
        if own_split < 0 or one[own_split:] != shape[split:] or not fits:
            raise ValueError(
                f"One draw from the base has shape {one}, which does not fit x of shape {shape}. "
                f"It must end in the event, {shape[split:]}, and any other axes must match the "
                "rows from the left."
            )
        return rows, batch


def _mixture_weights(distribution: Any) -> Any:
    """Returns the weights of a distrax or TFP mixture, or `None` for another distribution.

    The mixture may be wrapped in `Independent` or `Transformed`.
    """
    if hasattr(distribution, "mixture_distribution"):
        return distribution.mixture_distribution.log_prob(0)
    if hasattr(distribution, "distribution"):
        return _mixture_weights(distribution.distribution)
    return getattr(distribution, "prob_a", None)
