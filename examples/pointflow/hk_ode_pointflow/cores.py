"""Working on the cores that there are."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
Result = TypeVar("Result")


def usable_cores() -> int:
    """Under Slurm or in a container, these can be far fewer than the machine has."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_threads(
    function: Callable[[T], Result], items: Iterable[T], threads: int = 0
) -> Iterator[Result]:
    """`map`, by default on every core. Closing it cancels the calls not yet begun."""
    with ThreadPoolExecutor(threads or usable_cores()) as pool:
        yield from pool.map(function, items)
