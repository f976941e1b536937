"""The times of `Jumps`: checked, rid of their padding, and placed among the output times."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.arrays import with_value
from .._jax.trees import is_traced
from .events import Jumps
from .mistakes import warn_of_coarse_jumps
from .times import Times

# The field's time stays so many roundings away from a jump, so that a test such as
# `floor(t / period)` falls on the right side too.
_MARGIN = 4


class JumpTimes(NamedTuple):
    """Entry `n` of each array is for the `n`-th jump within the span. Padding follows them."""

    indices: jax.Array  # Into the user's times.
    time: jax.Array
    offsets: jax.Array  # Like those of the output times. The padding, one at least, is infinite.
    bounds: jax.Array  # The lowest and the highest time that the field may see before that jump.
    valid: jax.Array  # False for traced times that are NaN or out of order.

    def clock(self, times: Times, offset: jax.Array, n: jax.Array) -> jax.Array:
        """The user's time, on the near side of the jumps around it."""
        time = times.at(offset)
        return with_value(jnp.clip(time, *self.bounds[n]), time)


def read_jump_times(jumps: Any, t: Any, times: Times) -> JumpTimes:
    """Checks the times of `jumps` against the output times `t`. Bad ones raise, unless traced."""
    if not isinstance(jumps, Jumps):
        raise TypeError(
            f"jumps must be one hk_ode.Jumps(times), not {jumps!r}. For several kinds of jump, "
            "merge their times in order, and let the update tell them apart by its index."
        )
    traced = is_traced((jumps.times, t))
    xp: Any = jnp if traced else np
    origin, given, t = _comparable(jumps.times, t)
    given, t = xp.asarray(given), xp.asarray(t)
    sign = xp.where(t[-1] >= t[0], 1, -1).astype(t.dtype)
    inside = (sign * given >= sign * t[0]) & (sign * given <= sign * t[-1])

    # One more entry, which is never inside, ends every lane's jumps.
    index = xp.argsort(xp.append(~inside, True), stable=True)
    inside = xp.append(inside, False)[index]
    time = xp.where(inside, xp.append(given, t[-1])[index], t[-1])
    in_order = sign * time[1:] >= sign * time[:-1]
    valid = in_order.all() & ~xp.isnan(given).any()
    if not traced and not valid:
        i, j = index[in_order.argmin() :][:2]
        cause = f"times[{i}] = {given[i]} is followed by {given[min(j, len(given) - 1)]}"
        raise ValueError(
            f"The jump times must be ordered as t is, from {t[0]} to {t[-1]}, but "
            f"{'one is NaN' if np.isnan(given).any() else cause}. Sort them, and pad with inf."
        )

    dtype = times.offsets.dtype
    offsets = jnp.asarray((sign * (time - t[0])).astype(dtype))
    search = {"method": "compare_all"} if traced and t.size * time.size <= 2**16 else {}
    following = xp.searchsorted(sign * t, sign * time, **search)
    offsets = _among_outputs(offsets, times.offsets, following, t[following] == time)
    time = jnp.asarray(time.astype(dtype) + float(origin))
    return JumpTimes(
        indices=jnp.where(inside, jnp.asarray(index, jnp.int32), 0),
        time=time,
        offsets=jnp.where(inside, offsets, jnp.inf),
        bounds=lax.stop_gradient(_bounds(time, inside, times)),
        valid=jnp.asarray(valid),
    )


def _comparable(given: Any, t: Any) -> tuple[int, Any, Any]:
    """An origin, and both from there in their coarser precision, where 0.7 is `float32(0.7)`."""
    given, t = both = [jnp.asarray(x) if is_traced(x) else np.asarray(x) for x in (given, t)]
    if given.ndim != 1:
        raise ValueError(
            f"The jump times must be a sequence, such as [1.5], not of shape {given.shape}. "
            "For times that differ between examples, vmap the call."
        )
    if not (_is_float(given) or jnp.issubdtype(given.dtype, jnp.integer)):
        raise TypeError(f"The jump times must be real numbers, not {given.dtype}.")
    floats, origin = [x for x in both if _is_float(x)], 0
    if len(floats) == 1 and is_traced(both) and not is_traced(floats):
        # Traced integers, such as timestamps, are exact until they become floats.
        origin = int(next((x for x in floats[0] if abs(x) < 2**31), 0))
    widths = [max(x.itemsize, 4) for x in floats]
    dtype = np.dtype(f"f{min(widths)}" if floats else int)
    if not is_traced(t) and _is_float(given):
        warn_of_coarse_jumps(t, dtype)
    dtype = jax.dtypes.canonicalize_dtype(dtype) if is_traced(both) else dtype
    return origin, (given - origin).astype(dtype), (t - origin).astype(dtype)


def _is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def _among_outputs(offsets: jax.Array, outputs: jax.Array, following: Any, same: Any) -> jax.Array:
    """`offsets`, with no rounding that would put a jump on the wrong side of an output."""
    plain, outputs = lax.stop_gradient((offsets, outputs))
    previous, tiny = outputs[jnp.maximum(following - 1, 0)], jnp.finfo(outputs.dtype).tiny
    lowest = jnp.maximum(jnp.nextafter(previous, jnp.full_like(previous, jnp.inf)), tiny)
    placed = jnp.clip(jnp.where(same, jnp.inf, plain), lowest, outputs[following])
    return with_value(placed, offsets)


def _bounds(time: jax.Array, inside: Any, times: Times) -> jax.Array:
    precision, sign = jnp.finfo(time.dtype), times.direction
    # At a jump at time 0, the margin must survive being added to another time, as in `t + 1 > 1`.
    margin = _MARGIN * precision.eps * jnp.where(time == 0, times.offsets[-1], jnp.abs(time))
    before = jnp.where(inside, time - sign * margin, times.end)
    after = jnp.append(times.start, (time + sign * margin)[:-1])
    ends = jnp.minimum(after, before), jnp.maximum(after, before)
    return jnp.clip(jnp.stack(ends, 1), *times.bounds)
