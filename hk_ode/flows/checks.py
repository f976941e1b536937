"""Checks of the arguments of flows, and helpers for their rows and dtypes."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import SequenceKey


def check_count(name: str, value: Any, least: int) -> int:
    whole = hasattr(value, "__index__") and not isinstance(value, bool) and np.ndim(value) == 0
    if not whole or value < least:
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def as_floats(x: Any) -> jax.Array:
    """`x` as an array. Integers become floats directly, since JAX's own may be too narrow."""
    kinds = ("integral", "bool")
    is_whole = all(jnp.isdtype(jnp.result_type(leaf), kinds) for leaf in jax.tree.leaves(x))
    return jnp.asarray(x, float if is_whole else None)


def wide_dtype(x: jax.Array) -> np.dtype:
    """The dtype for sums over `x`: its own, or float32 if that is wider."""
    return x.dtype if x.dtype.itemsize >= 4 else np.dtype("float32")


@contextlib.contextmanager
def promoting() -> Iterator[None]:
    """For formulas that mean to broadcast and to mix dtypes, where a user has set JAX to refuse."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def row_sum(x: jax.Array, event_ndims: int) -> jax.Array:
    return x.sum(tuple(range(x.ndim - event_ndims, x.ndim)))


def align_left(flags: jax.Array, x: jax.Array) -> jax.Array:
    """`flags`, which has an entry for each row, shaped to broadcast against `x`."""
    return flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim))


def in_row(flags: jax.Array, event_ndims: int) -> jax.Array:
    """Whether any of each row's flags is set."""
    return flags.any(tuple(range(flags.ndim - event_ndims, flags.ndim)))


def nan_in(lost: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.where(align_left(lost, x), jnp.nan, x)


def may_spoil_rows(leaf: Any, rows: tuple[int, ...]) -> bool:
    """Whether this leaf of a context has an axis for the rows, and is not known to be finite."""
    if not isinstance(leaf, jax.Array | np.ndarray) or not rows or leaf.shape[:1] != rows[:1]:
        return False
    is_real = jnp.issubdtype(leaf.dtype, jnp.floating)
    return is_real and (isinstance(leaf, jax.core.Tracer) or not np.isfinite(leaf).all())


def context_with_stand_ins(context: Any, lost: jax.Array) -> Any:
    """`context`, with stand-ins for its non-finite parts that belong only to `lost` rows.

    A leaf belongs to the rows that its leading axes match. Finite values stay, since a leaf that
    all rows share may have such axes by chance.
    """

    def spared(leaf: Any) -> Any:
        if not may_spoil_rows(leaf, lost.shape):
            return leaf
        shared = max(n for n in range(lost.ndim + 1) if leaf.shape[:n] == lost.shape[:n])
        leaf = jnp.asarray(leaf)
        bad = in_row(~jnp.isfinite(leaf), leaf.ndim - shared)
        return with_stand_ins(leaf, bad & ~in_row(~lost, lost.ndim - shared))

    return jax.tree.map(spared, context)


def with_stand_ins(x: jax.Array, lost: jax.Array) -> jax.Array:
    """`x`, with a copy of another row in place of each lost one, so that no gradient meets a NaN.

    If all are lost, 0.5 stands in, which is in the domain of more functions than 0 is.
    """
    if not x.size:
        return x
    other = stand_in_row(jax.lax.stop_gradient(x), lost)
    return jnp.where(align_left(lost, x), jnp.zeros_like(x) + other, x)


@jax.jit
def stand_in_row(x: jax.Array, lost: jax.Array) -> jax.Array:
    """The check for coupled rows knows this by its name, since no row that is kept reads it."""
    # A masked sum picks the first row that is left, since indexing cannot cross a sharded axis.
    places = jnp.zeros_like(lost, int) + jnp.arange(lost.size).reshape(lost.shape)
    places = jnp.where(lost, lost.size, places)
    first = jnp.where(align_left(places == places.min(), x), x, 0)
    return jnp.where(lost.all(), 0.5, first.sum(tuple(range(lost.ndim)), keepdims=True))


@partial(jax.custom_jvp, nondiff_argnums=(1,))
def without_derivative(x: Any, message: str) -> Any:
    """`x`, which raises a `ValueError` with this message if it is differentiated."""
    return x


@without_derivative.defjvp
def _refuse(message: str, primals: Any, tangents: Any) -> NoReturn:
    raise ValueError(message)


def infer_event_ndims(y: tuple[int, ...], logp: tuple[int, ...]) -> int:
    """From the shapes of rows and of their log-densities."""
    for rows in (logp, logp[:-1]) if logp[-1:] == (1,) else (logp,):
        if y[: len(rows)] == rows:
            return len(y) - len(rows)
    raise ValueError(
        f"logp has shape {logp}, but needs an entry for each row of y, of shape {y}: "
        f"for example {y[:-1]} or {(*y[:-1], 1)}."
    )


def read_rows(x: Any, logpx: Any, event_ndims: int) -> tuple[jax.Array, Any, tuple[int, ...]]:
    """Returns `x` as floats, `logpx` (or `None`) with one entry a row, and the rows' shape."""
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
    """Checks fractions of `T`, `(times, *rows)` or 1 for any of the rows' axes.

    Bad ones raise, or become NaN if traced.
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
            "A CNF can solve a part of the way, but a chain cannot."
        )
    return jnp.where(valid, fractions, jnp.nan) if traced else jnp.asarray(fractions)
