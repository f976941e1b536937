"""Sizes that `jax.export` leaves symbolic."""

from typing import Any

import jax

_LARGE = 2**16


def known_or_large(size: Any) -> int:
    """A size that Python can compare, for a choice that bears on speed and not on the result."""
    return _LARGE if jax.export.is_symbolic_dim(size) else size


def require_known_size(size: Any, what: str, padding: str) -> None:
    if jax.export.is_symbolic_dim(size):
        raise ValueError(
            f"jax.export cannot leave the number of {what} symbolic, as {size}. Export for a fixed "
            f"number, and pad shorter series with {padding}."
        )
