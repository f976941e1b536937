"""Keeps a loop's carry in few arrays, since XLA compiles and runs a kernel for each."""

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
    integers: jax.Array  # Booleans too.
    others: list[jax.Array]
    structure: Any = field(metadata={"static": True})
    kinds: tuple[str, ...] = field(metadata={"static": True})  # Of each leaf.
    # If the others share an array too, the shape of each between its first and last axes.
    shapes: tuple[tuple[int, ...], ...] | None = field(metadata={"static": True})

    @classmethod
    def of(cls, tree: T, vectors: bool = False) -> "Stacked[T]":
        """With `vectors`, the other leaves agree in dtype and last axis, and share a third."""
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
