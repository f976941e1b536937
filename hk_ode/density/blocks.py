"""Runs a compiled function over any number of rows, in bounded memory and with one compilation."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def in_blocks(fn: Callable[..., Any], size: int, *arrays: np.ndarray) -> Any:
    """Calls `fn` on `size` rows at a time, and joins the results. There must be at least one row.

    The last block is filled up with copies of the last row.
    """
    count, results = len(arrays[0]), []
    for start in range(0, count, size):
        rows = np.minimum(np.arange(start, start + size), count - 1)
        results.append(jax.device_get(fn(*(array[rows] for array in arrays))))
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:count], *results)
