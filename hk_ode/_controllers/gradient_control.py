"""One directional derivative of the solution, carried beside it so that its error is controlled.

Steps that suit a solution need not suit its gradient: `y' = 1 + a cos 40t` at `a = 0` is solved
exactly in one step, whose derivative with respect to `a` is far off. So a differentiated solve also
integrates the variational equation `v' = (df/dy) v + (df/dp) dp`, for a random direction
`(v(0), dp)` in the first state and all that is differentiated. It mixes every entry of the
gradient, so a step that spoils one of them shows in the error of `v`. It only chooses steps.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._inputs.options import Norm, Options
from .._jax.graph import Graph, types
from .._jax.shapes import known_or_large
from .._jax.trees import Mask, merge, only
from .._methods.base import (
    Field,
    FieldVjp,
    Interpolant,
    Method,
    PullBack,
    Segment,
    Start,
    StepResult,
)
from .._tracing.functions import Arrays, Function, Functions
from .._tracing.inspection import differentiates_a_kink, equations
from .._tracing.lanes import Lanes
from .sketch import SketchedProducts, random_entries

# The solution itself shows most of what a parameter governs, unless that is near 0. So such
# parameters get more weight in the direction, lest the others drown them out.
_NEAR_ZERO, _WEIGHT_NEAR_ZERO = 1e-5, 4.0

# How many tolerances `v` may be off in a step, if the field has kinks. The slope of `v` jumps at
# each, so its error falls only as fast as the step does.
_SLACK_AT_KINKS = 100.0

# The gradient of a shared parameter sums over all entries, so their root mean square is held to the
# tolerance. The worst entry of a random direction says less, and may be off by so many.
_ABSOLUTE_SLACK, _RELATIVE_SLACK = 3.0, (1 / 16, 32.0)
_LARGE_STATE = 12.0  # In units of atol / rtol.

# The errors of steps add up, and faster in a gradient. So past this many, the tolerance shrinks.
_LONG_SOLVE, _MOST_TIGHTENING = 100, 4

# An oscillation that the steps do not resolve at all shows in an error estimate only in proportion
# to the estimate's weights. Where the largest is below this, as Dopri5's is, they are scaled up.
_LEAST_ERROR_WEIGHT = 0.125

_DISTURBANCE = 0.3  # Of `v` in each step, in tolerances.

Pushforward = Callable[[Callable[..., jax.Array], tuple, tuple], tuple[jax.Array, jax.Array]]


class _Memory(NamedTuple):
    v: jax.Array
    inner: Any  # The wrapped method's, for the state `[y, v]`.
    steps: jax.Array  # How many were accepted.


class GradientControl(Method):
    """Runs `method` on `[y, v]`, and shows the loop only `y` and the error of `v`.

    Args:
        perturbed_y0: whether the solve is differentiated with respect to its first state.
        perturbed: the same for each constant.
    """

    def __init__(
        self,
        method: Method,
        functions: Functions,
        options: Options,
        norm: Norm,
        perturbed_y0: bool,
        perturbed: Mask,
    ):
        self._method, self._norm, self._perturbed_y0 = method, norm, perturbed_y0
        self.traits, self.differentiates_memory = method.traits, method.differentiates_memory
        self._gain = max(1.0, _LEAST_ERROR_WEIGHT / method.traits.error_weight)
        self._original, self._options = functions, options
        self._perturbed = functions.perturbed_by(perturbed)
        self._least_rtol = 8 * float(jnp.finfo(options.dtype).eps)
        self._rtol = max(options.rtol, self._least_rtol)

        graph, self._captured = self._trace(jax.jvp)
        self._has_kinks = differentiates_a_kink(graph, graph.inputs[-2])
        self._noise = 0.0  # In `v`, as a fraction of `y`.
        # JAX stands `custom_lin` in for the forward derivative that a `custom_vjp` lacks.
        if any(eqn.primitive is core.primitives.custom_lin_p for eqn in equations(graph)):
            graph, self._captured = self._trace(self._differences)
            self._noise = options.field_eps
        self._extended = Functions({"field": Function(graph, *graph.split(graph.inputs[-2:]))})

    def field(self, functions: Functions, lanes: Lanes, invariants: Arrays) -> Field:
        """The field of `[y, v]`, whose constants include the invariants of the original."""
        lanes = lanes.over_invariants(functions, len(self._captured))
        invariants = lanes.precompute(self._extended, (*self._captured, *invariants))
        return self._method.field(self._extended, lanes, invariants)

    def start(self, field: Field, y: jax.Array, t: jax.Array) -> Start:
        v = self._first_v(y, self._perturbed_y0)
        inner, slope = self._method.start(field, jnp.concatenate([y, v], 1), t)
        return Start(_Memory(v, inner, jnp.zeros_like(t, jnp.int32)), _solution_part(slope))

    def restart(self, field: Field, y: jax.Array, memory: _Memory, t: jax.Array) -> _Memory:
        """An update can depend on parameters of its own, so `v` starts afresh."""
        v = self._first_v(y, perturbed=True)
        inner = self._method.restart(field, jnp.concatenate([y, v], 1), memory.inner, t)
        return _Memory(v, inner, memory.steps)

    def step(
        self, field: Field, y: jax.Array, memory: _Memory, t: jax.Array, h: jax.Array
    ) -> StepResult:
        start = jnp.concatenate([y, memory.v], 1)
        end, inner, dense, estimate = self._method.step(field, start, memory.inner, t, h)
        assert estimate is not None
        size = jnp.maximum(jnp.abs(start), jnp.abs(end))
        error = jnp.where(jnp.isfinite(end), jnp.abs(estimate.error), jnp.nan)
        ratio = self._error_ratio(*lax.stop_gradient((memory, size, error))).astype(h.dtype)
        estimate = _solution_part(estimate)._replace(memory_error=ratio)
        y, v = jnp.split(end, 2, 1)
        memory = _Memory(self._disturbed(v), inner, memory.steps + 1)
        return StepResult(y, memory, _solution_part(dense), estimate)

    def interpolant(self, segment: Segment) -> Interpolant:
        return self._method.interpolant(segment)

    def save(self, memory: _Memory, dense: Any) -> Any:
        return self._method.save(_solution_part(memory.inner), dense)

    def blank_saved(self, y: jax.Array, t: jax.Array) -> Any:
        return self._method.blank_saved(y, t)

    def linearize(self, field_vjp: FieldVjp, saved: Segment) -> tuple[Any, PullBack]:
        return self._method.linearize(field_vjp, saved)

    def _first_v(self, y: jax.Array, perturbed: bool) -> jax.Array:
        """All lanes get the same `v`, so that none depends on another.

        It is not 0 even if `y` is not `perturbed`, since it shows which steps are unstable.
        """
        entries = (1 if perturbed else _weight(y[0])) * random_entries(y.shape[1:], 0)
        v = self._unit() * entries.astype(self._options.dtype)
        return jnp.broadcast_to(v.astype(y.dtype), y.shape)

    def _error_ratio(self, start: _Memory, size: jax.Array, error: jax.Array) -> jax.Array:
        """The error of `v` in tolerances, from the size and the error of `[y, v]` in a step."""
        options, count = self._options, self._options.size
        y, v = size[:, :count], size[:, count:]
        atol = options.atols(v.shape)
        floor = atol + self._noise * y
        # Once `v` has overflowed, so will the gradient, and shorter steps cannot help.
        error = jnp.where(jnp.isfinite(start.v), error[:, count:], 0)
        v = jnp.where(jnp.isfinite(v), v, 0)
        mean = options.norm(error / (floor + self._rtol * v), "rms")
        # A large `y` makes `v` large, which would hide a small term's share. So it gets less slack.
        slack = jnp.clip((_LARGE_STATE * atol / (self._rtol * y)) ** 2, *_RELATIVE_SLACK)
        rtol = jnp.maximum(slack * self._rtol, self._least_rtol)
        worst = options.norm(error / (_ABSOLUTE_SLACK * floor + rtol * v), self._norm)
        if self._has_kinks:
            return jnp.maximum(mean, worst) / _SLACK_AT_KINKS
        return jnp.maximum(mean, worst) * tightening(start.steps.astype(mean.dtype)) * self._gain

    def _disturbed(self, v: jax.Array) -> jax.Array:
        """`v` after a step, moved by a part of its tolerance.

        Otherwise `y` and `v` can settle on an equilibrium to the last bit. They would then show no
        error in a step that is unstable, and that multiplies the gradient's rounding errors.
        """
        tolerance = self._options.atols(v.shape) + self._rtol * jnp.abs(v)
        moves = _DISTURBANCE * random_entries((1, v.shape[1]), 0).astype(tolerance.dtype)
        return v + (moves * tolerance).astype(v.dtype)

    def _unit(self) -> jax.Array:
        """1, or for each entry of the state the size below which `atol` governs, if larger."""
        atol = self._options.atols((self._options.size,))
        return jnp.maximum(atol / self._rtol, 1)

    def _trace(self, pushforward: Pushforward) -> tuple[Graph, list[Any]]:
        function = self._original["field"]
        rewrite = SketchedProducts(function.in_loop, function.args[0])

        def extended(invariants: Arrays, state: jax.Array, t: jax.Array) -> jax.Array:
            def field(perturbed: Arrays, y: jax.Array) -> jax.Array:
                own = self._original.own_invariants("field", merge(perturbed, invariants))
                return function.in_loop.call_inlined(*own, y, t, rewrite=rewrite)[0]

            perturbed, (y, v) = only(self._perturbed, invariants), jnp.split(state, 2)
            direction = tuple(
                None if x is None else _direction(x, seed)
                for seed, x in enumerate(lax.stop_gradient(perturbed), 1)
            )
            slope, v_slope = pushforward(field, (perturbed, y), (direction, lax.stop_gradient(v)))
            # Where the derivative is undefined, as that of a root is at 0, the solve must go on.
            finite = jnp.where(jnp.isfinite(v_slope), v_slope, 0)
            return jnp.concatenate([slope, lax.stop_gradient(finite)])

        y, t = types(function.args)
        invariants = tuple(a for f in self._original.values() for a in types(f.before_loop.outputs))
        return Graph.trace(extended, invariants, y.update(shape=(2 * y.size,)), t)

    def _differences(
        self, field: Callable[..., jax.Array], primals: tuple, tangents: tuple
    ) -> tuple[jax.Array, jax.Array]:
        """As `jax.jvp`, by one difference quotient for the parameters and one for the state."""
        (parameters, y), (direction, v) = primals, tangents
        slope, step = field(parameters, y), self._options.field_eps ** (1 / 3)
        moved = jax.tree.map(lambda x, dx: x + step * dx, parameters, direction)
        by_parameters = (field(moved, y) - slope) / step
        size = jnp.abs(y) + self._options.atols(y.shape) / self._rtol
        length = jnp.maximum((jnp.abs(v) / size).max() / step, self._rtol).astype(y.dtype)
        return slope, by_parameters + (field(parameters, y + v / length) - slope) * length


def _solution_part(tree: Any) -> Any:
    """What the wrapped method gives for `[y, v]`, as it would for `y` alone."""
    return jax.tree.map(lambda x: x[..., : x.shape[-1] // 2] if jnp.ndim(x) > 1 else x, tree)


def tightening(steps: jax.Array) -> jax.Array:
    """What the tolerance is divided by after so many steps."""
    return jnp.clip(steps / _LONG_SOLVE, 1, _MOST_TIGHTENING)


def _weight(x: jax.Array) -> float:
    """Of each entry in a direction. The effects of many entries add up, so each gets less."""
    return max(max(known_or_large(x.size), 1) ** -0.5, 0.1 if x.ndim > 1 else 0.25)


def _direction(x: jax.Array, seed: int) -> jax.Array:
    size = jnp.abs(x).astype(jnp.float32)
    near_zero = _WEIGHT_NEAR_ZERO * _NEAR_ZERO / jnp.maximum(size, _NEAR_ZERO)
    weight = jnp.maximum(near_zero, _weight(x) * jnp.maximum(size, 1))
    return (weight * random_entries(x.shape, seed)).astype(x.dtype)
