"""The Rosenbrock method Rodas5P, for stiff problems and for equations with a mass matrix.

A step inverts one matrix and needs no iteration; see Hairer and Wanner, Solving ODEs II, IV.7 and
VI.4. `rosenbrock_stages.py` computes the stages, and this module computes everything that is
derived from them.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._inputs.options import Options
from .._jax.arrays import align_left, column
from .._jax.matrices import identity_like, times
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
    StepCotangent,
    StepResult,
    compensated_sum,
)
from .linearized import Jacobian, Linearized
from .rodas5p import GAMMA, RODAS5P, slope_weights
from .rosenbrock_stages import COUNT, Solved, combined, solve, solve_with_transpose
from .runge_kutta import traits_of

_END_SLOPES = np.array([slope_weights(0), slope_weights(1)]) @ RODAS5P.dense
_ROUNDINGS = 4.0  # The noise in a sum, in rounding errors of its terms.


class Memory(NamedTuple):
    residue: jax.Array  # The compensation term: what rounding has left out of the state.
    # Each entry's largest magnitude, if the solve may end at a steady state.
    peak: jax.Array | None


class Dense(NamedTuple):
    terms: jax.Array  # The coefficients of the interpolant, along the second axis.
    shift: jax.Array | None  # The displacement from the step's starting state onto the constraints.


class Rosenbrock(Method):
    traits = traits_of(RODAS5P.without_jacobian())._replace(gradient_drift=2, implicit=True)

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
        return Memory(zero, zero if self._options.seeks_rest else None)

    def restart(self, field: Field, y: jax.Array, memory: Memory, t: jax.Array) -> Memory:
        return memory._replace(residue=jnp.zeros_like(y))

    def step(
        self, field: Field, y: jax.Array, memory: Memory, t: jax.Array, h: jax.Array
    ) -> StepResult:
        solved, peak = solve(self._near(field, y), t, h, COUNT + 1), peak_with(memory.peak, y)
        increment, dense = self._results(solved.field, h, solved.shift, solved.stages)
        end, residue = compensated_sum(y, increment + memory.residue)
        return StepResult(end, Memory(residue, peak), dense, self._estimate(solved, peak, t, h))

    def _estimate(self, solved: Solved, peak: Any, t: jax.Array, h: jax.Array) -> Estimate:
        """Estimates the larger of the errors at the step's end and inside it, less rounding."""
        near, w = solved.field, solved.stages
        length, noise = align_left(h, near.y).astype(near.y.dtype), self._noise(solved, h)
        before, last, defect = (GAMMA * length * w.get(i) for i in (6, 7, 8))
        error = jnp.maximum(jnp.maximum(jnp.abs(last), jnp.abs(defect)) - noise, 0)
        kept = jnp.abs(_diagonal(solved.kept))
        if self._options.rtol_is_default:
            # The default tolerance is tightened because errors accumulate, but errors that each
            # step damps do not.
            error *= jnp.clip(kept, 1 / 8, 1)
        if self._options.has_kinks:
            # The last stages are Newton iterations. Past a kink the Jacobian may be far too large.
            # The iterations are then all small and alike, and the error is the sum of their series.
            contraction = jnp.fmax(jnp.abs(1 - last / before), kept)
            error /= jnp.clip(4 * contraction, self._options.field_eps, 1)
        first, last = jnp.unstack(near.state(combined(w, _END_SLOPES)), axis=1)
        at_rest = None
        if peak is not None:
            at_rest = self._is_at_rest(solved, near.vectors(peak), noise, t)
        shift = None if near.mass is None else near.state(solved.shift)
        implicit = Implicit(
            jnp.ones_like(h, bool), solved.fastest_rate.astype(h.dtype), at_rest, shift
        )
        return Estimate(near.state(error), self.traits.order, (first, last), implicit=implicit)

    def interpolant(self, segment: Segment) -> Interpolant:
        t, h, y, (terms, shift) = segment
        y = y if shift is None else y + shift
        return Interpolant(t, h, y, list(jnp.unstack(terms, axis=1))[::-1])

    # The gradient recomputes each step, so it stores no matrix.

    differentiates_memory = False

    def save(self, memory: Memory, dense: Dense) -> None:
        return None

    def blank_saved(self, y: jax.Array, t: jax.Array) -> None:
        return None

    def linearize(self, field_vjp: FieldVjp, saved: Segment) -> tuple[Any, PullBack]:
        near = self._near(field_vjp.field, saved.y)
        solved, over_stages = solve_with_transpose(field_vjp, near, saved)
        results = partial(self._results, solved.field)
        (_, dense), vjp = jax.vjp(results, saved.h, solved.shift, solved.stages)

        def pull_back(bar: StepCotangent, total: Any) -> tuple[Segment, Any]:
            t, h, y, dense_bar = bar.segment
            dense_bar = jax.tree.map(jnp.zeros_like, dense) if dense_bar is None else dense_bar
            h_bar, shift_bar, stages_bar = vjp((bar.y, dense_bar))
            own, total = over_stages(shift_bar, stages_bar, total)
            t, h = (None, None) if t is None else (t + own.t, h + h_bar + own.h)
            return Segment(t, h, y + bar.y + own.y, None), total

        return dense, pull_back

    def _near(self, field: Field, y: jax.Array) -> Linearized:
        return Linearized(field, y, self._options.size, self._options.moving_size)

    def _results(
        self, near: Linearized, h: jax.Array, shift: jax.Array, stages: Looped
    ) -> tuple[jax.Array, Dense]:
        """Returns the increment of the state, and the dense data."""
        terms = near.state(combined(stages, RODAS5P.dense))
        increment = column(h, terms) * terms[:, 0]
        if near.mass is None:
            return increment, Dense(terms, None)
        return near.state(shift) + increment, Dense(terms, near.state(shift))

    def _noise(self, solved: Solved, h: jax.Array) -> jax.Array:
        """Returns the stages' rounding noise, which no shorter step reduces in a stiff entry."""
        near, kept = solved.field, solved.kept
        size = jnp.abs(near.y + solved.shift)
        noise = times(jnp.abs(kept - identity_like(kept)), size)
        terms = None
        if size.shape[1] > 1:  # The solution's rounding error enters the slopes of its derivatives.
            terms = align_left(h, size).astype(size.dtype) * _coupled_terms(solved.jacobian, size)
        if near.mass is not None:
            others = 0 if terms is None else terms
            terms = jnp.where(near.is_constraint, _terms(solved.jacobian, size), others)
        if terms is not None:
            noise += GAMMA * times(jnp.abs(solved.inverse), terms)
        return _ROUNDINGS * self._options.field_eps * noise

    def _is_at_rest(
        self, solved: Solved, peak: jax.Array, noise: jax.Array, t: jax.Array
    ) -> jax.Array:
        """Whether every slope is 0 up to rounding, and the state would hold for another time `t`.

        A tolerance on the slopes would mistake a slow process for a steady state. Over a long step
        the rounding errors of fast processes average out, so the step's mean slope must be smaller
        still.

        An entry that decays to 0 never has a slope within its own rounding error. It counts as 0
        once it is far below its peak and the step is long enough to take it to its limit.
        """
        near, jacobian, options = solved.field, solved.jacobian, self._options
        size, rounding = jnp.abs(near.y + solved.shift), 2 * _ROUNDINGS * options.field_eps
        time = align_left(t, size).astype(size.dtype)
        has_decayed = (_diagonal(jacobian.own) <= 0) & (jnp.abs(_diagonal(solved.kept)) < 0.01)
        is_zero = has_decayed & (size <= max(rounding, 1e-4 * options.rtol) * peak)
        terms = _terms(jacobian, jnp.where(is_zero, 2, rounding) * size)
        balanced = jnp.abs(jacobian.slope) + time * jnp.abs(jacobian.of_time) <= terms
        drift = jnp.abs(solved.stages.combine(RODAS5P.dense[0]))
        stays = (time * drift <= 100 * options.rtol * size + noise) & (64 * drift <= terms)
        return (balanced & (is_zero | near.is_constraint | stays)).all((1, 2)) & (t > 0)


