"""What a solve records besides its outputs: its steps, and the times of its events."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._dense import Pieces, nodes_of
from .._jax.arrays import buffer_of, column, scatter
from .._methods.base import Interpolant
from .state import Step


class Records(NamedTuple):
    """Buffers that are filled along their second axis, or `None` if the solve needs none."""

    pieces: Any
    event_times: Any

    def with_step(self, step: Step, path: Interpolant | None) -> "Records":
        pieces, event_times = self
        if pieces is not None and path is not None:
            piece = jax.lax.stop_gradient(piece_of(path, step.end.t))
            pieces = _put(pieces, step.start.steps, step.accepted, piece)
        if event_times is not None:
            slot = step.reset.slot
            event_times = _put(event_times, slot, step.accepted & (slot >= 0), step.end.t)
        return Records(pieces, event_times)


def piece_of(path: Interpolant, end: jax.Array) -> Pieces:
    """Returns the part of a step up to `end`."""
    nodes = nodes_of(len(path.terms) + 1).astype(end.dtype)[None]
    lengths = column(end - path.t, end)
    changes = path._replace(t=jnp.zeros_like(end), y=jnp.zeros_like(path.y))(lengths * nodes)
    return Pieces(path.t, end, path.y, changes)


def empty_records(piece: Pieces | None, pieces: int, t: jax.Array, event_times: int) -> Records:
    buffers = None if piece is None else buffer_of(piece, pieces)
    return Records(buffers, buffer_of(t, event_times) if event_times else None)


def _put(buffers: Any, index: jax.Array, wanted: jax.Array, entry: Any) -> Any:
    def one(buffer: jax.Array, new: jax.Array) -> jax.Array:
        slots = jnp.where(wanted, index, buffer.shape[1])
        return scatter(buffer, (np.arange(len(buffer)), slots), new)

    return jax.tree.map(one, buffers, entry)
