"""The Rosenbrock method Rodas5P, for stiff problems and for equations with a mass matrix.

A step inverts one matrix and needs no iteration; see Hairer and Wanner, Solving ODEs II, IV.7 and
VI.4. `rodas5p.py` has the formulas.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._inputs.options import Options
from .._jax.arrays import align_left, column
from .._jax.matrices import identity_like, inverse, times
from .._jax.stages import Looped
from .base import (
    Estimate,
    Field,
    FieldVjp,
    Implicit,
    Interpolant,
    Method,
    PullBack,
    Segment,
    Start,
    StepResult,
    compensated_sum,
    linearize_step,
)
from .linearized import Jacobian, Linearized
from .rodas5p import GAMMA, RODAS5P
from .runge_kutta import traits_of

_ROUNDINGS = 4.0  # The noise in a sum, in roundings of its terms.


class Memory(NamedTuple):
    residue: jax.Array  # What rounding has left out of the state.
    peak: jax.Array | None  # Each entry's largest magnitude, if the solve may have to come to rest.


class _Dense(NamedTuple):
    terms: jax.Array  # Of the interpolant, along the second axis.
    shift: jax.Array | None  # From the state that the step was given onto the constraints.


class Solved(NamedTuple):
    """The stages of a step, and the matrices that gave them."""

    field: Linearized
    shift: jax.Array
    jacobian: Jacobian
    inverse: jax.Array
    stages: Looped

    def rates(self, weights: np.ndarray) -> jax.Array:
        """For each row of `weights`, that sum of the stages as a state. They share a new axis."""
        return self.field.state(jnp.stack([self.stages.combine(row) for row in weights], 1))

    @property
    def fastest_rate(self) -> jax.Array:
        """About the largest magnitude of an eigenvalue of the Jacobian, whatever the units are."""
        own = self.jacobian.own
        return jnp.sqrt(jnp.abs(own * own.mT).sum(-1).max(-1))


class Rosenbrock(Method):
    traits = traits_of(RODAS5P.without_jacobian())._replace(implicit=True)

    def __init__(self, options: Options):
        self._options = options

    def start(self, field: Field, y: jax.Array, t: jax.Array) -> Start:
        """With a mass matrix the slope is only a guess, which is enough to size the first step."""
        slope, near = field(y, t), self._near(field, y)
        if near.mass is not None:
            norms = jnp.square(near.mass).sum(1)[:, None]
            slope = times(near.mass.mT, near.vectors(slope)) / jnp.where(norms > 0, norms, 1)
            slope = near.state(slope)
        return Start(self.blank_memory(y, t), slope)

    def blank_memory(self, y: jax.Array, t: jax.Array) -> Memory:
        zero = jnp.zeros_like(y)
        return Memory(zero, zero if self._options.may_be_endless else None)

    def restart(self, field: Field, y: jax.Array, memory: Memory, t: jax.Array) -> Memory:
        return memory._replace(residue=jnp.zeros_like(y))

    def step(
        self, field: Field, y: jax.Array, memory: Memory, t: jax.Array, h: jax.Array
    ) -> StepResult:
        solved, peak = self.solve(field, y, t, h, checked=True), peak_with(memory.peak, y)
        increment, dense = self._results(solved, h)
        end, residue = compensated_sum(y, increment + memory.residue)
        estimate = self.estimate(solved, peak, t, h)
        return StepResult(end, Memory(residue, peak), dense, estimate)

    def solve(
        self, field: Field, y: jax.Array, t: jax.Array, h: jax.Array, checked: bool
    ) -> Solved:
        """The stages of a step. Only a `checked` one has the last, which serves its estimate."""
        near = self._near(field, y)
        shift = jnp.zeros_like(near.y) if near.mass is None else near.onto_constraints(t)
        jacobian, length = near.jacobian(shift, t), align_left(h, near.y).astype(near.y.dtype)
        # The rows of constraints are divided by the step, so that one of length 0 is regular.
        mass, weight, per_step = identity_like(jacobian.own), GAMMA * length, jnp.ones_like(length)
        if near.mass is not None:
            mass, weight = near.mass, jnp.where(near.is_constraint, GAMMA, weight)
            reciprocal = jnp.where(length > 0, 1 / jnp.where(length > 0, length, 1), 0)
            per_step = jnp.where(near.is_constraint, reciprocal, 1)
        matrix = inverse(mass - weight.mT * jacobian.own)

        def divide(x: jax.Array) -> jax.Array:
            first = times(matrix, x[:, :1])
            if x.shape[1] == 1:
                return first
            others = times(matrix, x[:, 1:] + weight * jacobian.coupled(first))
            return jnp.concatenate([first, lax.stop_gradient(others)], 1)

        first = divide(per_step * jacobian.slope + weight * jacobian.of_time)
        excess = near.times_mass(first) - jacobian.slope

        def stage(i: Any, w: Looped) -> Looped:
            a, lead, mix = (
                w.row(x, i, first.dtype) for x in (RODAS5P.a, RODAS5P.lead, RODAS5P.mix)
            )
            slope = near(shift + length * w.combine(a), t + w.row(RODAS5P.c, i, t.dtype) * h)
            right = slope - jacobian.slope + lead * excess + near.times_mass(w.combine(mix))
            return w.set(i, divide(per_step * right))

        count = len(RODAS5P.c)
        w = Looped(jnp.pad(first[:, None], [(0, 0), (0, count - 1), (0, 0), (0, 0)]))
        w = w.loop(range(1, count if checked else count - 1), stage, w)
        return Solved(near, shift, jacobian, matrix, w)

    def estimate(self, solved: Solved, peak: Any, t: jax.Array, h: jax.Array) -> Estimate:
        """The larger of the errors at the step's end and inside it, less what rounding explains."""
        near, w = solved.field, solved.stages
        length, noise = align_left(h, near.y).astype(near.y.dtype), self._noise(solved)
        before, last, defect = (GAMMA * length * w.get(i) for i in (6, 7, 8))
        error = jnp.maximum(jnp.maximum(jnp.abs(last), jnp.abs(defect)) - noise, 0)
        if self._options.has_kinks:
            # The last stages are iterations of Newton's method. Past a kink the Jacobian may be far
            # too large. Then they are all small and alike, and the error is their whole series.
            diagonal = jnp.abs(jnp.diagonal(solved.inverse, 0, 1, 2))[:, None]
            contraction = jnp.fmax(jnp.abs(1 - last / before), diagonal)
            error /= jnp.clip(4 * contraction, self._options.field_eps, 1)
        first, last = jnp.unstack(solved.rates(np.array([*map(RODAS5P.slope_at, (0, 1))])), axis=1)
        at_rest = None
        if peak is not None:
            at_rest = self._is_at_rest(solved, near.vectors(peak), noise, t)
        shift = None if near.mass is None else near.state(solved.shift)
        implicit = Implicit(jnp.ones_like(h, bool), at_rest, shift)
        return Estimate(near.state(error), self.traits.order, (first, last), implicit=implicit)

    def interpolant(self, segment: Segment) -> Interpolant:
        t, h, y, (terms, shift) = segment
        y = y if shift is None else y + shift
        return Interpolant(t, h, y, list(jnp.unstack(terms, axis=1))[::-1])

    # The gradient computes each step again, so it stores no matrix.

    differentiates_memory = False

    def save(self, memory: Memory, dense: _Dense) -> None:
        return None

    def blank_saved(self, y: jax.Array, t: jax.Array) -> None:
        return None

    def linearize(self, field_vjp: FieldVjp, saved: Segment) -> tuple[Any, PullBack]:
        def step(field: Field, at: Segment) -> tuple[jax.Array, None, _Dense]:
            solved = self.solve(field, at.y, at.t, at.h, checked=False)
            increment, dense = self._results(solved, at.h)
            return at.y + increment, None, dense

        return linearize_step(step, field_vjp, saved)

    def _near(self, field: Field, y: jax.Array) -> Linearized:
        return Linearized(field, y, self._options.size, self._options.moving_size)

    def _results(self, solved: Solved, h: jax.Array) -> tuple[jax.Array, _Dense]:
        """The increment of the state, and the dense data."""
        terms = solved.rates(RODAS5P.dense)
        increment = column(h, terms) * terms[:, 0]
        if solved.field.mass is None:
            return increment, _Dense(terms, None)
        shift = solved.field.state(solved.shift)
        return shift + increment, _Dense(terms, shift)

    def _noise(self, solved: Solved) -> jax.Array:
        """How far rounding moves the stages' increments. No shorter step helps a stiff entry."""
        near, matrix = solved.field, solved.inverse
        size = jnp.abs(near.y + solved.shift)
        kept = matrix if near.mass is None else times(near.mass.mT, matrix)
        noise = times(jnp.abs(kept - identity_like(kept)), size)
        if near.mass is not None:
            terms = jnp.where(near.is_constraint, _terms(solved.jacobian, size), 0)
            noise += GAMMA * times(jnp.abs(matrix), terms)
        return _ROUNDINGS * self._options.field_eps * noise

    def _is_at_rest(
        self, solved: Solved, peak: jax.Array, noise: jax.Array, t: jax.Array
    ) -> jax.Array:
        """Whether every slope is 0 but for rounding, and the state would stay for as long again.

        A tolerance on the slopes would take a slow process for rest. An entry that decays to 0
        never gets within its own rounding, so it counts as 0 once it is far below its peak.
        """
        near, jacobian, options = solved.field, solved.jacobian, self._options
        size, rounding = jnp.abs(near.y + solved.shift), 2 * _ROUNDINGS * options.field_eps
        time = align_left(t, size).astype(size.dtype)
        decays = jnp.diagonal(jacobian.own, 0, 1, 2)[:, None] <= 0
        is_zero = decays & (size <= max(rounding, 1e-4 * options.rtol) * peak)
        imbalance = jnp.abs(jacobian.slope) + time * jnp.abs(jacobian.of_time)
        balanced = imbalance <= _terms(jacobian, jnp.where(is_zero, 2, rounding) * size)
        drift = time * jnp.abs(solved.stages.combine(RODAS5P.dense[0]))
        stays = is_zero | (drift <= 100 * options.rtol * size + noise)
        return (balanced & stays).all((1, 2)) & (t > 0)


def peak_with(peak: jax.Array | None, y: jax.Array) -> jax.Array | None:
    """The peaks that include `y`. Those of real and imaginary parts are kept apart."""
    if peak is None:
        return None
    y = lax.stop_gradient(y)
    if jnp.iscomplexobj(y):
        return lax.complex(peak_with(peak.real, y.real), peak_with(peak.imag, y.imag))  # type: ignore[arg-type]
    return jnp.maximum(peak, jnp.abs(y))


def _terms(jacobian: Jacobian, sizes: jax.Array) -> jax.Array:
    """The most by which each slope changes if the entries move by their `sizes`."""
    terms = times(jnp.abs(jacobian.own), sizes)
    if sizes.shape[1] == 1:
        return terms
    coupled = jacobian.coupled(sizes[:, :1], magnitudes=True)
    return terms + jnp.pad(coupled, [(0, 0), (1, 0), (0, 0)])
