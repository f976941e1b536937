"""Runs a compiled function over any number of rows, in bounded memory and with one compilation."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np


def in_blocks(fn: Callable[..., Any], size: int, *arrays: np.ndarray) -> Any:
    """Calls `fn` on `size` rows at a time, and joins the results. There must be at least one row.

    The last block is padded with copies of the last row. A block is too small for XLA to
    parallelise across cores, so the blocks are spread over threads. `fn` runs in the precision of
    the first array.
    """
    count = len(arrays[0])

    def run(start: int) -> Any:
        rows = np.minimum(np.arange(start, start + size), count - 1)
        with jax.enable_x64(arrays[0].dtype == np.float64):
            return jax.device_get(fn(*(array[rows] for array in arrays)))

    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        first = pool.submit(run, 0).result()  # Run one block first, so that `fn` compiles once.
        results = [first, *pool.map(run, range(size, count, size))]
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[:count], *results)
