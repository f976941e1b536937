"""Selects leaves of a pytree and merges them back, to differentiate with respect to only some."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import jax

T = TypeVar("T")
Mask = tuple[bool, ...]


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def only(mask: Any, tree: T) -> T:
    """Returns `tree` with `None` wherever `mask`, a matching tree of booleans, is false."""
    return jax.tree.map(lambda wanted, x: x if wanted else None, mask, tree)


def present(chosen: Any, like: Any) -> Any:
    """Returns a mask of the leaves of `like` for which `chosen` is not `None`."""
    return jax.tree.map(lambda _, x: x is not None, like, chosen)


def merge(chosen: Any, others: T) -> T:
    """The leaves of `chosen`, and those of `others` wherever `chosen` has `None`."""
    return jax.tree.map(
        lambda new, old: old if new is None else new, chosen, others, is_leaf=lambda x: x is None
    )


def take(tree: T, rows: jax.Array) -> T:
    """The given `rows` of every leaf."""
    return jax.tree.map(lambda x: x[rows], tree)


def put(tree: T, rows: jax.Array, new: T) -> T:
    """Writes `new` to the given `rows` of every leaf of `tree`. Rows past the end are dropped."""
    return jax.tree.map(lambda x, own: x.at[rows].set(own, mode="drop"), tree, new)


@jax.tree_util.register_static
@dataclass(frozen=True)
class Static(Generic[T]):
    """Wraps a Python value so that it can be passed where only pytrees of arrays are accepted."""

    value: T
