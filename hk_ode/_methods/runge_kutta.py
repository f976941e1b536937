"""Explicit Runge-Kutta methods, for any Butcher tableau.

Stages run in a loop, forwards and backwards, so that the field is compiled once and not once each.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.arrays import column, read, write
from .._jax.manual_axes import while_loop
from .base import Field, FieldVjp, Method, Segment, StepResult, StepStart
from .tableaux import Tableau


class _Forward(NamedTuple):
    stage: Any
    k: jax.Array


class _Backward(NamedTuple):
    stage: Any
    inputs_bar: jax.Array  # For each later stage, the cotangent of the state that it was given.
    t_bar: Any
    h_bar: Any
    total: Any


class ExplicitRungeKutta(Method):
    def __init__(self, tableau: Tableau):
        self.tableau = tableau
        self.order, self.stages, self.fsal = tableau.order, len(tableau.b), tableau.fsal

    def step(self, field: Field, start: StepStart, t: jax.Array, h: jax.Array) -> StepResult:
        y, residue, slope = start

        def evaluate(carry: _Forward) -> _Forward:
            i, k = carry
            return _Forward(i + 1, write(k, i, field(*self._stage_input(i, Segment(t, h, y, k)))))

        first = jnp.zeros_like(y) if slope is None else slope
        k = jnp.pad(first[:, None], [(0, 0), (0, self.stages - 1), (0, 0)])
        stages = _Forward(0 if slope is None else 1, k)
        k = while_loop(lambda carry: carry.stage < self.stages, evaluate, stages).k
        weights, error_weights = self.tableau.b, self.tableau.error
        # Kahan's compensated sum, so that increments below the rounding of y still add up.
        increment = column(h, k) * _combine(weights, k) + residue
        end = y + increment
        return StepResult(
            y=end,
            residue=increment - (end - y),
            error=column(h, k) * _combine(error_weights, k) if error_weights.size else None,
            slope=k[:, -1] if self.fsal else None,
            k=k,
        )

    def interpolant(self, segment: Segment) -> Callable[[jax.Array], jax.Array]:
        t, h, y, k = segment
        # The weights sum to 1 but are large and of both signs. Applied to differences from the
        # first stage, they lose fewer digits to cancellation.
        first, differences = k[:, :1], k - k[:, :1]
        terms = [_combine(weights, differences)[:, None] for weights in self.tableau.dense[::-1]]

        def states(times: jax.Array) -> jax.Array:
            elapsed = times - t[:, None]
            remaining = column(1 - elapsed / jnp.where(h == 0, 1, h)[:, None], y)
            mean = functools.reduce(lambda mean, term: mean * remaining + term, terms)
            return y[:, None] + column(elapsed, y) * (first + mean)

        return states

    def pull_back(
        self, field_vjp: FieldVjp, segment: Segment, end_bar: jax.Array, bar: Segment, total: Any
    ) -> tuple[Segment, Any]:
        tableau, (t, h, y, k) = self.tableau, segment

        def reverse(carry: _Backward) -> _Backward:
            i, inputs_bar, t_bar, h_bar, total = carry
            # Stage i enters the step's end and later stages' inputs as h * k[i].
            increment_bar = _row(tableau.b, i, y.dtype) * end_bar
            increment_bar += _combine(_row(tableau.a.T, i, y.dtype), inputs_bar)
            k_bar = column(h, y) * increment_bar + (0 if bar.k is None else read(bar.k, i))
            share, input_bar, time_bar = field_vjp(*self._stage_input(i, segment), k_bar)
            if t_bar is not None:
                through_increment = (increment_bar * read(k, i)).real.sum(1).astype(t.dtype)
                t_bar += time_bar
                h_bar += _row(tableau.c, i, t.dtype) * time_bar + through_increment
            total = jax.tree.map(lambda sum_, x: sum_ + x.astype(sum_.dtype), total, share)
            return _Backward(i - 1, write(inputs_bar, i, input_bar), t_bar, h_bar, total)

        # An FSAL stage has no weight in the step's end, and the next step differentiates it as its
        # own first stage. So only dense output gives it a cotangent here.
        last = self.stages - (2 if self.fsal and bar.k is None else 1)
        start = _Backward(last, jnp.zeros_like(k), bar.t, bar.h, total)
        done = while_loop(lambda carry: carry.stage >= 0, reverse, start)
        y_bar = end_bar + bar.y + done.inputs_bar.sum(1)
        return Segment(done.t_bar, done.h_bar, y_bar, None), done.total

    def _stage_input(self, i: jax.Array, segment: Segment) -> tuple[jax.Array, jax.Array]:
        """The state and time at which stage `i` evaluates the field."""
        t, h, y, k = segment
        y = y + column(h, y) * _combine(_row(self.tableau.a, i, y.dtype), k)
        return y, t + _row(self.tableau.c, i, t.dtype) * h


def _combine(weights: Any, k: jax.Array) -> jax.Array:
    """A weighted sum of stages. It is no matmul, which accelerators would round coarsely."""
    weights = jnp.asarray(weights, k.dtype)
    terms = [
        w * stage for w, stage in zip(jnp.unstack(weights), jnp.unstack(k, axis=1), strict=True)
    ]
    return sum(terms[1:], terms[0])


def _row(table: np.ndarray, i: jax.Array, dtype: Any) -> jax.Array:
    """`table[i]` for a traced `i`, as a `dtype`."""
    return read(jnp.asarray(table[None], dtype), i)[0]
