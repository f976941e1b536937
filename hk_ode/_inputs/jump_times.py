"""Checks the times of `Jumps`, removes their padding and places them among the output times."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name

from .._jax.arrays import with_value
from .._jax.shapes import require_known_size
from .._jax.trees import is_traced
from .events import Jumps
from .numbers import as_array, distance, fits, is_float, is_integer, minus
from .resolution import JUMP_TIME, ends_of, is_unresolved, why_unresolved
from .times import Times

# The time passed to the field stays this many rounding errors away from a jump, so that an
# expression such as `floor(t / period)` also falls on the correct side.
_MARGIN = 4


class JumpTimes(NamedTuple):
    """Entry `n` of each array describes the `n`-th jump within the span. Padding comes last."""

    indices: jax.Array  # Indices into the user's jump times.
    time: jax.Array
    offsets: jax.Array  # Offsets from the initial time, then at least one infinite padding entry.
    # The range of times that the field may see between the previous jump and this jump.
    bounds: jax.Array
    valid: jax.Array  # False for traced times that are NaN, out of order or rounded too coarsely.

    def clock(self, times: Times, offset: jax.Array, n: jax.Array) -> jax.Array:
        """Returns the user's time at `offset`, clipped to lie between jumps `n - 1` and `n`."""
        time = times.at(offset)
        return with_value(jnp.clip(time, *self.bounds[n]), time)

    def for_update(self, n: jax.Array) -> jax.Array:
        """Returns the time of jump `n`, tagged so that an update's graph shows if it is read."""
        return checkpoint_name(self.time[n], JUMP_TIME)


def read_jump_times(jumps: Any, t: Any, times: Times) -> JumpTimes:
    """Checks the jump times against the output times `t`. Invalid times raise unless traced."""
    if not isinstance(jumps, Jumps):
        raise TypeError(
            f"jumps must be a single hk_ode.Jumps(times), not {jumps!r}. For several kinds of "
            "jump, merge their times in order and use the index that the update receives to tell "
            "them apart."
        )
    traced = is_traced((jumps.times, t))
    xp: Any = jnp if traced else np
    origin, given, t, resolved = _comparable(jumps.times, t)
    given, t = xp.asarray(given), xp.asarray(t)
    sign = xp.where(t[-1] >= t[0], 1, -1).astype(t.dtype)
    inside = (sign * given >= sign * t[0]) & (sign * given <= sign * t[-1]) & xp.isfinite(given)

    # Append an entry that is outside the span, so that every lane's jumps end with padding. The
    # search finds the n-th jump inside the span, or else that entry. It is much faster than a sort.
    index = xp.searchsorted(inside.cumsum(dtype="i4"), xp.arange(1, len(given) + 2, dtype="i4"))
    inside = xp.append(inside, False)[index]
    time = xp.where(inside, xp.append(given, t[-1])[index], t[-1])
    in_order = sign * time[1:] >= sign * time[:-1]
    valid = in_order.all() & ~xp.isnan(given).any()
    if not traced and not valid:
        i, j = np.minimum(index[in_order.argmin() :][:2], len(given) - 1)
        cause = f"times[{i}] = {given[i]} is followed by {given[j]}"
        raise ValueError(
            f"The jump times must be ordered like t, from {t[0]} to {t[-1]}, but "
            f"{'one is NaN' if np.isnan(given).any() else cause}. Sort them, and pad with inf."
        )

    dtype = times.offsets.dtype
    offsets = sign * (time - t[0]) if is_float(t) else distance(time, t[0])
    offsets = jnp.asarray(offsets.astype(dtype))
    search = {"method": "compare_all"} if traced and t.size * time.size <= 2**16 else {}
    following = xp.searchsorted(sign * t, sign * time, **search)
    offsets = _among_outputs(offsets, times.offsets, following, t[following] == time)
    time = jnp.asarray(time.astype(dtype) + float(origin))
    return JumpTimes(
        indices=jnp.where(inside, jnp.asarray(index, jnp.int32), 0),
        time=time,
        offsets=jnp.where(inside, offsets, jnp.inf),
        bounds=lax.stop_gradient(_bounds(time, inside, times)),
        valid=jnp.asarray(valid & resolved),
    )


