"""Counts the usable CPU cores, and maps a function over them."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Counts this process's cores. Under Slurm or in a container, the machine may have more."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(
    function: Callable[[T], Result], items: Iterable[T], threads: int = 0
) -> Iterator[Result]:
    """A threaded `map`, by default on every core. Closing it cancels the pending calls."""
    with ThreadPoolExecutor(threads or usable_cores()) as pool:
        yield from pool.map(function, items)
