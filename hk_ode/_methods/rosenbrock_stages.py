"""The stages of a Rosenbrock step, and the transpose of their derivative.

`rodas5p.py` has their equations. The transpose solves the adjoint of those from the last stage to
the first, and then differentiates all of them at once. So the derivative with respect to the
field's parameters is taken once per step, and the matrix inverse is never differentiated.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.arrays import align_left
from .._jax.matrices import identity_like, inverse, times
from .._jax.stages import Looped
from .base import Field, FieldVjp, Segment
from .linearized import Jacobian, Linearized
from .rodas5p import GAMMA, RODAS5P

COUNT = len(RODAS5P.c) - 1  # Without the stage that measures the defect.


class Solved(NamedTuple):
    """The stages of a step, and what gave them."""

    field: Linearized
    shift: jax.Array  # From the state onto any constraints.
    jacobian: Jacobian
    inverse: jax.Array
    stages: Looped

    @property
    def kept(self) -> jax.Array:
        """About what the step leaves of a small change in the state."""
        mass = self.field.mass
        return self.inverse if mass is None else times(mass.mT, self.inverse)

    @property
    def fastest_rate(self) -> jax.Array:
        """About the largest magnitude of an eigenvalue of the Jacobian, whatever the units are."""
        own = self.jacobian.own
        return jnp.sqrt(jnp.abs(own * own.mT).sum(-1).max(-1))


class _Scales(NamedTuple):
    """The equations of constraints are divided by the step, so that one of length 0 is regular."""

    length: jax.Array
    of_jacobian: jax.Array
    of_slopes: jax.Array

    @classmethod
    def of(cls, near: Linearized, h: jax.Array) -> "_Scales":
        length = align_left(h, near.y).astype(near.y.dtype)
        if near.mass is None:
            return cls(length, GAMMA * length, jnp.ones_like(length))
        reciprocal = jnp.where(length > 0, 1 / jnp.where(length > 0, length, 1), 0)
        of_jacobian = GAMMA * jnp.where(near.is_constraint, 1, length)
        return cls(length, of_jacobian, jnp.where(near.is_constraint, reciprocal, 1))


def combined(stages: Looped, weights: np.ndarray) -> jax.Array:
    """The sum of the stages for each row of `weights`, along a second axis."""
    return jnp.stack([stages.combine(row[: stages.k.shape[1]]) for row in weights], 1)


def solve(near: Linearized, t: jax.Array, h: jax.Array, count: int) -> Solved:
    """The first `count` stages."""
    shift, scales = near.onto_constraints(t), _Scales.of(near, h)
    jacobian = near.jacobian(shift, t)
    mass = identity_like(jacobian.own) if near.mass is None else near.mass
    matrix = inverse(mass - scales.of_jacobian.mT * jacobian.own)

    def divide(x: jax.Array) -> jax.Array:
        first = times(matrix, x[:, :1])
        if x.shape[1] == 1:
            return first
        others = times(matrix, x[:, 1:] + scales.of_jacobian * jacobian.coupled(first))
        return jnp.concatenate([first, lax.stop_gradient(others)], 1)

    first = divide(scales.of_slopes * jacobian.slope + scales.of_jacobian * jacobian.of_time)
    excess = near.times_mass(first) - jacobian.slope

    def stage(i: Any, w: Looped) -> Looped:
        tables = RODAS5P.a[:, :count], RODAS5P.lead, RODAS5P.mix[:, :count]
        a, lead, mix = (w.row(table, i, first.dtype) for table in tables)
        slope = near(shift + scales.length * w.combine(a), t + w.row(RODAS5P.c, i, t.dtype) * h)
        right = slope - jacobian.slope + lead * excess + near.times_mass(w.combine(mix))
        return w.set(i, divide(scales.of_slopes * right))

    w = Looped(jnp.pad(first[:, None], [(0, 0), (0, count - 1), (0, 0), (0, 0)]))
    return Solved(near, shift, jacobian, matrix, w.loop(range(1, count), stage, w))


def over_stages(
    field_vjp: FieldVjp, solved: Solved, at: Segment, bars: tuple[jax.Array, Looped], total: Any
) -> tuple[Segment, Any]:
    """From the cotangents of the shift and the stages to that of the step, and the new `total`."""
    shift_bar, stages_bar = bars
    multipliers = _multipliers(field_vjp, solved, at, stages_bar, total)

    def equations(field: Field, at: Segment) -> tuple[jax.Array, jax.Array]:
        near = solved.field.moved(field, at.y)
        shift = near.onto_constraints(at.t)
        return shift, _residuals(near, shift, at.t, at.h, solved.stages)

    return field_vjp(equations, at)[1]((shift_bar, multipliers), total)


def _multipliers(
    field_vjp: FieldVjp, solved: Solved, at: Segment, stages_bar: Looped, total: Any
) -> jax.Array:
    """The cotangent of each stage's equation."""
    near, w, scales = solved.field, solved.stages, _Scales.of(solved.field, at.h)
    transposed, a = solved.inverse.mT, RODAS5P.a[:COUNT, :COUNT]
    mix = np.column_stack([RODAS5P.lead, RODAS5P.mix[:, 1:]])[:COUNT, :COUNT]

    def multiplier(i: Any, later: tuple[Looped, Looped]) -> jax.Array:
        moves_bar, multipliers = later
        mixed = scales.of_slopes * multipliers.combine(w.row(mix.T, i, w.k.dtype))
        mixed = mixed if near.mass is None else times(near.mass.mT, mixed)
        moved = scales.length * moves_bar.combine(w.row(a.T, i, w.k.dtype))
        return times(transposed, stages_bar.get(i) + moved + mixed)

    def reverse(i: Any, later: tuple[Looped, Looped]) -> tuple[Looped, Looped]:
        own, t = multiplier(i, later), at.t + w.row(RODAS5P.c, i, at.t.dtype) * at.h
        move = solved.shift + scales.length * w.combine(w.row(a, i, w.k.dtype))
        _, vjp = field_vjp(lambda field, move: near.moved(field, at.y)(move, t), move)
        return later[0].set(i, vjp(scales.of_slopes * own, total)[0]), later[1].set(i, own)

    blank = Looped(jnp.zeros_like(w.k))
    later = w.loop(range(COUNT - 1, 0, -1), reverse, (blank, blank))
    return later[1].set(0, multiplier(0, later)).k


