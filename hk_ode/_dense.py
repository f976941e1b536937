"""Dense output: the solution as one polynomial per step, stored by its values at a few nodes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._inputs.numbers import as_array, in_two_parts, is_float, is_integer
from ._inputs.times import Times
from ._jax.arrays import nan_where, select, with_value, zero_unless
from ._jax.packing import Packing


class Pieces(NamedTuple):
    """The polynomial pieces, one entry per step. Times are offsets from the initial time."""

    start: Any
    end: Any
    y: Any  # The state at the start of the step. It has no derivative.
    changes: Any  # The change from `y` to each node. It carries the derivative of the state.


def nodes_of(count: int) -> np.ndarray:
    """Chebyshev nodes as fractions of a step. They exclude the ends, where the state may jump."""
    return (1 - np.cos(np.pi * (np.arange(count) + 0.5) / count)) / 2


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DenseSolution:
    pieces: Pieces
    count: jax.Array  # The number of pieces in use.
    last: jax.Array  # The last output, which applies after a terminal event or a steady state.
    start: jax.Array  # `start`, `residue` and `direction` are as in `Times`.
    residue: jax.Array
    direction: jax.Array
    span: jax.Array
    packing: Packing = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(default=None, metadata={"static": True})

    @classmethod
    def constant(cls, y: jax.Array, times: Times, packing: Packing) -> "DenseSolution":
        zero = jnp.zeros_like(times.start, shape=1)
        pieces = Pieces(zero, zero, y[None], jnp.zeros_like(y, shape=(1, 2, len(y))))
        return cls(
            pieces,
            jnp.int32(0),
            y,
            times.start,
            times.residue,
            times.direction,
            times.offsets[-1],
            packing,
        )

    def __call__(self, times: Any) -> Any:
        times = as_array(times)
        if not (is_float(times) or is_integer(times)):
            raise TypeError(
                f"The times passed to evaluate must be real numbers, not {times.dtype}."
            )
        evaluate = DenseSolution._vectors
        for _ in range(self.count.ndim):  # The solution may have come out of `vmap`.
            evaluate = jax.vmap(evaluate, (0, None, None, None))
        rounding = 0.0 if is_integer(times) else float(jnp.finfo(times.dtype).eps)
        ys = evaluate(self, *in_two_parts(times.ravel(), self.start.dtype), rounding)
        ys = ys.reshape(*self.count.shape, *times.shape, ys.shape[-1])
        return self.structure.unflatten(self.packing.unpack(ys))

    @jax.jit
    def _vectors(self, times: jax.Array, residues: jax.Array, rounding: float) -> jax.Array:
        pieces = self.pieces
        offsets = self.direction * ((times - self.start) + (residues - self.residue))
        # Rounding must neither take a time out of the span nor put it before a reset.
        slack = rounding * jnp.abs(times) + 2 * jnp.finfo(times.dtype).eps * jnp.abs(offsets)
        slack = zero_unless(jnp.isfinite(slack), slack)
        inside = (offsets >= -slack) & (offsets <= self.span + slack)
        reached = pieces.end[jnp.maximum(self.count - 1, 0)]
        is_solved = inside & jnp.isfinite(offsets) & (offsets <= reached + slack) & (self.count > 0)
        offsets = zero_unless(is_solved, offsets)

        starts = jnp.where(
            jnp.arange(len(pieces.start), dtype="i4") < self.count, pieces.start, jnp.inf
        )
        index = jnp.maximum(jnp.searchsorted(starts, offsets + slack, side="right") - 1, 0)
        start, end, y, changes = (x[index] for x in pieces)
        length = jnp.where(end > start, end - start, 1)
        fractions = (offsets - start) / length
        fractions = with_value(jnp.clip(fractions, -0.25, 1.25), fractions)
        weights = _lagrange(fractions, changes.shape[1]).astype(y.dtype)
        ys = y + (weights[..., None] * changes).sum(1)
        return select(is_solved, ys, nan_where(~inside, jnp.broadcast_to(self.last, ys.shape)))


def _lagrange(x: jax.Array, count: int) -> jax.Array:
    """Evaluates the Lagrange basis polynomials of `count` Chebyshev nodes at `x`."""
    nodes = nodes_of(count).tolist()
    factors = [[(x - other) / (node - other) for other in nodes if other != node] for node in nodes]
    return jnp.stack([jnp.stack(own).prod(0) for own in factors], 1)
