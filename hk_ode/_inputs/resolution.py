"""Rejects a solve whose functions read a time that floating point cannot resolve.

Solvers measure time from the initial time, so a large initial time costs them no accuracy. But a
function that reads the time receives the user's time rounded to a float, which advances in discrete
increments.

A large time, such as a timestamp, is rejected before the solve if those increments are too coarse
for the span. A short span at an ordinary time is common, for example between two close
observations, and is harmless if the state barely changes. In that case the solve runs, and the
change in the state decides whether the result is accepted.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core
from jax.interpreters import partial_eval

from .._jax.precision import widest
from .._jax.trees import is_traced
from .._tracing.functions import Functions
from .numbers import as_array, distance, is_integer
from .times import Times, finite_span

Ends = tuple[Any, Any, Any]  # The first and the last time, and the span, as floats.

JUMP_TIME = "hk_ode_jump_time"  # Names the time that is passed to the update of a jump.

_COARSE = 1e-4  # A time is large if its float spacing exceeds this: from 1024 on, in float32.
_MAX_ROUNDING_EFFECT = 1e-3  # The limit on (float spacing / span) * (relative change of the state).

_READERS = {
    "field": "func",
    "condition": "An event's condition",
    "update": "An event's update",
    "jump": "The update of the jumps",
}


def check_resolution(functions: Functions, t: Any, times: Times) -> Times:
    """If a function reads times that are too coarse, raises or, if traced, marks them invalid."""
    traced, dtype = is_traced(t), times.offsets.dtype
    last = jnp.where(jnp.isinf(times.end), times.at(times.span), times.end)
    ends = lax.stop_gradient((times.start, last, times.span)) if traced else ends_of(t)
    spacing, coarseness = _coarseness(ends, dtype)
    if not traced and coarseness <= _COARSE:
        return times
    reader = next((name for name in functions if _reads_time(functions, name)), None)
    if reader is None:
        return times
    refused = _is_refused(spacing, coarseness)
    if traced:
        return times._replace(valid=times.valid & ~refused, coarseness=coarseness)
    if refused:
        raise ValueError(
            f"{_READERS[reader.partition('_')[0]]} depends on t, but "
            f"{why_unresolved(ends, dtype)}. Measure time from t[0], or enable jax_enable_x64 and "
            "pass t as a float64 array."
        )
    return times._replace(coarseness=jnp.asarray(coarseness, dtype))


def is_rounding_significant(ys: jax.Array, coarseness: jax.Array) -> jax.Array:
    """Whether the outputs `ys` changed enough for the rounding of the time to affect them."""
    ys = lax.stop_gradient(ys)
    moved, size = (jnp.abs(x).max(initial=0) for x in (ys - ys[:1], ys))
    return coarseness.astype(size.dtype) * moved > _MAX_ROUNDING_EFFECT * size


def ends_of(t: Any) -> Ends:
    t = as_array(t)
    if is_integer(t):
        return t[0].astype(float), t[-1].astype(float), distance(t[0], t[-1]).astype(float)
    xp: Any = jnp if is_traced(t) else np
    t = t.astype(widest(t.dtype) if is_traced(t) else np.float64)
    span = finite_span(abs(t - t[0]))
    return t[0], xp.where(xp.isinf(t[-1]), t[0] + xp.sign(t[-1]) * span, t[-1]), span


def is_unresolved(ends: Ends, dtype: Any) -> Any:
    return _is_refused(*_coarseness(ends, dtype))


def why_unresolved(ends: Ends, dtype: Any) -> str:
    (first, _, span), (spacing, _) = ends, _coarseness(ends, dtype)
    return (
        f"near t = {first:g} consecutive {dtype} values are {spacing:g} apart, which is too coarse "
        f"for a time span of {span:g}"
    )


def _is_refused(spacing: Any, coarseness: Any) -> Any:
    # If the whole span lies between two adjacent floats, an unchanged state proves nothing.
    return (spacing > _COARSE) & (coarseness > _COARSE) | (coarseness > 2)


def _coarseness(ends: Ends, dtype: Any) -> tuple[Any, Any]:
    """Returns the largest spacing of floats within a span, and its ratio to the span."""
    first, last, span = ends
    xp: Any = jnp if is_traced(ends) else np
    largest = xp.maximum(abs(first), abs(last)).astype(dtype)
    spacing = (xp.nextafter(largest, dtype.type(np.inf)) - largest).astype(span.dtype)
    return spacing, spacing / xp.where(span > 0, span, np.inf)


def _reads_time(functions: Functions, name: str) -> bool:
    """Whether the result depends on the time. Passing it to a `jit` that ignores it is harmless."""
    if name != "jump" and name.partition("_")[0] not in ("field", "condition", "update"):
        return False
    graph, time = functions[name].graph, functions[name].args[1]
    graph = graph.cut(graph.inputs, graph.outputs)
    if name == "jump":
        marks = [eqn for eqn in graph.eqns if eqn.primitive is core.primitives.name_p]
        marked = [eqn.outvars[0] for eqn in marks if eqn.params["name"] == JUMP_TIME]
        if not marked:
            return False
        (time,) = marked
        graph = graph.cut([*graph.inputs, time], graph.outputs)
    _, used = partial_eval.dce_jaxpr(graph.jaxpr, [True] * len(graph.outputs))
    return used[list(graph.inputs).index(time)]
