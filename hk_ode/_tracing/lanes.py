"""The lanes that nested `vmap`s give a solve, and which of its constants differ between them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._jax.arrays import select
from .._jax.private import as_user_checks
from .._jax.trees import Mask
from .functions import Arrays, Functions


class Lanes(NamedTuple):
    """One axis for each `vmap`, outermost first.

    States and times have all these axes in front, flattened into one inside the loop. A constant
    has only the axes that it is mapped over, so that a shared parameter and its gradient exist
    once rather than once per lane.
    """

    shape: tuple[int, ...] = ()
    mapped: tuple[Mask, ...] = ()  # For each axis, a mask of the constants that are mapped over it.
    checks: frozenset | None = None  # Under `checkify`, the checks to enable in the functions.

    def with_outer(self, size: int, mapped: Mask) -> "Lanes":
        return self._replace(shape=(size, *self.shape), mapped=(mapped, *self.mapped))

    def without_outer(self) -> "Lanes":
        return self._replace(shape=self.shape[1:], mapped=self.mapped[1:])

    def flatten(self, x: jax.Array) -> jax.Array:
        return x.reshape(math.prod(self.shape), *x.shape[len(self.shape) :])

    def unflatten(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.shape + x.shape[1:])

    def precompute(self, functions: Functions, consts: Arrays) -> Arrays:
        """The functions' invariants, each with the axes of the constants that it depends on."""
        fn = self._checked(functions.precompute)
        for size, mapped in zip(self.shape[::-1], self.mapped[::-1], strict=True):
            out_axes = _vmap_axes(functions.depending_on(mapped))
            fn = jax.vmap(fn, (_vmap_axes(mapped),), out_axes, axis_size=size)
        return fn(consts)

    def call(
        self, functions: Functions, name: str, invariants: Arrays, *args: jax.Array
    ) -> jax.Array:
        """Calls a function in every lane. Its transpose sums over lanes inside its own matmuls."""
        fn = self._checked(lambda invariants, args: functions.call(name, invariants, *args))
        for mapped in self.mapped[::-1]:
            fn = jax.vmap(fn, (_vmap_axes(functions.depending_on(mapped)), 0))
        return self.flatten(fn(invariants, tuple(map(self.unflatten, args))))

    def _checked(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        return fn if self.checks is None else as_user_checks(fn, self.checks)

    def over_invariants(self, functions: Functions, shared: int) -> "Lanes":
        """Returns these lanes with new constants: `shared` unmapped arrays, then the invariants."""
        mapped = ((False,) * shared + functions.depending_on(mask) for mask in self.mapped)
        return self._replace(mapped=tuple(mapped))

    def any_using(self, const: int, flags: jax.Array) -> jax.Array:
        """For each copy of constant number `const`, whether any lane that uses it is flagged."""
        shared = [axis for axis, mapped in enumerate(self.mapped) if not mapped[const]]
        return self.unflatten(flags).any(tuple(shared))

    def fill_in(self, good: jax.Array, x: jax.Array) -> jax.Array:
        """Returns `x` with the value of a `good` lane copied into every lane that is not good."""
        return select(good, x, x[jnp.argmax(good)]) if self.shape else x

    def fill_in_const(self, good: jax.Array, const: int, x: jax.Array) -> jax.Array:
        """Like `fill_in`, for the copies of constant number `const` that no good lane uses."""
        axes = [axis for axis, mapped in enumerate(self.mapped) if mapped[const]]
        if not axes:
            return x
        source = jnp.unravel_index(jnp.argmax(good), self.shape)
        return select(self.any_using(const, good), x, x[tuple(source[axis] for axis in axes)])


def _vmap_axes(mask: Mask) -> tuple[int | None, ...]:
    return tuple(0 if flag else None for flag in mask)
