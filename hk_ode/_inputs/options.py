"""Tolerances and step limits, with their defaults, and the norm in which errors are measured."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._jax.packing import Packing


class Options(NamedTuple):
    """Checked options of a solve, and the sizes of the leaves that make up its state vector."""

    rtol: float
    atol: float
    mxstep: int
    hmax: float
    leaf_sizes: tuple[int, ...]

    def leaf_norms(self, x: jax.Array) -> list[jax.Array]:
        """The root mean square of each leaf along the last axis."""
        squares = jnp.square(jnp.abs(x))
        edges = itertools.pairwise(itertools.accumulate(self.leaf_sizes, initial=0))
        return [jnp.sqrt(squares[..., a:b].mean(-1)) for a, b in edges if b > a]

    def norm(self, x: jax.Array) -> jax.Array:
        """The worst leaf's norm, so that a large leaf cannot hide the error of a small one."""
        return functools.reduce(jnp.maximum, self.leaf_norms(x))


def read_options(packing: Packing, rtol: Any, atol: Any, mxstep: Any, hmax: Any) -> Options:
    """Checks the options. Tolerances that are `None` follow the precision of the state."""
    bits = {jnp.finfo(dtype).bits for dtype in packing.dtypes}
    default = 1.4e-8 if min(bits) == 64 else 1e-6 if max(bits) >= 32 else 1e-3
    rtol = default if rtol is None else _number("rtol", rtol)
    atol = default if atol is None else _number("atol", atol)
    mxstep, hmax = _number("mxstep", mxstep), _number("hmax", hmax)
    if not (min(rtol, atol) >= 0 and 0 < rtol + atol < math.inf):
        raise ValueError(
            f"rtol and atol must be finite, not negative and not both 0; got {rtol} and {atol}."
        )
    if not mxstep >= 1:
        raise ValueError(f"mxstep must be at least 1, not {mxstep}.")
    if not hmax > 0:
        raise ValueError(f"hmax must be positive, also when time runs backwards, not {hmax}.")
    # Errors are divided by atol + rtol |y|, which must not be 0 where an entry of y is.
    atol = max(atol, math.sqrt(jnp.finfo(packing.dtype).tiny))
    return Options(rtol, atol, int(min(mxstep, 2**29)), hmax, packing.sizes)


def _number(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} cannot be traced. Pass a Python number, or make it static in jit.")
    if np.ndim(value) != 0 or np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be one real number, not {value!r}.")
    return float(value)
