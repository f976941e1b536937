"""Tolerances and step limits, with their defaults, and the norms in which errors are measured."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.packing import Packing
from .._jax.shapes import known_or_large
from .events import Resets
from .numbers import check_count
from .state import StateTree

Norm = Literal["max", "rms"]

# Maps a minimum number of mantissa bits in the field to the default tolerance.
_DEFAULT_TOLERANCES = {52: 1.4e-8, 21: 1e-6, 15: 1e-5, 10: 1e-4, 0: 1e-3}
_MAX_DENSE_STEPS = 2**20


class Options(NamedTuple):
    """The checked options of a solve, and the layout of its state vector."""

    rtol: float
    atol: tuple[float | tuple[float, ...], ...]  # Per leaf: one value, or one per entry.
    mxstep: int
    hmax: float
    leaf_sizes: tuple[int, ...]
    dtype: np.dtype  # The real dtype that corresponds to the state vector's dtype.
    field_eps: float  # The relative rounding error of the field.
    resets: Resets | None = None
    rtol_is_default: bool = False
    atol_is_default: bool = False  # If true, `atol` is a fraction of each entry's magnitude.
    has_kinks: bool = False  # Whether the derivative of the field may jump within a step.
    # Whether a jump of the field, other than at a located switch, would make a derivative wrong.
    checks_steepness: bool = False
    may_be_endless: bool = False  # Whether the last time is infinite, or traced.
    seeks_rest: bool = False  # Whether such a solve may end at a steady state.
    min_steps: int = 1  # The minimum number of steps that an adaptive solver takes over the span.
    rms_factor: float = 1  # Each leaf's root mean square is held to this fraction of the tolerance.
    # The largest divisor of the tolerance for a step that is a small part of the span.
    max_short_step_divisor: float = 1
    # The number of leading entries whose `atol` shrinks if their mean magnitude is far below 1.
    scaled_entries: int = 0
    dense: int = 0  # The maximum number of steps stored for `Solution.evaluate`.

    @property
    def size(self) -> int:
        return sum(self.leaf_sizes)

    @property
    def moving_size(self) -> int:
        """The size of the state vector, excluding the levels of any switches."""
        switches = self.resets and self.resets.switches
        return self.size - (switches.size if switches else 0)

    @property
    def min_atol(self) -> float:
        return min(float(np.min(atol)) for atol in self.atol)

    def with_resets(self, resets: Resets | None) -> "Options":
        """Sets `resets`. Switch levels become an extra leaf, which is constant and has no error."""
        if resets is None or resets.switches is None:
            return self._replace(resets=resets)
        sizes = *self.leaf_sizes, resets.switches.size
        return self._replace(
            resets=resets, leaf_sizes=sizes, atol=(*self.atol, max(self.min_atol, self.rtol))
        )

    def atols(self, shape: tuple[int, ...]) -> jax.Array:
        """Returns the `atol` of each entry, broadcast to states of `shape`."""
        if len(set(self.atol)) == 1 and isinstance(self.atol[0], float):
            return jnp.full(shape, self.atol[0], self.dtype)
        pairs = zip(self.atol, self.leaf_sizes, strict=True)
        leaves = [jnp.full(size, np.array(atol), self.dtype) for atol, size in pairs]
        return jnp.broadcast_to(jnp.concatenate(leaves), shape)

    def norm(self, x: jax.Array, kind: Norm) -> jax.Array:
        """Reduces the last axis to its largest magnitude, or the largest RMS of any leaf."""
        if kind == "max":
            return jnp.where(jnp.isnan(x), jnp.inf, jnp.abs(x)).max(-1)
        squares = jnp.square(jnp.abs(x))
        edges = itertools.pairwise(itertools.accumulate(self.leaf_sizes, initial=0))
        means = [squares[..., a:b].mean(-1) for a, b in edges if b > a]
        return jnp.sqrt(functools.reduce(jnp.maximum, means))


def read_options(
    state: StateTree, rtol: Any, atol: Any, mxstep: Any, hmax: Any, field_bits: int = 52
) -> Options:
    """Checks the options. Default tolerances follow the precision of the state and the field."""
    packing = Packing.of(state.leaves)
    precision = jnp.finfo(packing.dtype)
    bits = min(field_bits, precision.nmant)
    default = next(tolerance for least, tolerance in _DEFAULT_TOLERANCES.items() if bits >= least)
    if all(jnp.finfo(dtype).bits <= 16 for dtype in packing.dtypes):
        default = _DEFAULT_TOLERANCES[0]

    def given(tolerance: Any) -> Any:
        if tolerance is None:
            return default
        return tolerance(default) if callable(tolerance) else tolerance

    rtol_is_default, atol_is_default = rtol is None, atol is None
    rtol, atols = _number("rtol", given(rtol)), _leaf_atols(state, atol, given)
    for entry in (entry for atol in atols for entry in np.unique(atol)):
        if not (min(rtol, entry) >= 0 and 0 < rtol + entry < math.inf):
            raise ValueError(
                f"rtol and atol must be finite, non-negative and not both 0; got {rtol} and "
                f"{entry}."
            )
    mxstep, hmax = _number("mxstep", mxstep), _number("hmax", hmax)
    if not mxstep >= 1:
        raise ValueError(f"mxstep must be at least 1, not {mxstep}.")
    if not hmax > 0:
        raise ValueError(f"hmax must be positive, even when time runs backwards, not {hmax}.")
    # Errors are divided by atol + rtol |y|, which must not be 0 where an entry of y is.
    atols = [np.maximum(atol, float(precision.tiny)) for atol in atols]
    return Options(
        rtol=rtol,
        atol=tuple(tuple(atol.tolist()) if atol.size > 1 else atol.item() for atol in atols),
        mxstep=int(min(mxstep, 2**29)),
        hmax=hmax,
        leaf_sizes=packing.sizes,
        dtype=precision.dtype,
        field_eps=2.0**-bits,
        rtol_is_default=rtol_is_default,
        atol_is_default=atol_is_default,
    )


def read_dense(dense: Any, size: int) -> int:
    """Returns the number of steps to store. `True` means 4096, or fewer for a large state."""
    if isinstance(dense, bool | np.bool_):
        return int(np.clip(2**22 // max(known_or_large(size), 1), 128, 4096)) if dense else 0
    check_count("dense", dense, _MAX_DENSE_STEPS)
    return int(dense)


def _leaf_atols(state: StateTree, atol: Any, given: Callable[[Any], Any]) -> list[np.ndarray]:
    """Returns the `atol` of each leaf of the state: one number, or a vector with one per entry."""
    try:
        tree = given(None) if atol is None else atol
        leaves = jax.tree.leaves(jax.tree.broadcast(state.arranged(tree), state.tree))
        pairs = list(zip(leaves, state.leaves, strict=True))
    except ValueError as error:
        raise TypeError(
            f"atol must be a number or a pytree like the state, {state.structure}, not {atol!r}."
        ) from error
    atols = []
    for path, (leaf, y) in zip(state.paths, pairs, strict=True):
        array = _numbers(f"atol{path}", given(leaf))
        trailing = zip(array.shape[::-1], y.shape[::-1], strict=False)
        if array.ndim > y.ndim or any(n not in (1, m) for n, m in trailing):
            raise TypeError(
                f"atol{path} has shape {array.shape}, which does not broadcast to the shape of "
                f"y0{path}, {y.shape}. Pass one number, or one per entry."
            )
        if array.size != 1 and jax.export.is_symbolic_dim(y.size):
            raise ValueError(
                f"jax.export has left the size of y0{path} symbolic, so atol{path} must be one "
                "number. Split the leaf, or vmap the solve over the symbolic axis."
            )
        entries = array if array.size == 1 else np.broadcast_to(array, y.shape)
        atols.append(entries.ravel() if entries.size else np.ones(1))
    return atols


def _numbers(name: str, value: Any) -> np.ndarray:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} cannot be traced. Pass a Python number, or make it static in jit.")
    if np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be real, not {value!r}.")
    return np.asarray(value, float)


def _number(name: str, value: Any) -> float:
    if np.ndim(value) != 0:
        raise TypeError(f"{name} must be a real scalar, not {value!r}.")
    return float(_numbers(name, value))
