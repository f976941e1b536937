"""Explicit Runge-Kutta methods, for any Butcher tableau."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._jax.arrays import column
from .._jax.cpu import computed_once
from .base import Field, FieldVjp, Interpolant, Method, Segment, StepResult, StepStart
from .stages import Looped, Stages, Unrolled
from .tableaux import Tableau

_MANY_LANES = 32


class _Backward(NamedTuple):
    inputs_bar: Stages  # For each later stage, the cotangent of the state that it was given.
    t_bar: Any
    h_bar: Any
    total: Any


class ExplicitRungeKutta(Method):
    """Stages run in a loop, so that the field is compiled once and not once each.

    With `unroll`, many lanes do without that loop, which can cost more than a light field does.
    """

    def __init__(self, tableau: Tableau, unroll: bool = False):
        self.tableau, self.unroll = tableau, unroll
        self.order, self.stages, self.fsal = tableau.order, len(tableau.b), tableau.fsal
        self.evals = self.stages - self.fsal
        self.error_weight = float(abs(tableau.error).max(initial=0))

    def step(self, field: Field, start: StepStart, t: jax.Array, h: jax.Array) -> StepResult:
        y, residue, slope, _ = start

        def evaluate(i: Any, k: Stages) -> Stages:
            return k.set(i, field(*self._stage_input(i, Segment(t, h, y, k))))

        first = jnp.zeros_like(y) if slope is None else slope
        k = self._stages(jnp.pad(first[:, None], [(0, 0), (0, self.stages - 1), (0, 0)]))
        k = k.loop(range(0 if slope is None else 1, self.stages), evaluate, k)
        weights, error_weights = self.tableau.b, self.tableau.error
        # Kahan's compensated sum, so that increments below the rounding of y still add up.
        increment = k.kept(column(h, y) * k.combine(weights) + residue)
        end = y + increment
        return StepResult(
            y=end,
            residue=increment - (end - y),
            error=k.kept(column(h, y) * k.combine(error_weights)) if error_weights.size else None,
            slope=k.get(self.stages - 1) if self.fsal else None,
            k=k.stacked(),
        )

    def interpolant(self, segment: Segment) -> Interpolant:
        # The weights sum to 1 but are large and of both signs. Applied to differences from the
        # first stage, they lose fewer digits to cancellation.
        first, *others = jnp.unstack(segment.k, axis=1)
        differences = [stage - first for stage in others]
        constant, *terms = (
            sum((float(w) * x for w, x in zip(row[1:], differences, strict=True) if w), 0 * first)
            for row in self.tableau.dense
        )
        return Interpolant(segment.t, segment.h, segment.y, [*terms[::-1], first + constant])

    def pull_back(
        self,
        field_vjp: FieldVjp,
        segment: Segment,
        end_bar: jax.Array,
        bar: Segment,
        total: Any,
        interpolated: Any,
    ) -> tuple[Segment, Any]:
        segment = segment._replace(k=self._stages(segment.k))
        tableau, (t, h, y, k, _) = self.tableau, segment
        dense_bar = None if bar.k is None else self._stages(bar.k)

        def reverse(i: Any, carry: _Backward) -> _Backward:
            inputs_bar, t_bar, h_bar, total = carry
            # Stage i enters the step's end and later stages' inputs as h * k[i].
            increment_bar = k.row(tableau.b, i, y.dtype) * end_bar
            increment_bar += inputs_bar.combine(k.row(tableau.a.T, i, y.dtype))
            k_bar = column(h, y) * increment_bar + (0 if dense_bar is None else dense_bar.get(i))
            point, time = self._stage_input(i, segment)
            share, input_bar, time_bar = field_vjp(computed_once(point), time, computed_once(k_bar))
            if t_bar is not None:
                through_increment = (increment_bar * k.get(i)).real.sum(1).astype(t.dtype)
                t_bar += time_bar
                h_bar += k.row(tableau.c, i, t.dtype) * time_bar + through_increment
            total = jax.tree.map(lambda sum_, x: sum_ + x.astype(sum_.dtype), total, share)
            return _Backward(inputs_bar.set(i, input_bar), t_bar, h_bar, total)

        # An FSAL stage has no weight in the step's end, and the next step differentiates it as its
        # own first stage. So only dense output gives it a cotangent here.
        last = self.stages - (2 if self.fsal and bar.k is None else 1)
        idle = jnp.where(interpolated, 0, 1) if self.fsal and bar.k is not None else 0
        start = _Backward(jax.tree.map(jnp.zeros_like, k), bar.t, bar.h, total)
        done = k.loop(range(last, -1, -1), reverse, start, idle)
        y_bar = end_bar + bar.y + done.inputs_bar.total()
        return Segment(done.t_bar, done.h_bar, y_bar, None), done.total

    def _stages(self, k: jax.Array) -> Stages:
        unrolled = self.unroll and len(k) >= _MANY_LANES
        return Unrolled(list(jnp.unstack(k, axis=1))) if unrolled else Looped(k)

    def _stage_input(self, i: Any, segment: Segment) -> tuple[jax.Array, jax.Array]:
        """The state and time at which stage `i` evaluates the field."""
        t, h, y, k, _ = segment
        y = y + column(h, y) * k.combine(k.row(self.tableau.a, i, y.dtype))
        return y, computed_once(t + k.row(self.tableau.c, i, t.dtype) * h)
