"""What all flows share: the call protocol, densities, sampling and chaining."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import haiku as hk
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


def read_rows(x: Any, logpx: Any, event_ndims: int) -> tuple[jax.Array, Any, tuple[int, ...]]:
    """Returns `x` as floats, `logpx` (or `None`) with one entry a row, and the rows' shape."""
    if not all(
        type(key) is SequenceKey for path, _ in jax.tree.leaves_with_path(x) for key in path
    ):
        raise TypeError(
            f"A flow takes one array, whose last axes are the event, not a {type(x).__name__}. "
            "Join its parts, as with jnp.concatenate(parts, axis=-1)."
        )
    x = jnp.asarray(x)
    if jnp.iscomplexobj(x):
        raise TypeError("A flow needs real x. Stack the real and imaginary parts.")
    x = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(float)
    if x.ndim < event_ndims:
        raise ValueError(f"x has shape {x.shape}, too few axes for event_ndims={event_ndims}.")
    rows = x.shape[: x.ndim - event_ndims]
    if logpx is None:
        return x, None, rows
    logpx = jnp.asarray(logpx)
    if logpx.shape not in (rows, (*rows, 1)):
        raise ValueError(
            f"logpx has shape {logpx.shape}, but x of shape {x.shape} with event_ndims="
            f"{event_ndims} needs {rows} or {(*rows, 1)}. Pass a context by name: context=..."
        )
    return x, logpx.reshape(rows), rows


def read_shares(times: Any, dtype: Any, whole_way: bool) -> jax.Array:
    """Checks shares of the way along a flow. Bad ones raise, or become NaN if they are traced."""
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(times))
    xp: Any = jnp if traced else np
    shares = xp.asarray(times, dtype)
    if shares.ndim != 1 or shares.size == 0:
        raise ValueError(f"times must have one axis and some entries, not shape {shares.shape}.")
    valid = ((shares >= 0) & (shares <= 1 + 1e-6)).all()
    if whole_way:
        valid &= (shares[0] == 0) & (shares[-1] >= 1 - 1e-6) & (xp.diff(shares) >= 0).all()
    if not traced and not valid:
        rule = "rise from 0 to 1" if whole_way else "lie between 0 and 1"
        raise ValueError(f"times are shares of the way, whatever T is, and must {rule}: {shares}.")
    return jnp.where(valid, shares, jnp.nan) if traced else jnp.asarray(shares)


class Flow(hk.Module):
    """An invertible map from data to standard normal noise."""

    event_ndims: int

    def __call__(
        self,
        x: Any,
        logpx: Any = None,
        *,
        context: Any = None,
        reverse: bool = False,
        is_training: bool = False,
        divergence: str | None = None,
    ) -> Any:
        raise NotImplementedError

    def log_prob(
        self,
        x: Any,
        *,
        context: Any = None,
        is_training: bool = False,
        divergence: str | None = None,
    ) -> jax.Array:
        """The log-density of each row of `x`: an estimate, unless the divergence is exact."""
        x, _, rows = read_rows(x, None, self.event_ndims)
        zeros = jnp.zeros(rows, wide_dtype(x))
        z, change = self(x, zeros, context=context, is_training=is_training, divergence=divergence)
        base = -0.5 * (z.astype(change.dtype) ** 2 + math.log(2 * math.pi))
        return row_sum(base, self.event_ndims) - change

    def sample(self, shape: Sequence[int], *, context: Any = None, dtype: Any = float) -> jax.Array:
        """Draws an array of `shape`, event axes included."""
        if np.ndim(shape) != 1:
            raise TypeError(
                f"sample takes the shape of its result, event axes included, not {shape!r}: "
                f"for rows of size d, write sample(({shape}, d))."
            )
        noise = jax.random.normal(hk.next_rng_key(), tuple(shape), dtype)
        return self(noise, context=context, reverse=True)


class SequentialFlow(Flow):
    """Flows applied one after another, and in the opposite order in reverse.

    >>> import haiku as hk, hk_ode, jax, jax.numpy as jnp
    >>> @hk.transform_with_state
    ... def log_prob(x):
    ...     cnf = hk_ode.CNF(hk_ode.ODEfunc(hk_ode.ODEnet([16])))
    ...     return hk_ode.SequentialFlow([hk_ode.MovingBatchNorm(), cnf]).log_prob(x)
    >>> params, state = log_prob.init(jax.random.key(0), jnp.ones((5, 2)))
    >>> sorted(state["moving_batch_norm"])
    ['mean', 'var']
    """

    def __init__(self, flows: Sequence[Any], name: str | None = None):
        super().__init__(name=name)
        self._flows = tuple(flows)
        ndims = {flow.event_ndims for flow in self._flows if hasattr(flow, "event_ndims")}
        if len(ndims) > 1:
            raise ValueError(f"All flows need the same event_ndims, but they have {sorted(ndims)}.")
        self.event_ndims = ndims.pop() if ndims else 1

    def __call__(
        self,
        x: Any,
        logpx: Any = None,
        *,
        context: Any = None,
        reverse: bool = False,
        is_training: bool = False,
        divergence: str | None = None,
    ) -> Any:
        """Returns `z`, or `(z, logpz)` if `logpx` is given, as `CNF` does."""
        x, logpx, _ = read_rows(x, logpx, self.event_ndims)
        options = {"context": context, "reverse": reverse, "is_training": is_training}
        if divergence is not None:
            options["divergence"] = divergence
        for flow in self._flows[::-1] if reverse else self._flows:
            if logpx is None:
                x = flow(x, **options)
            else:
                x, logpx = flow(x, logpx, **options)
        return x if logpx is None else (x, logpx)
