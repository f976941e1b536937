"""Explicit Runge-Kutta methods, for any Butcher tableau. Their dense data are their stages."""

import itertools
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax import cpu
from .._jax.arrays import buffer_of, column
from .._jax.stages import Stages, stages_of
from .base import (
    Estimate,
    Field,
    FieldVjp,
    Interpolant,
    Method,
    PullBack,
    Segment,
    Start,
    StepCotangent,
    StepResult,
    Traits,
    compensated_sum,
)
from .tableaux import Tableau


class _Memory(NamedTuple):
    residue: jax.Array  # The compensation term: what rounding has left out of the state.
    slope: jax.Array | None  # The field at the end of the last step, if it is reused (FSAL).


class _Backward(NamedTuple):
    inputs_bar: Stages  # For each later stage, the cotangent of its input state.
    t_bar: Any
    h_bar: Any
    total: Any


def _jump_ratio(tableau: Tableau) -> float:
    """Returns the largest ratio of error to estimate if the slope jumps between any two stages."""
    ratios = []
    for earlier, later in itertools.pairwise(np.unique(tableau.c)):
        before = tableau.c <= earlier
        error = max(abs(tableau.b[before].sum() - jump) for jump in (earlier, later))
        ratios.append(error / max(abs(tableau.error[before].sum()), error / 1000))
    return float(max(ratios))


def traits_of(tableau: Tableau) -> Traits:
    """Returns the traits of a method that evaluates every stage."""
    ratio = 1.0 if tableau.error.size == 0 else _jump_ratio(tableau)
    drift = 4 if tableau.order < 5 else 1  # A low order accumulates many more local errors.
    return Traits(
        order=tableau.order,
        evals=len(tableau.b),
        restart_evals=0,
        error_weight=float(abs(tableau.error).max(initial=0)),
        weight=float(abs(tableau.b).max()),
        jump_ratio=ratio,
        kink_ratio=ratio,
        drift=drift,
        gradient_drift=drift**2,
    )


def _skipping(unused: Any, count: int, idle: Any) -> Any:
    """Returns how many of `count` stages to skip: all if the step is `unused`, or else `idle`."""
    # On an accelerator, a stage costs less than the host synchronisation needed to skip it.
    return jnp.where(unused, count, idle) if unused is not False and cpu.is_target() else idle


def _weighted(k: Stages, weights: Any, total: Any) -> jax.Array:
    """Returns the sum of the stages times `weights`, which add up to `total`.

    The weights are large and of both signs. On the stages themselves, they would cause the same
    rounding error in every step, so they are applied to the differences from the first stage.
    """
    first = total * k.get(0)
    return first if len(weights) == 1 else first + k.differences().combine(weights[1:])


