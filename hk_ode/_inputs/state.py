"""The user's state pytree, and the checks that derivatives and updates match it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import keystr

from .._jax.trees import is_traced
from .numbers import as_array, fits, is_integer


class StateTree:
    """The initial state `y0`, flattened into floating-point leaves."""

    def __init__(self, y0: Any):
        self.structure: Any
        entries, self.structure = jax.tree.flatten_with_path(y0)
        if not entries:
            raise ValueError(f"y0 must hold at least one array, but it is {y0!r}.")
        self.paths = [keystr(path) for path, _ in entries]
        self.leaves = [_floating(leaf, f"y0{keystr(path)}") for path, leaf in entries]
        for path, (_, given), leaf in zip(self.paths, entries, self.leaves, strict=True):
            _check_range(given, leaf.dtype, f"y0{path}")
        self.tree = self.structure.unflatten(self.leaves)

    @property
    def is_symbolic(self) -> bool:
        """Whether `jax.export` has left the size of the state symbolic."""
        return any(jax.export.is_symbolic_dim(leaf.size) for leaf in self.leaves)

    def arranged(self, tree: Any) -> Any:
        """Converts `tree` to the state's containers wherever the correspondence is unambiguous."""
        return _arrange(tree, self.tree)

    def derivative(self, dy: Any) -> list[jax.Array]:
        """Checks the derivative `dy` and returns its leaves in the state's shapes."""
        return self._like_state(dy, "func", "derivative", "dy")

    def updated(self, y: Any) -> list[jax.Array]:
        """Checks the result `y` of an update and returns its leaves in the state's shapes."""
        return self._like_state(y, "update", "new value", "new_y")

    def _like_state(self, tree: Any, source: str, noun: str, name: str) -> list[jax.Array]:
        entries, structure = jax.tree.flatten_with_path(self.arranged(tree))
        if [keystr(path) for path, _ in entries] != self.paths:
            got = ", ".join(f"{name}{keystr(path)} {jnp.shape(leaf)}" for path, leaf in entries)
            wanted = ", ".join(
                f"y{p} {y.shape}" for p, y in zip(self.paths, self.leaves, strict=True)
            )
            raise TypeError(
                f"The {noun} must have the structure of the state, {self.structure}: {wanted}. "
                f"{source} returned {structure}: {got or 'no arrays'}. Return one {noun} for each "
                "leaf of the state."
            )
        leaves = []
        for path, y, (_, leaf) in zip(self.paths, self.leaves, entries, strict=True):
            leaf = _floating(leaf, f"{name}{path}")
            axes = [n for n in leaf.shape if n != 1]
            if axes not in ([n for n in y.shape if n != 1], [y.size]):
                raise ValueError(
                    f"The {noun} {name}{path} has shape {leaf.shape}, but the state y{path} has "
                    f"shape {y.shape}. {source} must return the state's shapes, in the state's "
                    "order."
                )
            if jnp.iscomplexobj(leaf) and not jnp.iscomplexobj(y):
                raise TypeError(
                    f"The {noun} {name}{path} is complex, but the state y{path} is {y.dtype}. "
                    "Make y0 complex."
                )
            leaves.append(leaf.reshape(y.shape))
        return leaves


def _arrange(tree: Any, like: Any) -> Any:
    """Joins a list where `like` has an array, and splits an array where `like` has a list."""
    if type(like) is type(tree) is dict and like.keys() == tree.keys():
        return {key: _arrange(tree[key], like[key]) for key in like}
    if isinstance(like, jax.Array) and type(tree) in (list, tuple) and tree:
        return _join(tree, like)
    if isinstance(like, list | tuple):
        is_array = isinstance(tree, jax.Array | np.ndarray) and tree.ndim > 0
        if (is_array or type(tree) in (list, tuple, type(like))) and len(tree) == len(like):
            container: Any = jax.tree.structure(like, is_leaf=lambda x: x is not like)
            if container.num_leaves == len(like):
                return container.unflatten(map(_arrange, tree, like))
    return tree


def _join(parts: list | tuple, like: jax.Array) -> Any:
    """Joins the rows of an array or the pieces of a vector. Returns `parts` if they do not fit."""
    xp: Any = jnp if is_traced(parts) else np
    try:
        floats = jax.tree.map(_without_wide_integers, parts)
        return xp.hstack([xp.asarray(x) for x in floats]) if like.ndim < 2 else xp.asarray(floats)
    except (TypeError, ValueError):
        return parts


def _floating(leaf: Any, name: str) -> jax.Array:
    try:
        with np.errstate(over="ignore"):
            array = jnp.asarray(_without_wide_integers(leaf))
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of numbers, not {leaf!r}.") from error
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        raise TypeError(f"{name} is a random key, which cannot be integrated. Pass it in *args.")
    return array.astype(array.dtype if jnp.issubdtype(array.dtype, jnp.inexact) else float)


def _without_wide_integers(leaf: Any) -> Any:
    """Converts `leaf` to floats if it holds integers that would overflow in JAX."""
    if isinstance(leaf, int):
        return leaf if abs(leaf) < 2**31 else float(leaf)
    if isinstance(leaf, jax.Array) or not is_integer(array := as_array(leaf)):
        return leaf
    return leaf if fits(array, np.int32) else array.astype(float)


def _check_range(given: Any, dtype: np.dtype, name: str) -> None:
    """Rejects a leaf that would overflow, or underflow entirely to 0, in the narrower `dtype`."""
    if isinstance(given, jax.Array) or (array := as_array(given)).itemsize <= dtype.itemsize:
        return
    peak, limits = float(np.abs(array).max(initial=0)), jnp.finfo(dtype)
    if 0 < peak < float(limits.tiny) or float(limits.max) < peak < np.inf:
        raise ValueError(
            f"{name} has a largest magnitude of {peak:g}, which is outside the range of {dtype}. "
            "Rescale it to other units, or enable jax_enable_x64."
        )
