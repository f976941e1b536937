"""Progress reporting without printing: the caller passes a `Track` function."""

from collections.abc import Callable, Iterable
from typing import TypeVar

T = TypeVar("T")

# `track(items, label, count)` yields the items, and may show how many have passed, as tqdm does.
Track = Callable[[Iterable[T], str, int], Iterable[T]]


def untracked(items: Iterable[T], label: str, count: int) -> Iterable[T]:
    return items