class ExplicitRungeKutta(Method):
    """Stages run in a loop, so that the field is compiled once rather than once per stage.

    Args:
        restarts: whether the solve may continue after a reset. Some lane may then need a new first
            stage after any step, so every step evaluates its own first stage.
        unroll: whether to unroll the loop for many lanes, where it can cost more than a cheap
            field.
    """

    def __init__(self, tableau: Tableau, restarts: bool = False, unroll: bool = False):
        self.tableau, self._stages = tableau, partial(stages_of, unroll=unroll)
        self._count, self._end_stage = len(tableau.b), tableau.end_stage
        self._reuses_slope = self._end_stage is not None and not restarts
        reused = int(self._reuses_slope)
        self.traits = traits_of(tableau)._replace(evals=self._count - reused, restart_evals=reused)

    def start(self, field: Field, y: jax.Array, t: jax.Array) -> Start:
        slope = None if self._end_stage is None else field(y, t)
        return Start(_Memory(jnp.zeros_like(y), slope if self._reuses_slope else None), slope)

    def restart(self, field: Field, y: jax.Array, memory: _Memory, t: jax.Array) -> _Memory:
        return _Memory(jnp.zeros_like(y), field(y, t) if self._reuses_slope else None)

    def step(
        self,
        field: Field,
        y: jax.Array,
        memory: _Memory,
        t: jax.Array,
        h: jax.Array,
        unused: Any = False,
    ) -> StepResult:
        """The scalar `unused` says that no lane needs the result, so the stages may be skipped."""

        def evaluate(i: Any, k: Stages) -> Stages:
            return k.set(i, field(*self._stage_input(i, Segment(t, h, y, k))))

        first = jnp.zeros_like(y) if memory.slope is None else memory.slope
        k = self._stages(jnp.pad(first[:, None], [(0, 0), (0, self._count - 1), (0, 0)]))
        indices = range(self._reuses_slope, self._count)
        k = k.loop(indices, evaluate, k, _skipping(unused, len(indices), 0))
        increment = column(h, y) * _weighted(k, self.tableau.b, 1) + memory.residue
        end, residue = compensated_sum(y, increment)
        if self._end_stage is None:
            return StepResult(end, _Memory(residue, None), k.stacked(), None)
        slope = k.get(self._end_stage)
        estimate = Estimate(
            column(h, y) * self.error_rate(k), self.tableau.order, (k.get(0), slope)
        )
        memory = _Memory(residue, slope if self._reuses_slope else None)
        return StepResult(end, memory, k.stacked(), estimate)

    def error_rate(self, k: Stages) -> jax.Array:
        """Returns the error estimate divided by the step size."""
        # The coefficients sum to 0, so on differences a constant slope has no rounding error.
        return k.differences().combine(self.tableau.error[1:])

    def interpolant(self, segment: Segment) -> Interpolant:
        # As in `_weighted`, the weights are applied to the differences from the first stage.
        first, *others = jnp.unstack(segment.data, axis=1)
        differences = [stage - first for stage in others]

        def product(matrix: np.ndarray, vectors: list[jax.Array]) -> list[jax.Array]:
            return [
                sum((w * x for w, x in zip(row, vectors, strict=True) if w), 0 * first)
                for row in matrix.tolist()
            ]

        rows = product(self.tableau.dense[:, 1:], differences)
        constant, *terms = rows if self.tableau.basis is None else product(self.tableau.basis, rows)
        return Interpolant(segment.t, segment.h, segment.y, [*terms[::-1], first + constant])

    # The gradient stores the stages, so it holds the field's activations for one stage at a time.
    # Each step differentiates its own first stage, even if it reused that stage from the previous
    # step.

    differentiates_memory = False

    def save(self, memory: _Memory, dense: jax.Array) -> jax.Array:
        return dense

    def blank_saved(self, y: jax.Array, t: jax.Array) -> jax.Array:
        return buffer_of(y, self._count)

    def linearize(
        self, field_vjp: FieldVjp, saved: Segment, unused: Any = False
    ) -> tuple[jax.Array, PullBack]:
        """The scalar `unused` says that all cotangents will be 0, so the stages may be skipped."""
        return saved.data, partial(self._pull_back, field_vjp, saved, unused)

    def _pull_back(
        self, field_vjp: FieldVjp, segment: Segment, unused: Any, bar: StepCotangent, total: Any
    ) -> tuple[Segment, Any]:
        segment = segment._replace(data=self._stages(segment.data))
        tableau, (t, h, y, k) = self.tableau, segment
        dense_bar = None if bar.segment.data is None else self._stages(bar.segment.data)

        def reverse(i: Any, carry: _Backward) -> _Backward:
            inputs_bar, t_bar, h_bar, total = carry
            # Stage i enters the step's end and later stages' inputs as h * k[i].
            increment_bar = k.row(tableau.b, i, y.dtype) * bar.y
            increment_bar += inputs_bar.combine(k.row(tableau.a.T, i, y.dtype))
            k_bar = column(h, y) * increment_bar + (0 if dense_bar is None else dense_bar.get(i))
            _, vjp = field_vjp(lambda field, at: field(*at), self._stage_input(i, segment))
            (input_bar, time_bar), total = vjp(k_bar, total)
            if t_bar is not None:
                through_increment = (increment_bar * k.get(i)).real.sum(1).astype(t.dtype)
                t_bar += time_bar
                h_bar += k.row(tableau.c, i, t.dtype) * time_bar + through_increment
            return _Backward(inputs_bar.set(i, input_bar), t_bar, h_bar, total)

        # Stages from the step's end on have no weight, so only dense output gives them cotangents.
        unweighted = 0 if self._end_stage is None else self._count - self._end_stage
        last = self._count - 1
        idle: Any = 0
        if dense_bar is None:
            last -= unweighted
        elif unweighted and bar.interpolated is not True:
            idle = jnp.where(bar.interpolated, 0, unweighted)
        start = _Backward(jax.tree.map(jnp.zeros_like, k), bar.segment.t, bar.segment.h, total)
        done = k.loop(range(last, -1, -1), reverse, start, _skipping(unused, last + 1, idle))
        y_bar = bar.y + bar.segment.y + done.inputs_bar.total()
        return Segment(done.t_bar, done.h_bar, y_bar, None), done.total

    def _stage_input(self, i: Any, segment: Segment) -> tuple[jax.Array, jax.Array]:
        """Returns the state and time at which stage `i` evaluates the field."""
        t, h, y, k = segment
        weights, node = (k.row(table, i, y.dtype) for table in (self.tableau.a, self.tableau.c))
        y = y + column(h, y) * _weighted(k, weights, node)
        return y, t + k.row(self.tableau.c, i, t.dtype) * h
