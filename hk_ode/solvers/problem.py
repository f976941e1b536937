"""All that is static about a Runge-Kutta solve, including the lanes that `vmap` gave it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp

from .base import Control, from_left
from .field import Field, Mask
from .tableaux import Tableau


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    """States and times have all the lane axes in front. A constant has those it is mapped over.

    Inside the solver's loop, the lane axes of states and times are flattened into one.
    """

    field: Field
    control: Control
    tableau: Tableau
    steps: int | None  # Between output times; None for an adaptive solve.
    checkpoints: int
    lanes: tuple[int, ...] = ()  # Outermost first.
    mapped: tuple[Mask, ...] = ()  # For each lane axis, the constants that have it.
    moving: Mask = ()  # When differentiating: which of (y0, times, *consts) are perturbed.
    cpu: bool = False  # Known when the solve is lowered.

    def with_outer_lanes(self, size: int, mapped: Mask) -> "Problem":
        return replace(self, lanes=(size, *self.lanes), mapped=(mapped, *self.mapped))

    def inner(self) -> "Problem":
        return replace(self, lanes=self.lanes[1:], mapped=self.mapped[1:])

    def flatten(self, x: jax.Array) -> jax.Array:
        return x.reshape(math.prod(self.lanes), *x.shape[len(self.lanes) :])

    def unflatten(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.lanes + x.shape[1:])

    def prepare(self, consts: Sequence[Any]) -> list[Any]:
        fn = self.field.prepare
        for size, mapped in zip(self.lanes[::-1], self.mapped[::-1], strict=True):
            out_axes = _axes(self.field.depending_on(mapped))
            fn = jax.vmap(fn, (_axes(mapped),), out_axes, axis_size=size)
        return fn(list(consts))

    def rate(self, prepared: Sequence[Any], y: jax.Array, t: jax.Array) -> jax.Array:
        """The field in every lane. Its pullback sums over lanes inside the field's own matmuls."""
        fn = self.field.rate
        for mapped in self.mapped[::-1]:
            fn = jax.vmap(fn, (_axes(self.field.depending_on(mapped)), 0, 0))
        return self.flatten(fn(list(prepared), self.unflatten(y), self.unflatten(t)))

    def any_lane(self, flags: jax.Array, const: int) -> jax.Array:
        """For each entry of a constant, whether a flag is set in any lane that uses it."""
        shared = [axis for axis, mapped in enumerate(self.mapped) if not mapped[const]]
        return self.unflatten(flags).any(tuple(shared))

    def borrow(self, x: jax.Array, usable: jax.Array, const: int | None = None) -> jax.Array:
        """Gives lanes that are not usable the value of one that is, since 0 times NaN is NaN."""
        donor = jnp.argmax(usable)
        if const is None:
            return jnp.where(from_left(usable, x), x, x[donor]) if self.lanes else x
        has = [mapped[const] for mapped in self.mapped]
        if not any(has):
            return x
        index = tuple(
            i for i, h in zip(jnp.unravel_index(donor, self.lanes), has, strict=True) if h
        )
        return jnp.where(from_left(self.any_lane(usable, const), x), x, x[index])


def _axes(mask: Mask) -> list[int | None]:
    return [0 if flag else None for flag in mask]
