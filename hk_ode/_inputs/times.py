"""Output times. Solvers see only the offset from the initial time, which never decreases."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.arrays import with_value
from .._jax.precision import widest
from .._jax.shapes import require_known_size
from .._jax.trees import is_traced
from .numbers import as_array, distance, in_two_parts, is_float, is_integer


class Times(NamedTuple):
    """The output times as offsets from the initial time, with the data to convert them back."""

    offsets: jax.Array  # |t - t[0]|
    start: jax.Array
    end: jax.Array
    bounds: tuple[jax.Array, jax.Array]  # `start` and `end`, sorted and with no derivative.
    direction: jax.Array  # 1 or -1
    valid: jax.Array  # False for traced times that are not finite and monotonic, or too coarse.
    residue: jax.Array  # The rounding error of `start`.
    coarseness: jax.Array | None = None  # Float spacing divided by the span, if it may matter.

    @property
    def span(self) -> jax.Array:
        return finite_span(self.offsets)

    def at(self, offset: jax.Array) -> jax.Array:
        """Returns the user's time, clipped to the span. Clipping does not affect the derivative."""
        time = self.start + self.direction * offset
        return with_value(jnp.clip(time, *self.bounds), time)


def last_finite(offsets: Any) -> Any:
    xp: Any = jnp if isinstance(offsets, jax.Array) else np
    return xp.where(xp.isinf(offsets), 0, offsets).max(-1)


def finite_span(offsets: Any) -> Any:
    """Returns the last finite offset, or 1 if that is 0 and an infinite offset follows."""
    xp: Any = jnp if isinstance(offsets, jax.Array) else np
    last = last_finite(offsets)
    return xp.where(xp.isinf(offsets[..., -1]) & (last == 0), 1, last)


def is_endless(t: Any) -> bool | None:
    """Whether the last of the checked times `t` is infinite, or `None` if it is traced."""
    last = t[-1] if isinstance(t, list | tuple) or not is_traced(t) else t
    return None if is_traced(last) else bool(np.isinf(as_array(last)))


def read_times(t: Any, dtype: np.dtype) -> Times:
    """Checks `t` and casts it to `dtype` or wider. Invalid times raise unless they are traced."""
    traced = is_traced(t)
    if jnp.issubdtype(getattr(t, "dtype", int), jnp.floating):
        dtype = widest(dtype, jax.dtypes.canonicalize_dtype(t.dtype))
    xp: Any = jnp if traced else np
    t = as_array(t)
    if t.ndim != 1 or t.size == 0:
        raise ValueError(
            f"t must be a sequence of one or more times, such as [0, 1], not of shape {t.shape}. "
            "For times that differ between examples, vmap the call."
        )
    require_known_size(t.size, "output times", "their last time")
    first = t[0]
    if is_float(t):
        t = t.astype(dtype if traced else np.float64)
    elif not is_integer(t):
        raise TypeError(f"t must hold real numbers, not {t.dtype}.")

    rising = t[-1] >= t[0]
    with np.errstate(invalid="ignore", over="ignore"):
        offsets = xp.where(rising, t - t[0], t[0] - t) if is_float(t) else distance(t, t[0])
        offsets = offsets.astype(dtype)
    in_order = xp.where(rising, t[1:] >= t[:-1], t[1:] <= t[:-1])
    finite = (xp.isfinite(offsets) | xp.isinf(t)).all() & xp.isfinite(t[0])
    if not traced and not finite:
        raise ValueError(
            f"The times must be finite in {dtype}, but t = {t}. Only the last time may be inf."
        )
    if not traced and not in_order.all():
        i = in_order.argmin()
        raise ValueError(
            f"The times are not monotonic: t runs from {t[0]} to {t[-1]}, but t[{i}] = {t[i]} is "
            f"followed by {t[i + 1]}. Sort them; to pad a series, repeat its last time."
        )
    parts = offsets, t[0], t[-1], xp.where(rising, 1, -1)
    offsets, start, end, direction = (jnp.asarray(part.astype(dtype)) for part in parts)
    valid = jnp.asarray(finite & in_order.all())
    bounds = lax.stop_gradient((jnp.minimum(start, end), jnp.maximum(start, end)))
    return Times(offsets, start, end, bounds, direction, valid, in_two_parts(first, dtype)[1])
