"""Packs a loop's carry into a few arrays, because XLA compiles and runs one kernel per array."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

T = TypeVar("T")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Stacked(Generic[T]):
    """A pytree whose real, integer and boolean leaves of shape `(lanes,)` share two arrays."""

    reals: jax.Array
    integers: jax.Array  # Also holds the booleans.
    others: list[jax.Array]
    structure: Any = field(metadata={"static": True})
    kinds: tuple[str, ...] = field(metadata={"static": True})  # One entry per leaf.
    # If `others` is packed into one array, the shape of each leaf between its first and last axes.
    shapes: tuple[tuple[int, ...], ...] | None = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: T, vectors: bool = False) -> "Stacked[T]":
        """Packs `tree`. With `vectors`, the remaining leaves are packed into a third array.

        Those leaves must then have the same dtype and the same size along their last axis.
        """
        leaves, structure = jax.tree.flatten(tree)
        kinds = tuple(
            x.dtype.kind if x.ndim == 1 and x.dtype.kind in "fib" else "other" for x in leaves
        )

        def of_kind(*wanted: str) -> list[jax.Array]:
            return [x for x, kind in zip(leaves, kinds, strict=True) if kind in wanted]

        reals, integers = jnp.stack(of_kind("f"), 1), jnp.stack(of_kind("i", "b"), 1, dtype="int32")
        others, shapes = of_kind("other"), None
        if vectors:
            shapes = tuple(x.shape[1:-1] for x in others)
            others = [jnp.concatenate([x.reshape(len(x), -1, x.shape[-1]) for x in others], 1)]
        return cls(reals, integers, others, structure, kinds, shapes)

    def unstack(self) -> T:
        integers = iter(jnp.unstack(self.integers, axis=1))
        sources = {
            "f": iter(jnp.unstack(self.reals, axis=1)),
            "i": integers,
            "b": (x != 0 for x in integers),
            "other": self._others(),
        }
        return self.structure.unflatten([next(sources[kind]) for kind in self.kinds])

    def _others(self) -> Iterator[jax.Array]:
        if self.shapes is None:
            yield from self.others
            return
        (rows,), end = self.others, 0
        for shape in self.shapes:
            start, end = end, end + math.prod(shape)
            yield rows[:, start:end].reshape(len(rows), *shape, -1)
