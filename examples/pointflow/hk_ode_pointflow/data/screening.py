"""Finding what does not belong: stray points in a cloud, and shapes unlike the training set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

from ..errors import UserError
from .normalisation import Normalisation
from .shape import POINTS, Shape

_CLUMP = 8  # this many strays may lie together
_CELLS = 100  # along a cloud's diagonal; the points of one cell count as one
_FAR = 3  # Within so many times a cloud's mean radius, no one point does much to its variance.
_NAMED_FILES = 10
_UNITS = {
    1000.0: ("millimetres", "metres"),
    100.0: ("centimetres", "metres"),
    39.37: ("inches", "metres"),
    25.4: ("millimetres", "inches"),
    10.0: ("millimetres", "centimetres"),
    3.281: ("feet", "metres"),
}
_PER_SHAPE = "use `dataset.per_shape=` to scale and centre each shape by itself."

_log = logging.getLogger(__name__)


def without_strays(cloud: np.ndarray) -> np.ndarray:
    """The cloud `(n, 3)`, in order, less the few points that lie apart from all the others.

    One such point can decide a maximum over the points, or their variance. A point's reach is the
    distance to its eighth neighbour. A stray's is far beyond that of the cloud's sparsest
    hundredth, and beyond that of a neighbour, which spares thinly sampled parts.
    """
    centre, size = _measure(cloud)
    if len(cloud) <= 3 * _CLUMP or size == 0:
        return cloud
    cells = np.clip((cloud - centre) / size * _CELLS + 2**19, 0, 2**20 - 1).astype(np.int64)
    _, first, cell_of, counts = np.unique_all(cells @ [2**40, 2**20, 1])
    if len(first) <= 3 * _CLUMP:
        return cloud
    spots = cloud[first] - centre
    distances, neighbours = scipy.spatial.KDTree(spots).query(spots, _CLUMP + 1)
    reach = distances[:, -1]
    sparse = np.sort(reach)[-1 - max(_CLUMP, len(reach) // 100)]
    stray = (reach > 3 * sparse) & (reach > 6 * reach[neighbours].min(axis=1))
    stray &= counts <= max(_CLUMP, len(cloud) // 200)
    return without_strays(cloud[~stray[cell_of]]) if stray.any() else cloud


def cleaned(shape: Shape) -> Shape:
    """The shape, less its stray points if any is far. That is quick to rule out."""
    if shape.is_mesh:
        return shape
    radii = np.linalg.norm(shape.points - shape.points.mean(0), axis=1)
    if radii.max() <= _FAR * radii.mean():
        return shape
    return Shape.from_points(shape.name, without_strays(shape.points))


def misfits(shapes: Sequence[Shape], per_shape: bool) -> dict[int, str]:
    """For the index of each shape that would spoil training: the cause and the remedy."""
    centres, sizes = _measure_all(shapes)
    counts = np.array([POINTS if shape.is_mesh else len(shape.points) for shape in shapes])
    # Not the median, since each scan may come with a matrix or two.
    usual = int(np.quantile(counts, 0.9, method="higher"))
    found = {}
    for i, count in enumerate(counts.tolist()):
        if (count <= 4 and usual >= 32) or (count <= 16 and usual >= 100 * count):
            found[i] = (
                f"has {count} point{'s' * (count > 1)} where others have {usual:,}, so it is no "
                "scan; perhaps it is a camera's matrix. Move it out of the data."
            )
        elif sizes[i] == 0 and sizes.any():
            found[i] = "is a single point, so it is no scan. Move it out of the data."
    if per_shape or not sizes.any():
        return found

    def others() -> np.ndarray:
        return np.array([i for i in range(len(shapes)) if i not in found], int)

    if len(scans := others()) == 0:
        return found
    odd = _of_another_size(sizes[scans], gap=15, share=0.2)
    usual_size = float(np.median(sizes[scans[~odd]]))
    for i in scans[odd].tolist():
        found[i] = f"{_other_units(sizes[i], usual_size, 'the others')}, or {_PER_SHAPE}"
    scans = others()
    middle, distances = _from_the_middle(centres[scans])
    limit = 5 * sizes[scans].max() + 10 * np.quantile(distances, 0.5, method="lower")
    for i in scans[distances > limit].tolist():
        found[i] = f"{_elsewhere(centres[i], middle, usual_size, 'the others')}, or {_PER_SHAPE}"
    return dict(sorted(found.items()))


def check_training_set(shapes: Sequence[Shape], per_shape: bool) -> None:
    """Refuses shapes that are no scans or, unless `per_shape`, in other units or far away."""
    lines = [f"{shapes[i].name}: {fault}" for i, fault in misfits(shapes, per_shape).items()]
    if more := lines[_NAMED_FILES:]:
        lines[_NAMED_FILES:] = [f"{len(more)} more shapes do not fit; inspect the data to see all."]
    if lines:
        raise UserError("\n".join(lines))
    if not per_shape:
        _warn_of_doubts(shapes)


@dataclass(frozen=True)
class Extent:
    """How large the training shapes are, and where. A size is a bounding box's diagonal."""

    smallest: float
    median: float
    largest: float
    low: tuple[float, ...]  # the corners of the box that holds the shapes' centres
    high: tuple[float, ...]

    @classmethod
    def of(cls, shapes: Sequence[Shape]) -> Self:
        """Neither stray points nor `misfits` count."""
        odd = misfits(shapes, per_shape=False)
        centres, sizes = _measure_all([s for i, s in enumerate(shapes) if i not in odd] or shapes)
        smallest, median, largest = np.quantile(sizes, [0, 0.5, 1]).tolist()
        low, high = centres.min(axis=0).tolist(), centres.max(axis=0).tolist()
        return cls(smallest, median, largest, tuple(low), tuple(high))


