"""Explicit steps, and Rosenbrock steps in each lane for as long as that lane is stiff.

The last two stages of the explicit method lie at the same time, so their difference estimates the
fastest rate of the field at no cost (Hairer and Wanner, Solving ODEs II, IV.2). A step is
*stability-limited* if that rate puts it near the stability limit, or is far above the rate of the
solution itself. A lane changes to implicit steps once its stability-limited steps have cost as much
as a few implicit steps would. It changes back once the implicit steps are too short to be worth
their cost, and have used up what the latest long ones saved. So a small state stays implicit
through the transient after a dose. Each change back doubles the evidence that the next one needs.

The dense data are always explicit stages. For an implicit step they are the slopes of its quartic
interpolant at the explicit nodes, from which the explicit interpolant rebuilds the same quartic.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._inputs.options import Options
from .._jax.arrays import column, row_maxima, select, zero_unless
from .._jax.manual_axes import only_when
from .._jax.stages import Looped
from .base import (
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
)
from .rodas5p import slope_weights
from .rosenbrock import Dense, Memory, Rosenbrock, peak_with
from .rosenbrock_stages import combined
from .runge_kutta import ExplicitRungeKutta

_NEAR_LIMIT = 2.0  # The step size times the fastest rate. The stability limit is about 3.4.
_FAR_ABOVE = 10.0  # The ratio of the fastest rate to the rate of the solution.
_TRIAL = 6  # With no savings left, a lane changes back after this many steps that do not pay off.
_MAX_SAVINGS = 64  # What earlier implicit steps may have saved for later ones, in explicit steps.

# The maximum size of an array for the Jacobians of all lanes. Beyond it, all steps are explicit.
_JACOBIAN_ENTRIES = 2**24


class _Memory(NamedTuple):
    explicit: Any
    is_stiff: jax.Array
    evidence: jax.Array  # For the other method, in steps. Savings can make it negative.
    patience: jax.Array  # The evidence that an explicit lane needs in order to change.
    reach: jax.Array  # The last explicit step size times the fastest rate.
    peak: jax.Array | None  # As in the implicit method.


class _Saved(NamedTuple):
    stages: jax.Array
    is_stiff: jax.Array


class Switching(Method):
    """`widest` is the number of entries in the largest array of the field."""

    differentiates_memory = False

    def __init__(self, explicit: ExplicitRungeKutta, options: Options, widest: int):
        self._explicit, self._implicit, self._options = explicit, Rosenbrock(options), options
        more = self._implicit.traits.evals - explicit.traits.evals
        size = options.moving_size
        self.traits = explicit.traits._replace(
            implicit=True,
            implicit_evals=more,
            max_implicit_lanes=_JACOBIAN_ENTRIES // (size * widest),
        )
        # The approximate cost of an implicit step, in explicit steps: the stages, the Jacobian and
        # its inverse.
        self._cost = 1.5 + size / 6 + (size / 100) ** 3
        self._patience = round(4 * self._cost)
        self._max_credit = int(_MAX_SAVINGS / (self._cost - 1))  # In short implicit steps.

    def start(self, field: Field, y: jax.Array, t: jax.Array) -> Start:
        explicit, slope, _ = self._explicit.start(field, y, t)
        zero, peak = jnp.zeros_like(t, jnp.int32), self._implicit.blank_memory(y, t).peak
        return Start(_Memory(explicit, zero > 0, zero, zero + self._patience, 0 * t, peak), slope)

    def restart(self, field: Field, y: jax.Array, memory: _Memory, t: jax.Array) -> _Memory:
        return memory._replace(explicit=self._explicit.restart(field, y, memory.explicit, t))

    def step(
        self, field: Field, y: jax.Array, memory: _Memory, t: jax.Array, h: jax.Array
    ) -> StepResult:
        is_stiff, peak = memory.is_stiff, peak_with(memory.peak, y)
        explicitly = partial(self._explicit.step, field, y, memory.explicit, t)
        if len(y) > self.traits.max_implicit_lanes:
            result = explicitly(h)
            return result._replace(memory=memory._replace(explicit=result.memory))
        result = explicitly(zero_unless(~is_stiff, h), unused=is_stiff.all())
        assert result.estimate is not None
        estimate, no = result.estimate._replace(order=None), jnp.zeros_like(is_stiff)
        implicit = Implicit(is_stiff, jnp.zeros_like(h), None if peak is None else no, None)
        result = result._replace(estimate=estimate._replace(implicit=implicit))
        limited, reach = self._is_stability_limited(*lax.stop_gradient((y, result.dense, h)))
        reach = jnp.where(is_stiff, memory.reach, jnp.fmin(reach.astype(h.dtype), _NEAR_LIMIT))

        def implicitly(at: Segment, others: tuple[StepResult, jax.Array]) -> Any:
            given = Memory(memory.explicit.residue, peak)
            end, own, dense, estimate = self._implicit.step(field, at.y, given, at.t, at.h)
            assert estimate is not None and estimate.implicit is not None
            slope = None if memory.explicit.slope is None else estimate.slopes[1]
            explicit = memory.explicit._replace(residue=own.residue, slope=slope)
            result = StepResult(end, explicit, self._stages(dense), estimate._replace(order=None))
            # The cost of a large Jacobian is uncertain, so a step that replaces 8 always pays off.
            saved = h * estimate.implicit.fastest_rate / reach - min(self._cost, 8)
            credit = jnp.ceil(jnp.fmin(jnp.fmax(saved, 0), _MAX_SAVINGS) / (self._cost - 1))
            return select(is_stiff, (result, credit.astype(jnp.int32)), others)

        at = Segment(t, zero_unless(is_stiff, h), y, None)
        result, votes = only_when(is_stiff.any(), implicitly, at, (result, limited.astype("int32")))
        assert result.estimate is not None
        memory = memory._replace(explicit=result.memory, reach=reach, peak=peak)
        memory = self._decide(memory, votes)
        estimate = result.estimate._replace(order=self.traits.order)
        return result._replace(memory=memory, estimate=estimate)

    def _stages(self, dense: Dense) -> jax.Array:
        """Returns the explicit stages that represent an implicit step."""
        nodes = self._explicit.tableau.c
        return combined(Looped(dense.terms), np.array([slope_weights(node) for node in nodes]))

    def _is_stability_limited(
        self, y: jax.Array, stages: jax.Array, h: jax.Array
    ) -> tuple[Any, Any]:
        """Returns whether an explicit step was stability-limited, and its `reach`.

        Each entry is measured relative to its size. A state that has stopped counts as limited too,
        since only an implicit step can detect a steady state.
        """
        a, k = self._explicit.tableau.a, jnp.unstack(stages, axis=1)
        apart = sum(w * x for w, x in zip((a[-1] - a[-2]).tolist(), k, strict=True) if w)
        length, precision = column(h, y.real), jnp.finfo(y.dtype)
        sizes = jnp.abs(y) + length * jnp.abs(k[0]) + float(precision.tiny)
        changes = k[-1] - k[-2], apart, k[-1] - k[0], k[-1]
        response, distance, slope_change, speed = row_maxima(
            [length * jnp.abs(x) / sizes for x in changes]
        )
        reach = response / (distance + self._options.field_eps)
        limited = (reach > _NEAR_LIMIT) | (reach > _NEAR_LIMIT / 10) & (
            reach * speed > _FAR_ABOVE * slope_change
        )
        return limited | (speed <= float(precision.eps)), jnp.maximum(reach, _NEAR_LIMIT / 10)

    def _decide(self, memory: _Memory, votes: jax.Array) -> _Memory:
        """`votes` is how strongly the last step favoured implicit steps, or 0 if it did not."""
        is_stiff, suits_implicit = memory.is_stiff, votes > 0
        change = jnp.where(suits_implicit == is_stiff, -jnp.maximum(votes, 1), 1)
        evidence = jnp.maximum(
            memory.evidence + change, -self._max_credit * is_stiff.astype("int32")
        )
        changes = evidence >= jnp.where(is_stiff, _TRIAL, memory.patience)
        patience = jnp.where(is_stiff & suits_implicit, self._patience // 2, memory.patience)
        return memory._replace(
            is_stiff=is_stiff ^ changes,
            evidence=zero_unless(~changes, evidence),
            patience=jnp.where(is_stiff & changes, 2 * jnp.minimum(patience, 2**20), patience),
        )

    def interpolant(self, segment: Segment) -> Interpolant:
        return self._explicit.interpolant(segment)

    def save(self, memory: _Memory, dense: jax.Array) -> _Saved:
        return _Saved(dense, memory.is_stiff)

    def blank_saved(self, y: jax.Array, t: jax.Array) -> _Saved:
        return _Saved(self._explicit.blank_saved(y, t), jnp.zeros_like(t, bool))

    def linearize(self, field_vjp: FieldVjp, saved: Segment) -> tuple[jax.Array, PullBack]:
        stages, is_stiff = saved.data
        if len(stages) > self.traits.max_implicit_lanes:
            return self._explicit.linearize(field_vjp, saved._replace(data=stages))
        return stages, partial(self._pull_back, field_vjp, saved._replace(data=stages), is_stiff)

    def _pull_back(
        self,
        field_vjp: FieldVjp,
        saved: Segment,
        is_stiff: jax.Array,
        bar: StepCotangent,
        total: Any,
    ) -> tuple[Segment, Any]:
        """In the other method's lanes, each method sees a step of length 0 and a zero cotangent."""

        def restricted(lanes: jax.Array) -> tuple[jax.Array, jax.Array, Any]:
            parts = saved.h, bar.y, bar.segment.data
            return jax.tree.map(partial(zero_unless, lanes), parts)

        def implicitly(at: Segment, so_far: tuple[Segment, Any]) -> tuple[Segment, Any]:
            (start_bar, total), (_, y_bar, stages_bar) = so_far, restricted(is_stiff)
            dense, pull_back = self._implicit.linearize(field_vjp, at)
            if stages_bar is not None:
                start_bar = start_bar._replace(data=jax.vjp(self._stages, dense)[1](stages_bar)[0])
            own, total = pull_back(bar._replace(y=y_bar, segment=start_bar), total)
            return select(is_stiff, own, so_far[0]), total

        h, y_bar, stages_bar = restricted(~is_stiff)
        unused = (is_stiff | ~field_vjp.needed).all()
        _, pull_back = self._explicit.linearize(field_vjp, saved._replace(h=h), unused)
        explicit_bar = bar._replace(y=y_bar, segment=bar.segment._replace(data=stages_bar))
        at = saved._replace(h=zero_unless(is_stiff, saved.h), data=None)
        return only_when(is_stiff.any(), implicitly, at, pull_back(explicit_bar, total))
