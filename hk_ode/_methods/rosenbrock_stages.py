"""The stages of a Rosenbrock step, and the transpose of their derivative.

`rodas5p.py` gives the stage equations. The transpose solves their adjoint equations from the last
stage to the first. The cotangent of the Jacobian is summed over the stages and pulled back once per
step. The matrix inverse is never differentiated.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.arrays import align_left
from .._jax.matrices import from_right, identity_like, inverse, times
from .._jax.stages import Looped
from .base import Field, FieldVjp, Segment
from .linearized import Jacobian, Linearized
from .rodas5p import GAMMA, RODAS5P

COUNT = len(RODAS5P.c) - 1  # Without the stage that measures the defect.

# The weights in each stage's equation: of the stages in its state, and of the stages that the mass
# matrix multiplies.
_A = RODAS5P.a[:COUNT, :COUNT]
_MIX = np.column_stack([RODAS5P.lead, RODAS5P.mix[:, 1:]])[:COUNT, :COUNT]


class Solved(NamedTuple):
    """The stages of a step, and the quantities that they were computed from."""

    field: Linearized
    shift: jax.Array  # The displacement from the state onto any constraints.
    jacobian: Jacobian
    inverse: jax.Array
    stages: Looped

    @property
    def kept(self) -> jax.Array:
        """Approximates the matrix by which the step multiplies a small change in the state."""
        mass = self.field.mass
        return self.inverse if mass is None else times(mass.mT, self.inverse)

    @property
    def fastest_rate(self) -> jax.Array:
        """An estimate of the Jacobian's spectral radius that does not depend on the units."""
        own = self.jacobian.own
        return jnp.sqrt(jnp.abs(own * own.mT).sum(-1).max(-1))


class _Scales(NamedTuple):
    """Constraint equations are divided by the step size, so that a step of length 0 is regular."""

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
    """Returns the weighted sum of the stages for each row of `weights`, along a second axis."""
    return jnp.stack([stages.combine(row[: stages.k.shape[1]]) for row in weights], 1)


def solve(near: Linearized, t: jax.Array, h: jax.Array, count: int) -> Solved:
    """Computes the first `count` stages."""
    shift = near.onto_constraints(t)
    return _solve(near, shift, near.jacobian(shift, t), t, h, count)


def _solve(
    near: Linearized, shift: jax.Array, jacobian: Jacobian, t: jax.Array, h: jax.Array, count: int
) -> Solved:
    scales = _Scales.of(near, h)
    mass = identity_like(jacobian.own) if near.mass is None else near.mass
    matrix = inverse(mass - scales.of_jacobian.mT * jacobian.own)
    transposed, coupling = matrix.mT, jacobian.coupling.mT

    def divide(x: jax.Array) -> jax.Array:
        first = from_right(x[:, :1], transposed)
        if x.shape[1] == 1:
            return first
        coupled = from_right(first, coupling).reshape(x[:, 1:].shape)
        others = from_right(x[:, 1:] + scales.of_jacobian * coupled, transposed)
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


class _Backward(NamedTuple):
    moves_bar: Looped  # For each later stage, the cotangent of its input state.
    multipliers: Looped  # For each later stage, the cotangent of its equation.
    t_bar: jax.Array
    h_bar: jax.Array
    total: Any


