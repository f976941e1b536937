"""The Adams method with variable steps, which evaluates the field once a step.

A polynomial through the last three slopes predicts the end of a step (Adams-Bashforth). The field
is evaluated there, and the polynomial through all four slopes corrects the prediction
(Adams-Moulton). That is the PEC mode; see Hairer, Norsett and Wanner, Solving ODEs I, III.1 and
III.5. The first two steps have fewer slopes behind them, and so lower orders.

Steps hand on the polynomial and not the slopes, as in Nordsieck's form. Its cotangent keeps its
meaning if the earlier steps come out differently when the gradient recomputes them.

A polynomial is a list of coefficients, lowest first, in the share of the step that has passed. A
segment's `k` holds the three of the predictor, and then the new slope.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._jax.arrays import column
from .base import Field, FieldVjp, Interpolant, Method, Segment, StepResult, StepStart

Polynomial = list[jax.Array]


class Past(NamedTuple):
    """What a step leaves to the next, beside its slope."""

    terms: jax.Array  # The polynomial's higher coefficients, in shares of the last step.
    ages: jax.Array  # How long ago the two older slopes were taken. Infinite until there are any.


class PastCotangent(NamedTuple):
    k: jax.Array  # Of the polynomial that a step was given.
    h: jax.Array  # The length of that step, which is the polynomial's unit.


class PredictorCorrector(Method):
    order, stages, fsal, evals = 4, 4, True, 1
    error_weight = 9 / 8

    def blank_past(self, y: jax.Array, t: jax.Array) -> Past:
        never = jnp.full_like(t, jnp.inf)
        return Past(jnp.stack([jnp.zeros_like(y)] * 2, 1), jnp.stack([never] * 2, 1))

    def step(self, field: Field, start: StepStart, t: jax.Array, h: jax.Array) -> StepResult:
        y, residue, slope, past = start
        assert slope is not None
        # All steps stretch alike when the last time moves, so their ratios have no derivative.
        length = lax.stop_gradient(h)
        ages = past.ages + length[:, None]
        nodes = _ratio(length[:, None], ages)
        given = [slope, *jnp.unstack(past.terms, axis=1)]
        predictor = _rescaled(given, _ratio(length, past.ages[:, 0]))
        predicted = column(h, y) * _mean(predictor)
        new_slope = field(y + predicted, t + h)
        segment = Segment(t, h, y, jnp.stack([*predictor, new_slope], 1), nodes)
        correction = column(h, y) * _mean(_correction(segment, older=2))
        # Kahan's compensated sum, so that increments below the rounding of y still add up.
        increment = predicted + correction + residue
        end = y + increment
        return StepResult(
            y=end,
            residue=increment - (end - y),
            error=correction,
            slope=new_slope,
            k=segment.k,
            past=Past(jnp.stack(_handed_on(segment)[1:], 1), jnp.stack([length, ages[:, 0]], 1)),
            nodes=nodes,
        )

    def interpolant(self, segment: Segment) -> Interpolant:
        mean = [c / (i + 1) for i, c in enumerate(_corrected(segment, older=2))]
        terms = [(-1) ** i * c for i, c in enumerate(_about_the_end(mean))]
        return Interpolant(segment.t, segment.h, segment.y, terms[::-1])

    def pull_back(
        self,
        field_vjp: FieldVjp,
        segment: Segment,
        end_bar: jax.Array,
        bar: Segment,
        total: Any,
        interpolated: Any,
    ) -> tuple[Segment, Any]:
        def end(s: Segment) -> jax.Array:
            return s.y + column(s.h, s.y) * _mean(_corrected(s, older=2))

        def prediction(s: Segment) -> tuple[jax.Array, jax.Array]:
            return s.y + column(s.h, s.y) * _mean(_predictor(s)), s.t + s.h

        (through_end,) = jax.vjp(end, segment)[1](end_bar)
        point, prediction_vjp = jax.vjp(prediction, segment)
        share, y_bar, t_bar = field_vjp(*point, (through_end.k + bar.k)[:, -1])
        (through_field,) = prediction_vjp((y_bar, t_bar))
        parts = zip(bar, through_end, through_field, strict=True)
        whole = Segment(*(None if a is None else a + b + c for a, b, c in parts))
        return whole, jax.tree.map(lambda sum_, x: sum_ + x.astype(sum_.dtype), total, share)


def pull_back_past(segment: Segment, later: PastCotangent) -> jax.Array:
    """The cotangent that the next step gives to `segment.k`."""

    def predictor_of_next(k: jax.Array) -> jax.Array:
        growth = lax.stop_gradient(_ratio(later.h, segment.h))
        return jnp.stack(_rescaled(_handed_on(segment._replace(k=k)), growth), 1)

    return jax.vjp(predictor_of_next, segment.k)[1](later.k)[0]


def _predictor(segment: Segment) -> Polynomial:
    return list(jnp.unstack(segment.k, axis=1)[:-1])


def _correction(segment: Segment, older: int) -> Polynomial:
    """Bends the predictor to the new slope. It is 0 at the start, and at so many `older` slopes."""
    *predictor, slope = jnp.unstack(segment.k, axis=1)
    zero = jnp.zeros_like(slope)
    terms = [zero, slope - sum(predictor)]
    for node in jnp.unstack(segment.nodes, axis=1)[:older]:
        r = column(node, slope)  # Each factor is 1 - r + r s, which is 1 at the step's end.
        terms = [(1 - r) * a + r * b for a, b in zip([*terms, zero], [zero, *terms], strict=True)]
    return terms


def _corrected(segment: Segment, older: int) -> Polynomial:
    predictor, correction = _predictor(segment), _correction(segment, older)
    return [p + c for p, c in zip(predictor, correction, strict=False)] + correction[3:]


def _handed_on(segment: Segment) -> Polynomial:
    """Through the newest three slopes, from the step's end on."""
    return _about_the_end(_corrected(segment, older=1))


def _about_the_end(terms: Polynomial) -> Polynomial:
    """The same polynomial in `s - 1`."""
    indices = range(len(terms))
    return [sum((math.comb(j, i) * terms[j] for j in indices[i + 1 :]), terms[i]) for i in indices]


def _rescaled(terms: Polynomial, growth: jax.Array) -> Polynomial:
    return [column(growth, c) ** i * c for i, c in enumerate(terms)]


def _mean(terms: Polynomial) -> jax.Array:
    """Over the step."""
    return sum((c / (i + 1) for i, c in enumerate(terms) if i), terms[0])


def _ratio(a: jax.Array, b: jax.Array) -> jax.Array:
    """Of two lengths of time. A solve whose times are all equal takes a step of length 0."""
    return a / jnp.where(b == 0, 1, b)
