"""Sizes that `jax.export` leaves symbolic."""

from typing import Any

import jax

_LARGE = 2**16


def known_or_large(size: Any) -> int:
    """Returns `size`, or a large number if it is symbolic. Use it for choices that affect speed."""
    return _LARGE if jax.export.is_symbolic_dim(size) else size


def require_known_size(size: Any, what: str, padding: str) -> None:
    if jax.export.is_symbolic_dim(size):
        raise ValueError(
            f"jax.export cannot leave the number of {what} symbolic, as {size}. Export for a fixed "
            f"number, and pad shorter series with {padding}."
        )