def check_like_training(
    name: str,
    cloud: np.ndarray,
    extent: Extent | None,
    normalisation: Normalisation,
    partial: bool = False,
) -> None:
    """Refuses a cloud whose size or place the model has never seen. `partial`: part of a shape."""
    if normalisation.per_shape:
        return
    if extent is None or extent.largest == 0:
        # A deviation says little of the range of sizes, least of all of the smallest.
        usual = 4 * float(np.linalg.norm(normalisation.std))
        least, most, leeway = usual / 30, 7 * usual, 1.5 * usual
        low = high = np.array(normalisation.mean)
    else:
        usual, least, most = extent.median, extent.smallest / 3, 3 * extent.largest
        low, high = np.array(extent.low), np.array(extent.high)
        leeway = (extent.largest + float(np.linalg.norm(high - low))) / 2
    if partial:
        least, leeway = least / 3, leeway + usual / 2
    centre, size = _measure(cloud)
    if size > most or (0 < size < least and len(cloud) > _CLUMP):
        fault = _other_units(size, usual, "the training shapes")
    elif np.linalg.norm(centre - np.clip(centre, low, high)) > leeway:
        fault = _elsewhere(centre, (low + high) / 2, usual, "the training shapes")
    else:
        return
    raise UserError(
        f"{name}: {fault}. Only a run trained with `dataset.per_shape=` takes any size and place."
    )


def _warn_of_doubts(shapes: Sequence[Shape]) -> None:
    """These may be meant, so they are not refused."""
    centres, sizes = _measure_all(shapes)
    if not sizes.all():
        return
    usual = float(np.median(sizes))
    for i in np.flatnonzero(_of_another_size(sizes, gap=6, share=0.1))[:_NAMED_FILES]:
        _log.warning(
            f"{shapes[i].name}: is about {sizes[i]:.3g} across and the others {usual:.3g}. Unless "
            "it is another kind of object, convert it to their units."
        )
    if (apart := np.median(_from_the_middle(centres)[1])) > 5 * sizes.max():
        _log.warning(
            f"The shapes are about {usual:.3g} across but lie some {apart:.3g} apart, so the model "
            f"will learn their places more than their forms. To avoid that, {_PER_SHAPE}"
        )


def _measure(cloud: np.ndarray) -> tuple[np.ndarray, float]:
    """The centre and diagonal of the bounding box, less the outermost points on each side."""
    outermost = min(len(cloud) // 8, max(_CLUMP, len(cloud) // 100))
    low, high = np.sort(cloud.T)[:, [outermost, -1 - outermost]].T.astype(np.float64)
    if np.array_equal(low, high):
        low, high = cloud.min(axis=0), cloud.max(axis=0)
    return (low + high) / 2, float(np.linalg.norm(high - low))


def _measure_all(shapes: Sequence[Shape]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    centres, sizes = zip(*(_measure(shape.as_cloud(rng, POINTS)) for shape in shapes), strict=True)
    return np.array(centres), np.array(sizes)


def _of_another_size(sizes: np.ndarray, gap: float, share: float) -> np.ndarray:
    """Marks up to that share of the sizes, if a factor `gap` parts them from the rest.

    A larger share may be another kind of object, unless the factor is over 50.
    """
    ordered = np.sort(sizes)
    odd = np.zeros(len(sizes), bool)
    for at in np.flatnonzero(ordered[1:] > gap * ordered[:-1]):
        above = sizes > ordered[at]
        fewer = above if above.mean() <= 0.5 else ~above
        if fewer.mean() <= share or ordered[at + 1] > 50 * ordered[at]:
            odd |= fewer
    return odd


def _from_the_middle(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The centre nearest to the median, and each one's distance from it."""
    middle = centres[np.linalg.norm(centres - np.median(centres, axis=0), axis=1).argmin()]
    return middle, np.linalg.norm(centres - middle, axis=1)


def _other_units(size: float, usual: float, others: str) -> str:
    cause = f"is about {size:.3g} across and {others} {usual:.3g}"
    ratio = max(size / usual, usual / size)
    # Shapes vary in size, so a metric factor wins unless another is much nearer.
    factor = min(_UNITS, key=lambda f: abs(np.log(ratio / f)) + 0.3 * (f % 10 != 0))
    if not 0.5 < ratio / factor < 2:
        return f"{cause}, so it is probably in other units. Convert it to theirs"
    own, theirs = _UNITS[factor][:: 1 if size > usual else -1]
    return (
        f"{cause}, so it is probably in other units, such as {own} for {theirs}. "
        f"If so, {'divide' if size > usual else 'multiply'} its coordinates by {factor:g}"
    )


def _elsewhere(centre: np.ndarray, middle: np.ndarray, size: float, others: str) -> str:
    decimals = 2 - int(np.floor(np.log10(size)))  # however large the coordinates
    offset = ", ".join(f"{x + 0:.15g}" for x in np.round(centre - middle, decimals))
    return (
        f"lies far from {others}, which are about {size:.3g} across: its centre is offset by "
        f"({offset}). Subtract that from its coordinates"
    )
