"""Arithmetic on the user's numbers that avoids overflowing JAX's 32-bit integers."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.trees import is_traced


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def is_integer(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.integer)


def as_array(x: Any) -> Any:
    """Converts `x` to a NumPy array, or a JAX array if traced. Oversized integers become floats."""
    if not is_traced(x):
        array = np.asarray(x)
        is_wide = array.dtype == object and all(isinstance(n, int | float) for n in array.flat)
        return array.astype(float) if is_wide else array
    if isinstance(x, list | tuple):
        parts = list(map(as_array, x))
        if any(is_integer(part) and not fits(part, jnp.result_type(int)) for part in parts):
            x = [part.astype(float) if is_integer(part) else part for part in parts]
    return jnp.asarray(x)


def fits(x: Any, dtype: Any) -> bool:
    """Whether the integers `x` are certain to keep their values when cast to `dtype`."""
    if is_traced(x):
        return np.can_cast(x.dtype, dtype)
    limits = np.iinfo(dtype)
    return limits.min <= int(x.min(initial=0)) and int(x.max(initial=0)) <= limits.max


def distance(a: Any, b: Any) -> Any:
    """Returns `|a - b|` for integers of one dtype. The result is unsigned, so that it fits."""
    xp: Any = jnp if is_traced((a, b)) else np
    unsigned = f"u{a.dtype.itemsize}"
    return xp.subtract(xp.maximum(a, b).astype(unsigned), xp.minimum(a, b).astype(unsigned))


def minus(x: Any, origin: int, dtype: Any) -> Any:
    """`x - origin` as a float `dtype`. Integers are subtracted before they are rounded."""
    if is_float(x):
        return (x - float(origin) if origin else x).astype(dtype)
    xp: Any = jnp if is_traced(x) else np
    nearest = min(max(origin, np.iinfo(x.dtype).min), np.iinfo(x.dtype).max)
    pivot = x.dtype.type(nearest)
    size = distance(x, pivot).astype(dtype)
    return xp.where(x < pivot, -size, size) + float(nearest - origin)


def in_two_parts(x: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """Returns `x` rounded to the float `dtype`, and the rounding error."""
    xp: Any = jnp if is_traced(x) else np
    if is_integer(x):  # Split off the low eight bits, so that no conversion can overflow.
        low = x % 256 if x.dtype.itemsize > 1 else 0 * x
        rounded, high = x.astype(dtype), (x - low).astype(dtype if xp is jnp else float)
        return jnp.asarray(rounded), jnp.asarray(high - rounded + low.astype(dtype), dtype)
    rounded, finite = x.astype(dtype), xp.isfinite(x)
    # On a GPU, XLA would cancel the two conversions and leave no residue.
    kept = jax.lax.optimization_barrier(rounded) if xp is jnp else rounded
    residue = (xp.where(finite, x, 0) - xp.where(finite, kept, 0).astype(x.dtype)).astype(dtype)
    return jnp.asarray(rounded), jax.lax.stop_gradient(jnp.asarray(residue))


def check_count(name: str, value: Any, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a Python integer, not {value!r}.")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}.")
    if int(value) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value:,}.")