def _diagonal(matrix: jax.Array) -> jax.Array:
    return jnp.diagonal(matrix, 0, 1, 2)[:, None]


def peak_with(peak: jax.Array | None, y: jax.Array) -> jax.Array | None:
    """Updates the peaks to include `y`. Real and imaginary parts have separate peaks."""
    if peak is None:
        return None
    y = lax.stop_gradient(y)
    if jnp.iscomplexobj(y):
        return lax.complex(peak_with(peak.real, y.real), peak_with(peak.imag, y.imag))  # type: ignore[arg-type]
    return jnp.maximum(peak, jnp.abs(y))


def _terms(jacobian: Jacobian, sizes: jax.Array) -> jax.Array:
    """Returns a bound on the change in each slope if the entries move by their `sizes`."""
    terms = times(jnp.abs(jacobian.own), sizes)
    return terms if sizes.shape[1] == 1 else terms + _coupled_terms(jacobian, sizes)


def _coupled_terms(jacobian: Jacobian, sizes: jax.Array) -> jax.Array:
    """Returns the part of `_terms` that is due to the first block's effect on the others."""
    terms = times(jnp.abs(jacobian.coupling), sizes[:, :1]).reshape(sizes[:, 1:].shape)
    return jnp.pad(terms, [(0, 0), (1, 0), (0, 0)])
