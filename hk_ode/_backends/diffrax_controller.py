"""Step-size control for diffrax's solvers. Importing this module requires diffrax."""

import math
from functools import partial
from operator import attrgetter
from typing import Any

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Options
from .._jax.arrays import with_value
from .._tracing.functions import Functions
from .sizes import representable, slope_and_noise

# An entry that more than doubles in a step, as when it leaves 0, has no established size yet. So
# its change over a short time counts too. That time is a fraction of the elapsed time or, at the
# start, a smaller fraction of the span.
_OF_ELAPSED, _OF_SPAN = 2.0**-4, 2.0**-16


def default_controller(
    solver: Any,
    functions: Functions,
    options: Options,
    y0: jax.Array,
    slope: jax.Array,
    span: jax.Array,
) -> Any:
    """Returns a controller that applies the tolerances of `options` to every entry."""
    y0, slope, span = lax.stop_gradient((y0, slope, span))
    atol, change = options.atols(y0.shape), jnp.abs(slope) * span.astype(options.dtype)
    hmax = options.hmax if options.hmax < math.inf else None
    if options.atol_is_default:
        # This `atol` serves for the first step, and for the iterations of an implicit solver.
        sizes = jnp.maximum(jnp.abs(y0), _OF_SPAN * change)
        atol *= jnp.minimum(jnp.where(sizes > 0, sizes, sizes.min(where=sizes > 0, initial=1)), 1)
    atol = representable(atol, options.rtol, y0, jnp.maximum(jnp.abs(slope), change))
    plain = diffrax.PIDController(options.rtol, atol, dtmax=hmax, norm=_max_norm)
    if not options.atol_is_default:
        return plain
    implicit = isinstance(solver, diffrax.AbstractImplicitSolver)
    return _SizedController(
        options.rtol, atol, _max_norm, plain, span, functions, options, implicit
    )


def landing(controller: Any, jumps: jax.Array | None, outputs: jax.Array | None) -> Any:
    """Wraps an adaptive `controller` so that it also steps across `jumps` and onto `outputs`."""
    if jumps is None and outputs is None:
        return controller
    clipped = diffrax.ClipStepSizeController(controller, *lax.stop_gradient((outputs, jumps)))
    targets = jnp.concatenate([x for x in (jumps, outputs) if x is not None])
    return _MovingSteps(clipped, targets)  # type: ignore[call-arg]


def _max_norm(tree: Any) -> jax.Array:
    leaves = lax.stop_gradient(jax.tree.leaves(tree))
    return jnp.abs(jnp.concatenate([x.ravel() for x in leaves])).max()


def _of(path: str) -> Any:
    return property(attrgetter(path))


class BetweenJumps(diffrax.AbstractWrappedSolver):
    """Bounds the field's time between the jumps around a step, through the second of its `args`.

    Rounding can put a stage on the far side of a jump, and Kvaerno5 has a stage beyond the end of
    its step. Error control would then repair the solution, but not its derivative.
    """

    solver: diffrax.AbstractSolver  # type: ignore[misc]
    jumps: jax.Array
    margins: jax.Array

    term_structure = _of("solver.term_structure")
    interpolation_cls = _of("solver.interpolation_cls")
    scan_kind = _of("solver.scan_kind")
    root_finder = _of("solver.root_finder")

    def error_order(self, terms: Any) -> Any:
        return self.solver.error_order(terms)

    def init(self, *args: Any) -> Any:
        return self.solver.init(*args)

    def func(self, *args: Any) -> Any:
        return self.solver.func(*args)

    def step(self, terms: Any, t0: Any, t1: Any, y0: Any, args: Any, *rest: Any) -> Any:
        middle = jnp.abs(t0 + t1) / 2  # diffrax negates the times of a backward pass.
        lower = jnp.where(self.jumps <= middle, self.jumps + self.margins, -jnp.inf).max()
        upper = jnp.where(self.jumps > middle, self.jumps - self.margins, jnp.inf).min()
        return self.solver.step(terms, t0, t1, y0, (args[0], (lower, upper)), *rest)


