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
from .._jax.cpu import computed_once
from .base import Field, FieldVjp, Interpolant, Method, Segment, StepResult, StepStart

Polynomial = list[jax.Array]


class Past(NamedTuple):
    """What a step leaves to the next, beside its slope."""

    terms: Polynomial  # The polynomial's higher coefficients, in shares of the last step.
    ages: list[jax.Array]  # Of the two older slopes. Infinite until there are any.


class PredictorCorrector(Method):
    order, stages, fsal, evals = 4, 4, True, 1
    error_weight = 9 / 8

    def blank_past(self, y: jax.Array, t: jax.Array) -> Past:
        return Past([jnp.zeros_like(y)] * 2, [jnp.full_like(t, jnp.inf)] * 2)

    def step(self, field: Field, start: StepStart, t: jax.Array, h: jax.Array) -> StepResult:
        y, residue, slope, past = start
        assert slope is not None
        # All steps stretch alike when the last time moves, so their ratios have no derivative.
        length = lax.stop_gradient(h)
        ages = [age + length for age in past.ages]
        growth, *nodes = jnp.unstack(_ratio(length[None], jnp.stack([past.ages[0], *ages])))
        predictor = _rescaled([slope, *past.terms], growth)
        predicted = column(h, y) * _mean(predictor)
        new_slope = field(computed_once(y + predicted), computed_once(t + h))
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
            past=Past(_handed_on(segment)[1:], [length, ages[0]]),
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
        slope_bar = (through_end.k + bar.k)[:, -1]
        point, prediction_vjp = jax.vjp(prediction, segment)
        share, y_bar, t_bar = field_vjp(*map(computed_once, (*point, slope_bar)))
        (through_field,) = prediction_vjp((y_bar, t_bar))
        parts = zip(bar[:4], through_end, through_field, strict=False)
        whole = Segment(*(None if a is None else a + b + c for a, b, c in parts))
        return whole, jax.tree.map(lambda sum_, x: sum_ + x.astype(sum_.dtype), total, share)


def pull_back_past(segment: Segment, predictor_bar: jax.Array, h: jax.Array) -> jax.Array:
    """The cotangent of `segment.k` from that of the predictor of the next step, of length `h`."""

    def predictor_of_next(k: jax.Array) -> jax.Array:
        growth = lax.stop_gradient(_ratio(h, segment.h))
        return jnp.stack(_rescaled(_handed_on(segment._replace(k=k)), growth), 1)

    return jax.vjp(predictor_of_next, segment.k)[1](predictor_bar)[0]


def _predictor(segment: Segment) -> Polynomial:
    return list(jnp.unstack(segment.k, axis=1)[:-1])


def _correction(segment: Segment, older: int) -> Polynomial:
    """Bends the predictor to the new slope. It is 0 at the start, and at so many `older` slopes."""
    *predictor, slope = jnp.unstack(segment.k, axis=1)
    zero = jnp.zeros_like(slope)
    terms = [zero, slope - sum(predictor)]
    for node in segment.nodes[:older]:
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
