"""Argument checks for flows, and helpers for rows and dtypes."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import SequenceKey


def check_count(name: str, value: Any, minimum: int) -> int:
    is_integer = hasattr(value, "__index__") and not isinstance(value, bool) and np.ndim(value) == 0
    if not is_integer or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_floats(x: Any) -> jax.Array:
    """Converts `x` to an array. Integers go straight to float, as they might overflow int32."""
    kinds = ("integral", "bool")
    is_integer = all(jnp.isdtype(jnp.result_type(leaf), kinds) for leaf in jax.tree.leaves(x))
    return jnp.asarray(x, float if is_integer else None)


def wide_dtype(x: jax.Array) -> np.dtype:
    """Returns the dtype for sums over `x`, which is its own dtype but at least float32."""
    return x.dtype if x.dtype.itemsize >= 4 else np.dtype("float32")


@contextlib.contextmanager
def promoting() -> Iterator[None]:
    """Allows rank and dtype promotion, even if the user has configured JAX to forbid them."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def row_sum(x: jax.Array, event_ndims: int) -> jax.Array:
    return x.sum(tuple(range(x.ndim - event_ndims, x.ndim)))


def align_left(flags: jax.Array, x: jax.Array) -> jax.Array:
    """Reshapes `flags`, which has one entry per row, to broadcast against `x`."""
    return flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim))


def in_row(flags: jax.Array, event_ndims: int) -> jax.Array:
    """Returns, for each row, whether any of its flags is set."""
    return flags.any(tuple(range(flags.ndim - event_ndims, flags.ndim)))