def solve_with_transpose(
    field_vjp: FieldVjp, near: Linearized, at: Segment
) -> tuple[Solved, Callable[[jax.Array, Looped, Any], tuple[Segment, Any]]]:
    """Returns the stages, and a function `(shift_bar, stages_bar, total) -> (at_bar, total)`."""

    def linearized(field: Field, at: Segment) -> tuple[jax.Array, Jacobian, Any]:
        moved = near.moved(field, at.y)
        shift = moved.onto_constraints(at.t)
        # The slope is the first stage's evaluation, and is differentiated like the other stages.
        return shift, moved.jacobian(shift, at.t)._replace(slope=jnp.zeros(())), moved.mass

    (shift, jacobian, _), linearized_vjp = field_vjp(linearized, at)
    solved = _solve(near, shift, jacobian._replace(slope=near(shift, at.t)), at.t, at.h, COUNT)

    def pull_back(shift_bar: jax.Array, stages_bar: Looped, total: Any) -> tuple[Segment, Any]:
        done = _over_evaluations(field_vjp, solved, at, stages_bar, total)
        h_bar, *bars = _over_linear_terms(solved, at.h, done.multipliers)
        moves_bar = done.moves_bar.total()
        own, total = linearized_vjp((shift_bar + moves_bar, *bars), done.total)
        y_bar = own.y + jax.vjp(near.vectors, at.y)[1](moves_bar)[0]
        return Segment(own.t + done.t_bar, h_bar + done.h_bar, y_bar, None), total

    return solved, pull_back


def _over_evaluations(
    field_vjp: FieldVjp, solved: Solved, at: Segment, stages_bar: Looped, total: Any
) -> _Backward:
    """Finds the multipliers from the last to the first, and pulls each back through the field."""
    near, w, scales = solved.field, solved.stages, _Scales.of(solved.field, at.h)
    dtype = w.k.dtype

    def reverse(i: Any, later: _Backward) -> _Backward:
        mixed = later.multipliers.combine(w.row(_MIX.T, i, dtype))
        rate_bar = later.moves_bar.combine(w.row(_A.T, i, dtype))
        right = stages_bar.get(i) + scales.length * rate_bar
        right += mixed if near.mass is None else times(near.mass.mT, mixed)
        multiplier = scales.of_slopes * from_right(right, solved.inverse)
        # Every later equation subtracts the first slope, with the weight `1 + lead`. Rounding that
        # sum would bias the gradient, because `lead` is large and must cancel.
        slope_bar = jnp.where(i == 0, multiplier - mixed - later.multipliers.total(), multiplier)

        node = w.row(RODAS5P.c, i, at.t.dtype)
        given = solved.shift + scales.length * w.combine(w.row(_A, i, dtype)), at.t + node * at.h
        _, vjp = field_vjp(lambda field, given: near.moved(field, at.y)(*given), given)
        (move_bar, t_bar), total = vjp(slope_bar, later.total)
        h_bar = later.h_bar + node * t_bar + (rate_bar * w.get(i)).sum((1, 2)).astype(at.h.dtype)
        moves_bar = later.moves_bar.set(i, move_bar)
        multipliers = later.multipliers.set(i, multiplier)
        return _Backward(moves_bar, multipliers, later.t_bar + t_bar, h_bar, total)

    blank, zero = Looped(jnp.zeros_like(w.k)), jnp.zeros_like(at.t)
    return w.loop(range(COUNT - 1, -1, -1), reverse, _Backward(blank, blank, zero, zero, total))


def _over_linear_terms(
    solved: Solved, h: jax.Array, multipliers: Looped
) -> tuple[jax.Array, Jacobian, Any]:
    """Returns the cotangents of `h`, the Jacobian and the mass matrix from the linear terms."""
    jacobian, stages, u = solved.jacobian, solved.stages.k[:, :, 0], multipliers.k[:, :, 0]
    outer, first = times(stages.mT, u.mT), u[:, :1]  # The sum of `u[i] w[i].T`, and `u[0]`.
    by_row = times(outer * jacobian.own, jnp.ones_like(first)) + first * jacobian.of_time
    scale, mass_bar = GAMMA * align_left(h, u).astype(u.dtype), None
    if solved.field.mass is not None:
        mass_bar = times((combined(solved.stages, _MIX)[:, :, 0] - stages).mT, u.mT)
    unused = jnp.zeros(()), jnp.zeros_like(jacobian.coupling)
    jacobian_bar = Jacobian(unused[0], scale * first, scale * outer, unused[1])
    return GAMMA * by_row.sum((1, 2)).astype(h.dtype), jacobian_bar, mass_bar