def _comparable(given: Any, t: Any) -> tuple[int, Any, Any, Any]:
    """Converts jump and output times to the coarser of their dtypes, so 0.7 equals `float32(0.7)`.

    Returns an origin, the jump times and the output times measured from that origin, and whether
    the dtype resolves the span. If it does not and the output times are concrete, raises instead.
    """
    given, t = both = [as_array(x) for x in (given, t)]
    if given.ndim != 1:
        raise ValueError(
            f"The jump times must be a sequence, such as [1.5], not of shape {given.shape}. "
            "For times that differ between examples, vmap the call."
        )
    require_known_size(given.size, "jump times", "inf")
    if not (is_float(given) or is_integer(given)):
        raise TypeError(f"The jump times must be real numbers, not {given.dtype}.")
    floats, traced = [x for x in both if is_float(x)], is_traced(both)
    whole = jnp.result_type(int) if traced else np.dtype(int)
    if not floats and all(fits(x, whole) for x in both):
        return 0, given.astype(whole), t.astype(whole), True

    dtype = np.dtype(f"f{min((max(x.itemsize, 4) for x in floats), default=8)}")
    # Integers, such as timestamps, are exact until they become floats.
    is_exact = len(floats) < 2 and dtype == np.float64 and not is_traced(floats)
    origin = _near_start(given, t) if is_exact else 0
    dtype = jax.dtypes.canonicalize_dtype(dtype) if traced else dtype
    resolved = True
    if given.size and any(x.dtype != dtype for x in both):
        first, last, span = lax.stop_gradient(ends_of(t)) if is_traced(t) else ends_of(t)
        ends = first - float(origin), last - float(origin), span
        resolved = ~is_unresolved(ends, dtype)
        if not is_traced(t) and not resolved:
            raise ValueError(
                f"The jump times and t are compared as {dtype}, but {why_unresolved(ends, dtype)}"
                ". Measure all times from t[0], or pass both as integers or as float64."
            )
    return origin, minus(given, origin, dtype), minus(t, origin, dtype), resolved


def _near_start(given: Any, t: Any) -> int:
    """Returns `t[0]` or, if that is traced, a concrete jump time that fits its dtype, or else 0."""
    if not is_traced(t):
        return int(t[0])
    limits = np.iinfo(t.dtype)
    known = [] if is_traced(given) else given.tolist()
    return int(next((time for time in known if limits.min <= time <= limits.max), 0))


def _among_outputs(offsets: jax.Array, outputs: jax.Array, following: Any, same: Any) -> jax.Array:
    """Adjusts `offsets` so that rounding puts no jump on the wrong side of an output time."""
    plain, outputs = lax.stop_gradient((offsets, outputs))
    previous, tiny = outputs[jnp.maximum(following - 1, 0)], jnp.finfo(outputs.dtype).tiny
    lowest = jnp.maximum(jnp.nextafter(previous, jnp.full_like(previous, jnp.inf)), tiny)
    placed = jnp.clip(jnp.where(same, jnp.inf, plain), lowest, outputs[following])
    return with_value(placed, offsets)


def _bounds(time: jax.Array, inside: Any, times: Times) -> jax.Array:
    precision, sign = jnp.finfo(time.dtype), times.direction
    # At a jump at time 0, the margin must survive being added to another time, as in `t + 1 > 1`.
    margin = _MARGIN * precision.eps * jnp.where(time == 0, times.span, jnp.abs(time))
    before = jnp.where(inside, time - sign * margin, times.end)
    after = jnp.append(times.start, (time + sign * margin)[:-1])
    ends = jnp.minimum(after, before), jnp.maximum(after, before)
    return jnp.clip(jnp.stack(ends, 1), *times.bounds)