def _residuals(near: Linearized, shift: jax.Array, t: jax.Array, h: jax.Array, w: Looped) -> Any:
    """The right side of each stage's equation, less its left side."""
    scales, dtype = _Scales.of(near, h), near.y.dtype
    slope, of_time = jax.jvp(lambda t: near(shift, t), [t], [jnp.ones_like(t)])
    excess = near.times_mass(w.get(0)) - slope

    def residual(
        own: jax.Array, rate: jax.Array, mixed: jax.Array, c: Any, lead: Any, is_first: Any
    ) -> jax.Array:
        _, product = jax.jvp(lambda move: near(move, t), [shift], [own])
        right = near(shift + scales.length * rate, t + c * h) - (1 - is_first) * slope
        right += lead * excess + near.times_mass(mixed)
        linear = scales.of_jacobian * (product + is_first * of_time) - near.times_mass(own)
        return scales.of_slopes * right + linear

    sums = (combined(w, table[:COUNT]) for table in (RODAS5P.a, RODAS5P.mix))
    numbers = RODAS5P.c.astype(t.dtype), RODAS5P.lead.astype(dtype), np.eye(COUNT, dtype=dtype)[0]
    return jax.vmap(residual, (1, 1, 1, 0, 0, 0), 1)(w.k, *sums, *(x[:COUNT] for x in numbers))
