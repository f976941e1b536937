"""Refuses a solve whose functions read a time that floats cannot resolve.

Solvers count from the first time, so they lose nothing to a large one. But a function that reads
the time gets the user's, rounded to a float, and so sees a staircase.

A large time, such as a timestamp, is refused before the solve if the stairs are too coarse for the
span. A short span at an ordinary time is common, as between two close observations, and harmless if
the state hardly moves in it. So there the solve runs, and how far the state moved decides.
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

JUMP_TIME = "hk_ode_jump_time"  # The name that marks the time which the update of a jump is given.

_COARSE = 1e-4  # A time is large if its floats are so far apart: from 1024 on, in float32.
_MOST_BLUR = 1e-3  # The spacing over the span, times the relative change of the state.

_READERS = {
    "field": "func",
    "condition": "An event's condition",
    "update": "An event's update",
    "jump": "The update of the jumps",
}


def check_resolution(functions: Functions, t: Any, times: Times) -> Times:
    """Raises for concrete times that are read and too coarse, and marks traced ones as invalid."""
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
            f"{_READERS[reader.partition('_')[0]]} reads t, but {why_unresolved(ends, dtype)}. "
            "Measure time from t[0], or turn on jax_enable_x64 and pass t as a float64 array."
        )
    return times._replace(coarseness=jnp.asarray(coarseness, dtype))


def is_blurred(ys: jax.Array, coarseness: jax.Array) -> jax.Array:
    """Whether the outputs `ys` moved so far that the rounding of the time shows in them."""
    ys = lax.stop_gradient(ys)
    moved, size = (jnp.abs(x).max(initial=0) for x in (ys - ys[:1], ys))
    return coarseness.astype(size.dtype) * moved > _MOST_BLUR * size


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
        f"near t = {first:g} a {dtype} moves in steps of {spacing:g}, and the span is only {span:g}"
    )


def _is_refused(spacing: Any, coarseness: Any) -> Any:
    # Where the whole span lies between two floats, a state that stays still proves nothing.
    return (spacing > _COARSE) & (coarseness > _COARSE) | (coarseness > 2)


def _coarseness(ends: Ends, dtype: Any) -> tuple[Any, Any]:
    """The widest spacing of the floats in a span, and that as a fraction of the span."""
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
