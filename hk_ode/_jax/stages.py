"""Storage for the stages of a step, in a compiled loop or in one that is unrolled while tracing."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import read, write
from .manual_axes import repeat, while_loop

T = TypeVar("T")

_MANY_LANES = 32


class Looped(NamedTuple):
    """Stages in one array, for a compiled loop in which the stage index is traced."""

    k: jax.Array  # (lanes, stages, state)

    def loop(self, indices: range, body: Callable[[Any, T], T], carry: T, idle: Any = 0) -> T:
        """Runs `body` for each index, skipping `idle` initial no-ops. `idle` may be traced."""
        if isinstance(idle, int):
            first, step = indices[idle], indices.step
            return repeat(len(indices) - idle, lambda n, now: body(first + n * step, now), carry)

        def iteration(indexed: tuple[Any, T]) -> tuple[Any, T]:
            i, carry = indexed
            return i + indices.step, body(i, carry)

        first = indices.start + idle * indices.step
        return while_loop(lambda now: now[0] != indices.stop, iteration, (first, carry))[1]

    def row(self, table: np.ndarray, i: Any, dtype: Any) -> Any:
        """`table[i]`, as a `dtype`."""
        return read(jnp.asarray(table[None], dtype), i)[0]

    def get(self, i: Any) -> jax.Array:
        return read(self.k, i)

    def set(self, i: Any, stage: jax.Array) -> "Looped":
        return Looped(write(self.k, i, stage))

    def combine(self, weights: Any) -> jax.Array:
        """Returns a weighted sum of the stages. It avoids a matmul, which accelerators round."""
        weights = jnp.unstack(jnp.asarray(weights, self.k.dtype))
        return _sum([w * x for w, x in zip(weights, jnp.unstack(self.k, axis=1), strict=True)])

    def differences(self) -> "Looped":
        """Returns each stage after the first, less the first."""
        return Looped(self.k[:, 1:] - self.k[:, :1])

    def total(self) -> jax.Array:
        return _sum(jnp.unstack(self.k, axis=1))

    def stacked(self) -> jax.Array:
        return self.k


class Unrolled(NamedTuple):
    """Like `Looped`, but with a static index, so stages are separate and zero weights are free."""

    k: list[jax.Array]

    def loop(self, indices: range, body: Callable[[Any, T], T], carry: T, idle: Any = 0) -> T:
        for i in indices:
            carry = body(i, carry)
        return carry

    def row(self, table: np.ndarray, i: int, dtype: Any) -> Any:
        return table[i].astype(dtype)

    def get(self, i: int) -> jax.Array:
        return self.k[i]

    def set(self, i: int, stage: jax.Array) -> "Unrolled":
        return Unrolled([*self.k[:i], stage, *self.k[i + 1 :]])

    def combine(self, weights: Any) -> jax.Array:
        terms = [w * x for w, x in zip(weights.tolist(), self.k, strict=True) if w]
        return _sum(terms or [jnp.zeros_like(self.k[0])])

    def differences(self) -> "Unrolled":
        return Unrolled([x - self.k[0] for x in self.k[1:]])

    def total(self) -> jax.Array:
        return _sum(self.k)

    def stacked(self) -> jax.Array:
        return jnp.stack(self.k, 1)


Stages = Looped | Unrolled


def stages_of(k: jax.Array, unroll: bool) -> Stages:
    """Wraps `k`, of shape `(lanes, stages, state)`. Unrolling pays off only with many lanes."""
    return Unrolled(list(jnp.unstack(k, axis=1))) if unroll and len(k) >= _MANY_LANES else Looped(k)


def _sum(terms: Sequence[jax.Array]) -> jax.Array:
    return sum(terms[1:], terms[0])
