"""A run's list of shapes, identified by their content. The names are for messages."""

import hashlib
import os
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ..data import Shape

TRAINED = ("train", "earlier")

_digests: weakref.WeakKeyDictionary[Shape, str] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Roster:
    """The shapes of each split of a run. Each entry is "DIGEST NAME"."""

    train: tuple[str, ...] = ()  # in the order from which batches are drawn
    val: tuple[str, ...] = ()
    test: tuple[str, ...] = ()
    earlier: tuple[str, ...] = ()  # trained on only by the runs that initialised this one

    def parts_of(self, shapes: Sequence[Shape]) -> list[str | None]:
        """The field that lists each shape, or None. "train" and "earlier" take priority.

        An unknown shape at the path of a missing one is treated as an edited version of it.
        """
        present = set(map(digest, shapes))
        by_content, by_path = {}, {}
        for part in ("test", "val", "earlier", "train"):
            for key, name in map(parse, getattr(self, part)):
                by_content[key] = part
                if key not in present and os.path.isabs(name):
                    by_path[name] = part
        return [by_content.get(digest(shape)) or by_path.get(shape.name) for shape in shapes]


def entries(shapes: Iterable[Shape]) -> tuple[str, ...]:
    return tuple(f"{digest(shape)} {shape.name}" for shape in shapes)


def parse(entry: str) -> tuple[str, str]:
    key, _, name = entry.partition(" ")
    return key, name


def some_names(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)


def digest(shape: Shape) -> str:
    """A hash of the points or vertices, in any order. Runs store it, so it must not change."""
    if shape not in _digests:
        points = shape.points
        # A copy in float32 is the same shape, except far from the origin, where such rounding
        # could make different shapes equal.
        if np.abs(points).max() < 1e5 * np.ptp(points.T.copy(), axis=1).max():
            points = points.astype(np.float32).astype(np.float64)
        rows = np.zeros(len(points), np.uint64)
        for column in (points + 0.0).view(np.uint64).T:  # adding 0 turns -0 into 0
            rows = (rows ^ column ^ (column >> 32)) * np.uint64(0x9E3779B97F4A7C15)
            rows ^= rows >> 29
        _digests[shape] = hashlib.sha256(np.sort(rows).astype("<u8").tobytes()).hexdigest()[:16]
    return _digests[shape]
