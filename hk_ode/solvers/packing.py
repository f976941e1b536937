"""Leaves of any shapes and dtypes as one vector."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Packing(NamedTuple):
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]

    @classmethod
    def of(cls, leaves: Sequence[jax.Array]) -> "Packing":
        return cls(tuple(x.shape for x in leaves), tuple(x.dtype for x in leaves))

    @property
    def dtype(self) -> np.dtype:
        """The vector's dtype: wide enough for every leaf, and float32 at least."""
        return functools.reduce(jnp.promote_types, self.dtypes, np.dtype("float32"))

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(map(math.prod, self.shapes))

    def pack(self, leaves: Sequence[jax.Array]) -> jax.Array:
        return jnp.concatenate([x.astype(self.dtype).ravel() for x in leaves])

    def unpack(self, vector: jax.Array) -> list[jax.Array]:
        """The leaves of `vector`, whose leading axes they keep."""
        leaves, start = [], 0
        for shape, dtype, size in zip(self.shapes, self.dtypes, self.sizes, strict=True):
            x = vector[..., start : start + size].reshape(vector.shape[:-1] + shape)
            leaves.append(
                (x if jnp.issubdtype(dtype, jnp.complexfloating) else x.real).astype(dtype)
            )
            start += size
        return leaves
