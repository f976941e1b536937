"""One shape, which is a cloud or a mesh, and the sampling of points from it."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from ..errors import UserError

POINTS = 2048  # The paper's count, and the default number of points sampled from a mesh.
MAX_POINTS = 500_000_000
MAX_SHAPES = 1_000_000  # Per stack. Each shape is checked individually, which takes time.
MAX_TINY_SHAPES, TINY = 100_000, 16  # The limit for shapes of at most that many points.
MAX_COORDINATE = 1e18  # Squared distances must stay finite in float32.
MAY_BE_INDEX = "the first column counts up or never repeats, so it may be a row index instead of x."


def check_count(name: object, count: int) -> None:
    """Rejects a file by the count in its header, before anything is allocated."""
    if count > MAX_POINTS:
        raise UserError(
            f"{name}: claims {count:,} points or faces, and the limit is {MAX_POINTS:,} per file. "
            "If that is right, subsample or split the file; otherwise its header is damaged."
        )


def check_stack(name: str, shapes: int, points: int) -> None:
    """Rejects a stack by its dimensions, before any of its shapes is built."""
    if shapes > (limit := MAX_TINY_SHAPES if points <= TINY else MAX_SHAPES):
        raise UserError(
            f"{name}: holds {shapes:,} shapes of {points:,} points each, and the limit is "
            f"{limit:,} such shapes. If it is one cloud, save it as (points, 3). Otherwise check "
            "that its axes are (shapes, points, 3), or split it."
        )


def starts_with_index(table: np.ndarray) -> bool:
    """Whether the first of a wide table's unnamed columns may be a row index rather than x."""
    first, others = table[:, 0], table[:, 1:3]
    if len(first) > 1 and (np.diff(first) == 1).all():
        return True
    # An index after filtering or shuffling: distinct integers beside non-integer columns.
    whole = len(first) >= 16 and (first == first.round()).all()
    return bool(whole and (others != others.round()).any() and len(np.unique(first)) == len(first))


@dataclass(frozen=True, eq=False)
class Shape:
    """A checked cloud or triangle mesh. Build one with one of the `from_` methods."""

    name: str
    _stored: np.ndarray
    faces: np.ndarray | None = None
    _cumulative_area: np.ndarray | None = None
    missing: int = 0  # How many points `from_scan` dropped.

    @classmethod
    def from_points(cls, name: str, points: ArrayLike) -> Self:
        return cls(name, _checked(name, points))

    @classmethod
    def from_scan(cls, name: str, points: ArrayLike) -> Self:
        """Builds a cloud from a file, dropping the points marked as missing (NaN in x, y and z)."""
        array = np.asarray(points)
        if array.ndim != 2 or array.dtype.kind != "f" or not np.isnan(array).any():
            return cls.from_points(name, array)
        missing = np.isnan(array).all(axis=1)
        if missing.all():
            raise UserError(f"{name}: all its {len(array):,} points are NaN. Remove it.")
        # Checked with the gaps in place, so that a message numbers the points as the file does.
        stored = _checked(name, np.where(missing[:, None], 0, array))
        return cls(name, stored[~missing], missing=int(missing.sum()))

    @classmethod
    def from_mesh(cls, name: str, vertices: ArrayLike, triangles: ArrayLike) -> Self:
        stored, faces = _checked(name, vertices), np.asarray(triangles)
        if faces.shape[1:] != (3,) or faces.size == 0 or faces.dtype.kind not in "iu":
            raise UserError(f"{name}: its faces are not triangles. Export it with triangles.")
        if faces.min() < 0 or faces.max() >= len(stored):
            raise UserError(
                f"{name}: a face uses a vertex that is not among its {len(stored)}. "
                "Export the mesh again."
            )
        a, b, c = (stored[corner].astype(np.float64) for corner in faces.T)
        cumulative = np.cumsum(np.linalg.norm(np.cross(b - a, c - a), axis=1) / 2)
        if cumulative[-1] == 0:
            raise UserError(f"{name}: its faces have no area to draw points from. Remove the file.")
        return cls(name, stored, faces.astype(np.int32), cumulative)

    @property
    def points(self) -> np.ndarray:
        """A cloud's points or a mesh's vertices, as float64 (n, 3)."""
        return self._stored.astype(np.float64)

    @property
    def is_mesh(self) -> bool:
        return self.faces is not None

    @property
    def area(self) -> float:
        return 0.0 if self._cumulative_area is None else float(self._cumulative_area[-1])

    def sample(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Samples float64 (n, 3): by area from a mesh, with repeats only from a smaller cloud."""
        if self.faces is None or self._cumulative_area is None:
            size = len(self._stored)
            slots = size * -(-n // size)
            rows = rng.choice(slots, n, replace=False) % size
            return self._stored.take(rows, axis=0).astype(np.float64, copy=False)
        chosen = self._cumulative_area[:-1].searchsorted(rng.random(n) * self.area, side="right")
        corners = self.faces.take(chosen, axis=0).T
        a, b, c = self._stored.take(corners, axis=0).astype(np.float64, copy=False)
        along, across = np.sqrt(rng.random((n, 1))), rng.random((n, 1))
        return a + along * (b - a + across * (c - b))

    def as_cloud(self, rng: np.random.Generator, most: int | None = None) -> np.ndarray:
        """Returns a cloud's points, subsampled to `most`, or a sample of a mesh's surface."""
        if self.is_mesh:
            return self.sample(most or POINTS, rng)
        return self.sample(most, rng) if most and len(self._stored) > most else self.points

    def halves(self, n: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Two disjoint samples of n points each, or of half the cloud if it has fewer than 2n."""
        if not self.is_mesh:
            if len(self._stored) < 2:
                raise UserError(
                    f"{self.name}: has only one point, but scoring a reconstruction needs separate "
                    "points to encode and to compare with. Remove the shape."
                )
            n = min(n, len(self._stored) // 2)
        both = self.sample(2 * n, rng)
        return both[:n], both[n:]


def _checked(name: str, points: ArrayLike) -> np.ndarray:
    """Validates and copies points: as float32 if that is lossless, otherwise as float64."""
    array = np.asarray(points)
    if array.size == 0:
        raise UserError(f"{name}: holds no points. Remove it or export it again.")
    if array.ndim != 2 or array.shape[1] != 3 or array.dtype.kind not in "fiu":
        raise UserError(
            f"{name}: expected numbers of shape (n, 3), not {array.dtype} {array.shape}."
        )
    with np.errstate(invalid="ignore"):  # Damaged binary files hold signalling NaNs.
        wide = np.array(array, np.float64, order="C")
        valid = np.abs(wide) <= MAX_COORDINATE
    if not valid.all():
        bad = np.flatnonzero(~valid.all(axis=1))
        raise UserError(
            f"{name}: {len(bad)} of {len(wide)} points are NaN, infinite or past {MAX_COORDINATE:g}"
            f"; the first is point {bad[0] + 1}, {wide[bad[0]].tolist()}. Remove those points."
        )
    narrow = wide.astype(np.float32)
    return narrow if np.array_equal(narrow, wide) else wide