def nan_in(invalid: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(align_left(invalid, x), jnp.nan, x)


def may_have_non_finite_rows(leaf: Any, rows: tuple[int, ...]) -> bool:
    """Returns whether a context leaf has an axis for the rows and may hold non-finite values."""
    if not isinstance(leaf, jax.Array | np.ndarray) or not rows or leaf.shape[:1] != rows[:1]:
        return False
    is_real = jnp.issubdtype(leaf.dtype, jnp.floating)
    return is_real and (isinstance(leaf, jax.core.Tracer) or not np.isfinite(leaf).all())


def context_with_placeholders(context: Any, invalid: jax.Array) -> Any:
    """Puts placeholders in the non-finite parts of `context` that only `invalid` rows use.

    A leaf is taken to be per-row if its leading axes match the rows. Finite values are never
    replaced, because a leaf that all rows share may have such axes by coincidence.
    """

    def sanitized(leaf: Any) -> Any:
        if not may_have_non_finite_rows(leaf, invalid.shape):
            return leaf
        shared = max(n for n in range(invalid.ndim + 1) if leaf.shape[:n] == invalid.shape[:n])
        leaf = jnp.asarray(leaf)
        bad = in_row(~jnp.isfinite(leaf), leaf.ndim - shared)
        return with_placeholders(leaf, bad & ~in_row(~invalid, invalid.ndim - shared))

    return jax.tree.map(sanitized, context)


def with_placeholders(x: jax.Array, invalid: jax.Array) -> jax.Array:
    """Replaces each invalid row of `x` with a copy of a valid row, to keep NaN out of gradients.

    If no row is valid, the placeholder is 0.5, which is in the domain of more functions than 0.
    """
    if not x.size:
        return x
    other = placeholder_row(jax.lax.stop_gradient(x), invalid)
    return jnp.where(align_left(invalid, x), jnp.zeros_like(x) + other, x)


@jax.jit
def placeholder_row(x: jax.Array, invalid: jax.Array) -> jax.Array:
    """Returns the first valid row, or 0.5 if there is none.

    The check for coupled rows exempts this function by name, because no valid row reads its result.
    """
    # Indexing cannot cross a sharded axis, so one reduction carries each row along with its place.
    places = jnp.zeros_like(invalid, int) + jnp.arange(invalid.size).reshape(invalid.shape)
    places = jnp.zeros_like(x, int) + align_left(jnp.where(invalid, invalid.size, places), x)

    def earlier(a: Any, b: Any) -> Any:
        return jax.tree.map(partial(jnp.where, a[0] <= b[0]), a, b)

    axes, none = tuple(range(invalid.ndim)), (invalid.size, jnp.asarray(0.5, x.dtype))
    first, row = jax.lax.reduce((places, x), none, earlier, axes)
    return jnp.expand_dims(jnp.where(first == invalid.size, 0.5, row), axes)


def as_carry(start: Any, result: Any) -> Any:
    """Returns the `start` of a loop, varying over the same mesh axes as the `result` of a step."""
    return jax.tree.map(lambda x, y: jnp.where(True, x, jnp.zeros_like(y)), start, result)


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivative(x: Any, message: str) -> Any:
    """Returns `x` unchanged, and raises a `ValueError` with `message` if it is differentiated."""
    return x


@without_derivative.defjvp
def _refuse(message: str, primals: Any, tangents: Any) -> NoReturn:
    raise ValueError(message)


def infer_event_ndims(y: tuple[int, ...], logp: tuple[int, ...]) -> int:
    """Infers the number of event axes from the shapes of a state and of its log-densities."""
    for rows in (logp, logp[:-1]) if logp[-1:] == (1,) else (logp,):
        if y[: len(rows)] == rows:
            return len(y) - len(rows)
    raise ValueError(
        f"logp has shape {logp}, but needs an entry for each row of y, of shape {y}: "
        f"for example {y[:-1]} or {(*y[:-1], 1)}."
    )


def read_rows(x: Any, logpx: Any, event_ndims: int) -> tuple[jax.Array, Any, tuple[int, ...]]:
    """Returns `x` as floats, `logpx` (or `None`) with one entry per row, and the rows' shape."""
    if not all(
        type(key) is SequenceKey for path, _ in jax.tree.leaves_with_path(x) for key in path
    ):
        raise TypeError(
            f"A flow takes one array, whose last axes are the event, not a {type(x).__name__}. "
            "Join its parts, as with jnp.concatenate(parts, axis=-1)."
        )
    x = as_floats(x)
    if jnp.iscomplexobj(x):
        raise TypeError("A flow needs real x. Stack the real and imaginary parts.")
    if x.ndim < event_ndims:
        raise ValueError(f"x has shape {x.shape}, too few axes for event_ndims={event_ndims}.")
    rows = x.shape[: x.ndim - event_ndims]
    if logpx is None:
        return x, None, rows
    logpx = as_floats(logpx)
    if logpx.shape not in (rows, (*rows, 1)):
        raise ValueError(
            f"logpx has shape {logpx.shape}, but x of shape {x.shape} with event_ndims="
            f"{event_ndims} needs {rows} or {(*rows, 1)}. Pass a context by name: context=..."
        )
    return x, logpx.reshape(rows), rows


def read_fractions(
    times: Any,
    dtype: Any,
    rule: Literal["lie between 0 and 1", "rise between 0 and 1", "rise from 0 to 1"],
    rows: tuple[int, ...] = (),
) -> jax.Array:
    """Validates times that are given as fractions of `T`.

    Their shape is `(times, *rows)`, where any row axis may have size 1. Invalid times raise an
    error if they are concrete, and become NaN if they are traced.
    """
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(times))
    xp: Any = jnp if traced else np
    fractions = xp.asarray(times, dtype)
    fits = all(n in (1, m) for n, m in zip(fractions.shape[1:], rows, strict=False))
    if fractions.ndim != 1 + len(rows) or not fits or not len(fractions):
        axes = f"one axis before the rows {rows}," if rows else "one axis"
        raise ValueError(f"times must have {axes} and some entries, not shape {fractions.shape}.")
    valid = ((fractions >= 0) & (fractions <= 1 + 1e-6)).all()
    if rule != "lie between 0 and 1":
        if len(fractions) < 2:
            raise ValueError("times must hold the start and the end, as [0, 0.5] does.")
        valid &= (xp.diff(fractions) >= 0).all()
    if rule == "rise from 0 to 1":
        valid &= (fractions[0] == 0) & (fractions[-1] >= 1 - 1e-6)
    if not traced and not valid:
        raise ValueError(
            f"times are fractions of T, and must {rule}, also with reverse=True: {fractions}. "
            "A CNF can be solved over part of the interval, but a chain cannot."
        )
    return jnp.where(valid, fractions, jnp.nan) if traced else jnp.asarray(fractions)
