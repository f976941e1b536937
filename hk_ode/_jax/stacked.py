"""Keeps a loop's carry in few arrays, since XLA compiles and runs a kernel for each."""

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

    @classmethod
    def of(cls, tree: T) -> "Stacked[T]":
        leaves, structure = jax.tree.flatten(tree)
        kinds = tuple(
            x.dtype.kind if x.ndim == 1 and x.dtype.kind in "fib" else "other" for x in leaves
        )

        def of_kind(*wanted: str) -> list[jax.Array]:
            return [x for x, kind in zip(leaves, kinds, strict=True) if kind in wanted]

        reals, integers = jnp.stack(of_kind("f"), 1), jnp.stack(of_kind("i", "b"), 1, dtype="int32")
        return cls(reals, integers, of_kind("other"), structure, kinds)

    def unstack(self) -> T:
        integers = iter(jnp.unstack(self.integers, axis=1))
        sources = {
            "f": iter(jnp.unstack(self.reals, axis=1)),
            "i": integers,
            "b": (x != 0 for x in integers),
            "other": iter(self.others),
        }
        return self.structure.unflatten([next(sources[kind]) for kind in self.kinds])
