"""What every solver is given and must provide."""

import abc
import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .field import Field
from .solution import Solution


class Control(NamedTuple):
    """Checked options of a solve, and the sizes of the leaves that make up its state vector."""

    rtol: float
    atol: float
    mxstep: int
    hmax: float
    sizes: tuple[int, ...]

    def leaf_norms(self, x: jax.Array) -> list[jax.Array]:
        """The root mean square of each leaf along the last axis."""
        squares = jnp.square(jnp.abs(x))
        edges = itertools.pairwise(itertools.accumulate(self.sizes, initial=0))
        return [jnp.sqrt(squares[..., a:b].mean(-1)) for a, b in edges if b > a]

    def norm(self, x: jax.Array) -> jax.Array:
        """The worst leaf's norm, so that a large leaf cannot hide the error of a small one."""
        return functools.reduce(jnp.maximum, self.leaf_norms(x))


class Solver(abc.ABC):
    """The type of `solver=`. It is not meant to be subclassed outside this package."""

    @abc.abstractmethod
    def _integrate(
        self, field: Field, control: Control, consts: list[Any], y0: jax.Array, times: jax.Array
    ) -> Solution:
        """Solves for a state vector. There are two or more `times`, from 0 and never decreasing."""

    def _unmoved(self, ys: Any) -> Solution:
        """The solution of a solve that took no step."""
        zero = jnp.zeros((), jnp.int32)
        return Solution(ys, zero, zero, zero)


def spoil(x: jax.Array, bad: jax.Array) -> jax.Array:
    """`x` with NaN where `bad`, matched from the left. As a product, it spoils derivatives too."""
    return x * from_left(jnp.where(bad, jnp.nan, 1).astype(x.dtype), x)


def keep(x: jax.Array, wanted: jax.Array) -> jax.Array:
    """`x` where `wanted`, matched from the left, and 0 elsewhere, whatever stood there."""
    return jnp.where(from_left(wanted, x), x, jnp.zeros((), x.dtype))


def from_left(flags: jax.Array, x: jax.Array) -> jax.Array:
    """`flags` shaped to broadcast against the leading axes of `x`."""
    return flags.reshape(flags.shape + (1,) * (x.ndim - flags.ndim))


def read_cotangent(ys_bar: jax.Array, reached: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Applies the failure contract to the cotangent of a solve that got `reached` outputs.

    Returns the cotangent of those outputs alone, the last output that the gradient needs, and
    whether the gradient depends on an output that was not reached.
    """
    index = jnp.arange(ys_bar.shape[-2])
    got = index < reached[..., None]
    used = (ys_bar != 0).any(-1)
    # A zero cotangent can have a derivative, so a good solve always needs all its outputs.
    last = jnp.where(got[..., -1], index[-1], jnp.where(got & used, index, 0).max(-1))
    return keep(ys_bar, got), last, (used & ~got).any(-1)
