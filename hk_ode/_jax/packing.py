"""Packs leaves of any shapes and dtypes into one vector."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from .explicit_axes import gather, lay_out, layout
from .precision import widest


class Packing(NamedTuple):
    """The shapes, dtypes and shardings needed to pack a list of arrays and unpack it again."""

    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    layouts: tuple[NamedSharding | None, ...]

    @classmethod
    def of(cls, leaves: Sequence[jax.Array]) -> "Packing":
        return cls(*zip(*((x.shape, x.dtype, layout(x)) for x in leaves), strict=True))

    @property
    def dtype(self) -> np.dtype:
        """The vector's dtype: wide enough for every leaf, and float32 at least."""
        return widest(*self.dtypes)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.shapes))

    def pack(self, leaves: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate([gather(x).astype(self.dtype).ravel() for x in leaves])

    def unpack(self, vector: jax.Array) -> list[jax.Array]:
        """Splits the last axis of `vector` into the leaves. Each leaf keeps the leading axes."""
        leaves, start = [], 0
        for shape, dtype, size in zip(self.shapes, self.dtypes, self.sizes, strict=True):
            x = vector[..., start : start + size].reshape(vector.shape[:-1] + shape)
            leaves.append(
                (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)
            )
            start += size
        return list(map(lay_out, leaves, self.layouts))