class _MovingSteps(diffrax.AbstractAdaptiveStepSizeController):
    """Gives a step's end the derivative of the first of `targets` that it lies at, or else zero.

    diffrax would pass the derivative of a clipped step on to all later steps, and scale it up as
    they grow. After a short step, that magnifies their errors without bound.
    """

    controller: Any
    targets: jax.Array

    rtol = _of("controller.rtol")
    atol = _of("controller.atol")
    norm = _of("controller.norm")

    def wrap(self, direction: Any) -> "_MovingSteps":
        targets = self.targets * direction.astype(self.targets.dtype)
        return _MovingSteps(self.controller.wrap(direction), targets)  # type: ignore[call-arg]

    def init(self, *args: Any) -> tuple[Any, Any]:
        end, state = self.controller.init(*args)
        return self._moving(end), state

    def adapt_step_size(self, t0: Any, t1: Any, *args: Any) -> tuple[Any, ...]:
        keep, start, end, *rest = self.controller.adapt_step_size(t0, t1, *args)
        return keep, with_value(start, jnp.where(keep, t1, t0)), self._moving(end), *rest

    def _moving(self, end: jax.Array) -> jax.Array:
        # A step ends on the float before a jump.
        at = (self.targets == end) | (
            self.targets == jnp.nextafter(lax.stop_gradient(end), jnp.inf)
        )
        return with_value(end, jnp.where(at.any(), self.targets[at.argmax()], 0))


class _SizedController(diffrax.AbstractAdaptiveStepSizeController):
    """Makes `atol` a fraction of the largest value that each entry has had, up to 1.

    After a rejected step, the controller measures the rounding error of the slopes, and keeps the
    tolerance above it. That measurement decays with each accepted step.
    """

    rtol: Any  # An implicit solver reads these three.
    atol: Any
    norm: Any = eqx.field(static=True)
    plain: diffrax.PIDController
    span: jax.Array
    functions: Functions = eqx.field(static=True)
    options: Options = eqx.field(static=True)
    implicit: bool = eqx.field(static=True)

    def wrap(self, direction: Any) -> "_SizedController":
        return self  # The times are offsets, which never decrease.

    def init(self, terms: Any, t0: Any, t1: Any, y0: Any, *rest: Any) -> tuple[Any, Any]:
        end, state = self.plain.init(terms, t0, t1, y0, *rest)
        peak = jnp.abs(lax.stop_gradient(y0))
        return end, (state, peak, jnp.zeros_like(peak))

    def adapt_step_size(
        self, t0: Any, t1: Any, y0: Any, y1: Any, args: Any, error: Any, order: Any, state: Any
    ) -> tuple[Any, ...]:
        (state, peak, noise), options = state, self.options
        start, end, old, new, invariants = lax.stop_gradient((t0, t1, y0, y1, args[0]))
        step, peak = (end - start).astype(peak.dtype), jnp.maximum(peak, jnp.abs(old))
        rate = jnp.where(jnp.abs(new) > 2 * peak, jnp.abs(new - old) / step, 0)
        size = jnp.minimum(jnp.maximum(peak, rate * _OF_SPAN * self.span.astype(peak.dtype)), 1)
        size = jnp.maximum(size, rate * _OF_ELAPSED * end.astype(peak.dtype))
        given, floor = options.atols(peak.shape), 4 * noise * step
        if self.implicit:
            # Long implicit steps damp the rounding error of a stiff entry, so the floor applies
            # only to an entry that is no larger than its accumulated rounding error.
            is_noise = jnp.abs(old) < 64 * noise * end.astype(peak.dtype)
            floor = jnp.where(is_noise, jnp.minimum(floor, given), 0)
        atol = jnp.maximum(given * size, floor)
        atol = representable(atol, options.rtol, old, jnp.zeros_like(atol))
        plain = eqx.tree_at(lambda controller: controller.atol, self.plain, atol)
        keep, *times, state, result = plain.adapt_step_size(
            t0, t1, y0, y1, args, error, order, state
        )

        def measure() -> jax.Array:
            field, time = partial(self.functions.field, invariants), start.astype(self.span.dtype)
            # Each attempt measures at a different nearby point, since one point may show no error
            # by chance.
            y = old * (1 + 256 * options.field_eps * jnp.sin(jnp.log(step))).astype(old.dtype)
            return jnp.maximum(noise, slope_and_noise(field, y, time, options.field_eps)[1])

        return keep, *times, (state, peak, lax.cond(keep, lambda: noise / 2, measure)), result
