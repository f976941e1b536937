"""The Adams method with variable steps, which evaluates the field once per step.

A polynomial through the last three slopes predicts the end of a step (Adams-Bashforth). The field
is evaluated there, and the polynomial through all four slopes corrects the prediction
(Adams-Moulton). That is the PEC mode; see Hairer, Norsett and Wanner, Solving ODEs I, III.1 and
III.5. The first two steps after a start have fewer slopes behind them, and so lower orders.

Each step passes on the polynomial rather than the slopes, as in Nordsieck's form, and in a unit of
time that does not depend on the step sizes. So the polynomial's cotangent keeps its meaning if
earlier steps come out differently when the gradient recomputes them.

A polynomial is a list of coefficients, lowest degree first. Within a step, its variable is the
fraction of the step that has passed.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.arrays import column
from .._jax.cpu import computed_once
from .base import (
    Estimate,
    Field,
    Interpolant,
    Method,
    Segment,
    Start,
    StepResult,
    Traits,
    compensated_sum,
)

Polynomial = list[jax.Array]


class _Memory(NamedTuple):
    residue: jax.Array  # The compensation term: what rounding has left out of the state.
    slopes: (
        Polynomial  # The polynomial through the last three slopes, in time from now over `unit`.
    )
    unit: jax.Array  # The time since the solve began.
    ages: list[jax.Array]  # The ages of the two older slopes; infinite until they exist.


class _Dense(NamedTuple):
    predictor: Polynomial
    slope: jax.Array  # At the step's end.
    nodes: list[jax.Array]  # For each older slope, the step size divided by its age at the end.


class PredictorCorrector(Method):
    traits = Traits(order=4, evals=1, restart_evals=1, error_weight=9 / 8, multistep=True)

    def start(self, field: Field, y: jax.Array, t: jax.Array) -> Start:
        slope, zero, never = field(y, t), jnp.zeros_like(y), jnp.full_like(t, jnp.inf)
        return Start(_Memory(zero, [slope, zero, zero], never, [never] * 2), slope)

    def step(
        self, field: Field, y: jax.Array, memory: _Memory, t: jax.Array, h: jax.Array
    ) -> StepResult:
        # When times move, all steps since a start scale alike, so their ratios have no derivative.
        length, unit, old_unit, old_ages = lax.stop_gradient((h, t + h, memory.unit, memory.ages))
        ages = [age + length for age in old_ages]
        growth, to_unit, *nodes = _ratios([length, unit, length, length], [old_unit, length, *ages])
        predictor = _rescaled(memory.slopes, growth)
        predicted = column(h, y) * _mean(predictor)
        slope = field(y + predicted, t + h)
        dense = _Dense(predictor, slope, nodes)
        correction = computed_once(column(h, y) * _mean(_correction(dense, older=2)))
        end, residue = compensated_sum(y, predicted + correction + memory.residue)

        _, *higher = _rescaled(_about_the_end(_corrected(dense, older=1)), to_unit)
        order = 2 + sum(jnp.isfinite(age).astype(h.dtype) for age in ages)
        estimate = Estimate(correction, order, (predictor[0], slope))
        # A step of length 0 keeps only its own slope, as a start does.
        ages = [jnp.where(length == 0, jnp.inf, age) for age in (length, ages[0])]
        memory = _Memory(residue, [slope, *higher], unit, ages)
        return StepResult(end, memory, dense, estimate)

    def interpolant(self, segment: Segment) -> Interpolant:
        mean = [c / (i + 1) for i, c in enumerate(_corrected(segment.data, older=2))]
        terms = [(-1) ** i * c for i, c in enumerate(_about_the_end(mean))]
        return Interpolant(segment.t, segment.h, segment.y, terms[::-1])


def _correction(dense: _Dense, older: int) -> Polynomial:
    """Returns the polynomial that corrects the predictor to the new slope.

    It is 0 at the start of the step, and at the times of that many `older` slopes.
    """
    zero = jnp.zeros_like(dense.slope)
    terms = [zero, dense.slope - sum(dense.predictor)]
    for node in dense.nodes[:older]:
        r = column(node, zero)  # Each factor is 1 - r + r s, which is 1 at the step's end.
        terms = [(1 - r) * a + r * b for a, b in zip([*terms, zero], [zero, *terms], strict=True)]
    return terms


def _corrected(dense: _Dense, older: int) -> Polynomial:
    correction = _correction(dense, older)
    return [p + c for p, c in zip(dense.predictor, correction, strict=False)] + correction[3:]


def _about_the_end(terms: Polynomial) -> Polynomial:
    """Returns the same polynomial in `s - 1`."""
    indices = range(len(terms))
    return [sum((math.comb(j, i) * terms[j] for j in indices[i + 1 :]), terms[i]) for i in indices]


def _rescaled(terms: Polynomial, growth: jax.Array) -> Polynomial:
    return [column(growth, c) ** i * c for i, c in enumerate(terms)]


def _mean(terms: Polynomial) -> jax.Array:
    """Returns the mean of the polynomial over the step."""
    return sum((c / (i + 1) for i, c in enumerate(terms) if i), terms[0])


def _ratios(a: list[jax.Array], b: list[jax.Array]) -> tuple[jax.Array, ...]:
    """Returns the ratios of durations, or 0 where a step of length 0 leaves a ratio undefined."""
    divisors = jnp.stack(b)
    return jnp.unstack(jnp.stack(a) / jnp.where(divisors == 0, jnp.inf, divisors))
