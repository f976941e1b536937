"""Integrates one directional derivative alongside the solution, so that its error is controlled.

Steps that suit a solution need not suit its gradient: `y' = 1 + a cos 40t` at `a = 0` is solved
exactly in one step, whose derivative with respect to `a` is far off. So a differentiated solve also
integrates the variational equation `v' = (df/dy) v + (df/dp) dp`, for a random direction
`(v(0), dp)` in the initial state and the differentiated parameters. `v` mixes every entry of the
gradient, so a step that is inaccurate for any entry shows in the error of `v`. It is used only to
choose the steps.

A kink affects only one step, in proportion to the component of the direction across the kink. For
one random direction, that component is a hundred times smaller than usual at about one kink in a
hundred. For two directions, both are that small at one kink in ten thousand. So for a field with
kinks, `v` holds two directions side by side.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .._inputs.options import Options
from .._jax.arrays import select
from .._jax.graph import Graph, equations, types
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
    Tangent,
)
from .._switches.steepness import may_be_steep
from .._tracing.functions import Arrays, Function, Functions
from .._tracing.inspection import compares
from .._tracing.lanes import Lanes
from .sketch import SketchedProducts, random_entries
from .tangent import tangent_rtol

# The solution itself reveals most of a parameter's effect, unless the parameter is near 0. So such
# parameters get more weight in the direction, to keep the others from masking them.
_NEAR_ZERO, _WEIGHT_NEAR_ZERO = 1e-5, 4.0

# Under the default `atol`, an entry at 0 does not reveal its units. A `v` that starts too large
# would hide the parameters' contribution, whereas a small `v` is still controlled relative to its
# own size.
_AT_ZERO = 1e-12
_DEPTH = 1 / 16  # Error control of a large `v` is relative down to this fraction of its peak.

_DISTURBANCE = 0.3  # The perturbation of `v` in each step, in tolerances.
# A looser tolerance gives no larger perturbation, which the error estimate would take for error.
_MAX_DISTURBED_RTOL = 1e-4

Pushforward = Callable[[Callable[..., jax.Array], tuple, tuple], tuple[jax.Array, jax.Array]]


class _Memory(NamedTuple):
    v: jax.Array
    inner: Any  # The wrapped method's memory, for the state `[y, v]`.
    unit: jax.Array  # For each entry of `v`, the magnitude below which `atol` governs it.


class GradientControl(Method):
    """Runs `method` on `[y, v]`, and exposes only `y` and a `Tangent` to the loop.

    Args:
        perturbed_y0: whether the solve is differentiated with respect to its initial state.
        perturbed: whether it is differentiated with respect to each constant.
    """

    def __init__(
        self,
        method: Method,
        functions: Functions,
        options: Options,
        perturbed_y0: bool,
        perturbed: Mask,
    ):
        self._method, self._perturbed_y0 = method, perturbed_y0
        self.differentiates_memory = method.differentiates_memory
        self._original, self._options = functions, options
        self._perturbed = functions.perturbed_by(perturbed)
        self._rtol = tangent_rtol(options)

        graph, self._captured = self._trace(jax.jvp, 1)
        has_kinks = compares(graph, graph.inputs[-2:])
        self.traits = method.traits._replace(
            has_tangent=True,
            tangent_has_kinks=has_kinks,
            may_be_steep=may_be_steep(functions["field"], options, perturbed),
        )
        is_real = not jnp.iscomplexobj(graph.inputs[-2].aval)
        # Two directions are measured as one complex direction, and a TPU has no complex128.
        can_join = is_real and (options.dtype.itemsize < 8 or jax.default_backend() != "tpu")
        self._directions = 2 if has_kinks and can_join else 1
        self._noise = 0.0  # The rounding noise in `v`, as a fraction of `y`.
        # JAX substitutes `custom_lin` for the forward-mode derivative that a `custom_vjp` lacks.
        if any(eqn.primitive is core.primitives.custom_lin_p for eqn in equations(graph)):
            graph, self._captured = self._trace(self._differences, self._directions)
            self._noise = options.field_eps
        elif self._directions > 1:
            graph, self._captured = self._trace(jax.jvp, self._directions)
        before_loop, in_loop = graph.split(graph.inputs[-2:])
        # The first evaluations, the steps and the recomputed steps all call it.
        self._extended = Functions({"field": Function(graph, before_loop, in_loop.as_one_call())})

    def field(self, functions: Functions, lanes: Lanes, invariants: Arrays) -> Field:
        """Returns the field of `[y, v]`, whose constants include the original's invariants."""
        lanes = lanes.over_invariants(functions, len(self._captured))
        invariants = lanes.precompute(self._extended, (*self._captured, *invariants))
        return self._method.field(self._extended, lanes, invariants)

    def start(self, field: Field, y: jax.Array, t: jax.Array) -> Start:
        unit = self._first_unit(y)
        v = self._first_v(y, unit, self._perturbed_y0)
        inner, slopes, _ = self._method.start(field, jnp.concatenate([y, v], 1), t)
        assert slopes is not None
        return Start(_Memory(v, inner, unit), *jnp.split(slopes, 1 + self._directions, 1)[:2])

    def restart(self, field: Field, y: jax.Array, memory: _Memory, t: jax.Array) -> _Memory:
        """Reinitialises `v`, since an update can depend on parameters of its own."""
        unit = jnp.maximum(self._first_unit(y), memory.unit)
        v = self._first_v(y, unit, perturbed=True)
        inner = self._method.restart(field, jnp.concatenate([y, v], 1), memory.inner, t)
        return _Memory(v, inner, unit)

    def step(
        self, field: Field, y: jax.Array, memory: _Memory, t: jax.Array, h: jax.Array
    ) -> StepResult:
        start = jnp.concatenate([y, memory.v], 1)
        end, inner, dense, estimate = self._method.step(field, start, memory.inner, t, h)
        assert estimate is not None
        (y, v), unit = jnp.split(end, [y.shape[1]], 1), memory.unit
        before, after, first, last, error = (
            self._joined(x[:, y.shape[1] :]) for x in (start, end, *estimate.slopes, estimate.error)
        )
        tangent = Tangent((before, after), (first, last), error, unit, self._noise)
        if self._options.atol_is_default:
            size = lax.stop_gradient(jnp.where(jnp.isfinite(after), jnp.abs(after), 0))
            unit = jnp.maximum(unit, jnp.clip(1, _DEPTH * size, size))
        moved = self._disturbed(v, estimate.slopes[1][:, y.shape[1] :], unit)
        v = moved if estimate.implicit is None else select(estimate.implicit.taken, v, moved)
        memory = _Memory(lax.stop_gradient(v), inner, unit)
        estimate = self._solution_part(estimate)._replace(tangent=tangent)
        return StepResult(y, memory, self._solution_part(dense), estimate)

    def interpolant(self, segment: Segment) -> Interpolant:
        return self._method.interpolant(segment)

    def save(self, memory: _Memory, dense: Any) -> Any:
        return self._method.save(self._solution_part(memory.inner), dense)

    def blank_saved(self, y: jax.Array, t: jax.Array) -> Any:
        return self._method.blank_saved(y, t)

    def linearize(self, field_vjp: FieldVjp, saved: Segment) -> tuple[Any, PullBack]:
        return self._method.linearize(field_vjp, saved)

    def _solution_part(self, tree: Any) -> Any:
        """Restricts a result of the wrapped method for `[y, v]` to the part for `y`."""
        parts = 1 + self._directions
        return jax.tree.map(
            lambda x: x[..., : x.shape[-1] // parts] if jnp.ndim(x) > 1 else x, tree
        )

    def _joined(self, v: jax.Array) -> jax.Array:
        """Joins two directions into a complex one, whose magnitude is their root mean square."""
        return v if self._directions == 1 else lax.complex(*jnp.split(v * 0.5**0.5, 2, 1))

    def _first_unit(self, y: jax.Array) -> jax.Array:
        """Returns 1, or the magnitude below which a given `atol` governs if that is larger.

        Under the default `atol`, it returns the smaller of 1 and the entry's own magnitude.
        """
        if not self._options.atol_is_default:
            return jnp.maximum(self._options.atols(y.shape) / self._rtol, 1)
        size = jnp.minimum(jnp.abs(lax.stop_gradient(y)), 1)
        has_parameters = any(self._perturbed)
        return jnp.where(size > 0, size, _AT_ZERO if has_parameters else 1)

    def _first_v(self, y: jax.Array, unit: jax.Array, perturbed: bool) -> jax.Array:
        """Returns the initial `v`, with one direction for all lanes so that they stay independent.

        `v` is non-zero even if `y` is not `perturbed`, since it reveals which steps are unstable.
        """
        unit = jnp.tile(unit, self._directions)
        entries = (1 if perturbed else _weight(y[0])) * random_entries((1, unit.shape[1]), 0)
        return (unit * entries.astype(unit.dtype)).astype(y.dtype)

    def _disturbed(self, v: jax.Array, slope: jax.Array, unit: jax.Array) -> jax.Array:
        """Returns `v` after an explicit step, perturbed by a fraction of its tolerance.

        Otherwise `y` and `v` can settle on an equilibrium to the last bit. They would then show no
        error in an unstable step, which amplifies the gradient's rounding errors.
        """
        atol = self._options.atols(unit.shape) * (unit if self._options.atol_is_default else 1)
        tolerance = jnp.tile(atol, self._directions) + self._rtol * jnp.abs(v)
        size = _DISTURBANCE * min(1, _MAX_DISTURBED_RTOL / self._rtol)
        moves = size * random_entries((1, v.shape[1]), 0).astype(tolerance.dtype)
        moved = v + (moves * tolerance).astype(v.dtype)
        if size * self._rtol >= 2 * self._options.field_eps:
            return moved
        # A field of low precision rounds that away. So an entry at rest also has a bit flipped that
        # the field does see. Unlike a sum, repeated flips do not make it drift.
        precision = jnp.finfo(v.dtype)
        bit = round(4 * self._options.field_eps / float(precision.eps))
        flipped = (lax.stop_gradient(moved).view(f"uint{precision.bits}") ^ bit).view(v.dtype)
        return jnp.where(slope == 0, flipped, moved)

    def _trace(self, pushforward: Pushforward, directions: int) -> tuple[Graph, list[Any]]:
        function = self._original["field"]
        implicit = self._method.traits.implicit
        rewrite = SketchedProducts(function.in_loop, function.args[0], implicit)
        # An implicit method needs the Jacobian of the whole extended field.
        held = (lambda x: x) if implicit else lax.stop_gradient

        def extended(invariants: Arrays, state: jax.Array, t: jax.Array) -> jax.Array:
            def field(perturbed: Arrays, y: jax.Array) -> jax.Array:
                own = self._original.own_invariants("field", merge(perturbed, invariants))
                return function.in_loop.call_inlined(*own, y, t, rewrite=rewrite)[0]

            perturbed = only(self._perturbed, invariants)
            (y, *vs), v_slopes = jnp.split(state, 1 + directions), []
            for i, v in enumerate(lax.stop_gradient(vs)):
                direction = tuple(
                    None if x is None else _direction(x, seed)
                    for seed, x in enumerate(lax.stop_gradient(perturbed), 1 + i * len(perturbed))
                )
                slope, v_slope = pushforward(field, (perturbed, y), (direction, v))
                # The solve must continue where the derivative is undefined, as for `sqrt` at 0.
                v_slopes.append(jnp.where(jnp.isfinite(v_slope), v_slope, 0))
            return jnp.concatenate([slope, *held(v_slopes)])

        y, t = types(function.args)
        invariants = tuple(a for f in self._original.values() for a in types(f.before_loop.outputs))
        return Graph.trace(extended, invariants, y.update(shape=((1 + directions) * y.size,)), t)

    def _differences(
        self, field: Callable[..., jax.Array], primals: tuple, tangents: tuple
    ) -> tuple[jax.Array, jax.Array]:
        """Approximates `jax.jvp` by one finite difference each in the parameters and the state."""
        (parameters, y), (direction, v) = primals, tangents
        slope, step = field(parameters, y), self._options.field_eps ** (1 / 3)
        moved = jax.tree.map(lambda x, dx: x + step * dx, parameters, direction)
        by_parameters = (field(moved, y) - slope) / step
        size = jnp.abs(y) + self._options.atols(y.shape) / self._rtol
        length = jnp.maximum((jnp.abs(v) / size).max() / step, self._rtol).astype(y.dtype)
        return slope, by_parameters + (field(parameters, y + v / length) - slope) * length


def _weight(x: jax.Array) -> float:
    """Returns each entry's weight in a direction, less for large arrays, whose effects add up."""
    return max(max(known_or_large(x.size), 1) ** -0.5, 0.1 if x.ndim > 1 else 0.25)


def _direction(x: jax.Array, seed: int) -> jax.Array:
    return _weighted(x, random_entries(x.shape, seed))


@jax.jit  # Parameters of the same shape then share one trace.
def _weighted(x: jax.Array, entries: jax.Array) -> jax.Array:
    size = jnp.abs(x).astype(jnp.float32)
    near_zero = _WEIGHT_NEAR_ZERO * _NEAR_ZERO / jnp.maximum(size, _NEAR_ZERO)
    weight = jnp.maximum(near_zero, _weight(x) * jnp.maximum(size, 1))
    return (weight * entries).astype(x.dtype)
