"""What a failed solve contributes to a gradient, for every solver.

Outputs that the solve reached have their true gradient. If the loss uses an output that was not
reached, the gradient is NaN. If the loss masks such outputs out, they contribute exactly zero, so
that one failed lane does not ruin the gradient of parameters that all lanes share.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from .._jax.arrays import zero_unless
from .._jax.cpu import any_entry


class OutputCotangent(NamedTuple):
    ys: jax.Array  # 0 at outputs that were not reached.
    last: jax.Array  # The last output that the gradient needs. At 0, it needs no step.
    undefined: jax.Array  # Whether the loss uses an output that was not reached.


def read_cotangent(ys_bar: jax.Array, reached: jax.Array) -> OutputCotangent:
    """Interprets the cotangent of a solve in which only `reached` outputs have a value."""
    index = jnp.broadcast_to(jnp.arange(ys_bar.shape[-2], dtype=reached.dtype), ys_bar.shape[:-1])
    valid = index < reached[..., None]
    used = any_entry(ys_bar != 0)
    # A cotangent that is 0 can still have a derivative, as in a Hessian. So unused outputs are
    # skipped only if the solve failed.
    last = jnp.where(valid[..., -1], index[..., -1], jnp.where(valid & used, index, 0).max(-1))
    return OutputCotangent(zero_unless(valid, ys_bar), last, (used & ~valid).any(-1))
