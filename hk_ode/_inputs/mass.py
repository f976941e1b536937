"""The mass matrix of `M y' = f`, and the equivalent equation that is passed to the solvers."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.arrays import with_value
from .._jax.precision import full_precision
from .._jax.trees import is_traced
from .numbers import as_array
from .state import StateTree


class Mass:
    """A mass matrix, or its diagonal, acting on the flattened state."""

    def __init__(self, given: Any, state: StateTree, dtype: np.dtype):
        self._dtype, self._is_traced = dtype, is_traced(given)
        self._xp: Any = jnp if self._is_traced else np
        value = _read(given, state, self._xp)
        if jnp.iscomplexobj(value):
            raise TypeError("mass must be real. Move a factor such as 1j into func.")
        self._value = value.astype(dtype if self._is_traced else float)
        if not self._is_traced and not np.isfinite(self._value).all():
            raise ValueError(f"mass must be finite, but it is {given!r}.")
        fixed = lax.stop_gradient(self._value) if self._is_traced else self._value
        self._rows, self._is_constraint = self._row_operations(fixed)

    @property
    def is_singular(self) -> bool | None:
        """Whether the matrix is singular, or `None` if that is unknown because it is traced."""
        return None if self._is_traced else bool(self._is_constraint.any())

    def divided(self) -> Callable[[jax.Array], jax.Array]:
        """Returns the function that maps `f` to `y'`. It gives NaN if the matrix is singular."""
        xp, value = self._xp, self._value
        if value.ndim == 1:
            return self._multiplying(1 / value)
        with full_precision():
            matrix = xp.linalg.solve(self._rows @ value, self._rows)
        return self._multiplying(xp.where(self._is_constraint.any(), np.nan, matrix))

    def separated(self) -> tuple[Callable[[jax.Array], jax.Array], jax.Array]:
        """Returns row operations on `f` and the resulting matrix, with constraints as zero rows."""
        xp, rows = self._xp, self._rows
        with full_precision():
            matrix = xp.diag(rows * self._value) if rows.ndim == 1 else rows @ self._value
        matrix = jnp.asarray(matrix, self._dtype)
        exact = jnp.where(self._is_constraint[:, None], 0, matrix)
        return self._multiplying(rows), with_value(exact, matrix)

    def _multiplying(self, factor: Any) -> Callable[[jax.Array], jax.Array]:
        def multiply(f: jax.Array) -> jax.Array:
            own = jnp.asarray(factor, f.dtype)
            return own * f if own.ndim == 1 else jnp.matmul(own, f, precision="highest")

        return multiply

    def _row_operations(self, value: Any) -> tuple[Any, Any]:
        """Returns row operations that make each row zero or of unit size, and a mask of zero rows.

        The rank is determined after scaling the rows and columns, so it does not depend on their
        units.
        """
        xp = self._xp

        def reciprocal(x: Any) -> Any:
            return 1 / xp.where(x == 0, 1, x)

        if value.ndim == 1:
            return reciprocal(value), value == 0
        rows = reciprocal(abs(value).max(1))
        scaled = rows[:, None] * value
        left, sizes, _ = xp.linalg.svd(scaled * reciprocal(abs(scaled).max(0))[None])
        rounding = 4 * len(value) * float(jnp.finfo(self._dtype).eps)
        is_zero = sizes <= rounding * sizes[0]
        left = xp.where(abs(left) <= rounding, 0, left)
        return reciprocal(xp.where(is_zero, 0, sizes))[:, None] * left.T * rows[None], is_zero


def _read(given: Any, state: StateTree, xp: Any) -> Any:
    size = sum(y.size for y in state.leaves)
    try:
        if size > 1 and (matrix := as_array(given)).shape == (size, size):
            return matrix
    except (TypeError, ValueError):  # The leaves of a pytree need not fit into one array.
        pass
    try:
        leaves = jax.tree.leaves(jax.tree.broadcast(state.arranged(given), state.tree))
        pairs = list(zip(map(as_array, leaves), state.leaves, strict=True))
    except ValueError:
        pairs = []
    if not pairs or not all(x.size == 1 or x.shape == y.shape for x, y in pairs):
        raise ValueError(
            f"mass must be a matrix of shape ({size}, {size}), or its diagonal as a pytree like "
            f"the state, {jax.tree.map(jnp.shape, state.tree)}, in which a number may stand for a "
            f"leaf. Got shape {jax.tree.map(jnp.shape, given)}."
        )
    with jax.numpy_dtype_promotion("standard"):
        return xp.concatenate([xp.broadcast_to(x.ravel(), y.size) for x, y in pairs])
