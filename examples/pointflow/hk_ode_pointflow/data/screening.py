"""Finds outlying points in a cloud, and shapes that are unlike the training set."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

from ..errors import UserError
from .normalisation import Normalisation
from .shape import POINTS, Shape

_MAX_CLUSTER = 8  # the largest cluster of points that can count as outliers
_CELLS = 100  # grid cells along a cloud's diagonal; the points of one cell count as one
_FAR = 3  # Within this many mean radii, no single point has much effect on a cloud's variance.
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
    """Removes isolated outliers from a cloud `(n, 3)`, keeping the order of the other points.

    One outlier can dominate a maximum over the points, or their variance. A point's `reach` is the
    distance to its eighth nearest neighbour. An outlier's reach far exceeds both the 99th
    percentile of the cloud's reaches and the reach of one of its neighbours. The second condition
    spares sparsely sampled parts.
    """
    centre, size = _measure(cloud)
    if len(cloud) <= 3 * _MAX_CLUSTER or size == 0:
        return cloud
    cells = np.clip((cloud - centre) / size * _CELLS + 2**19, 0, 2**20 - 1).astype(np.int64)
    _, first, cell_of, counts = np.unique_all(cells @ [2**40, 2**20, 1])
    if len(first) <= 3 * _MAX_CLUSTER:
        return cloud
    spots = cloud[first] - centre
    distances, neighbours = scipy.spatial.KDTree(spots).query(spots, _MAX_CLUSTER + 1)
    reach = distances[:, -1]
    sparse = np.sort(reach)[-1 - max(_MAX_CLUSTER, len(reach) // 100)]
    stray = (reach > 3 * sparse) & (reach > 6 * reach[neighbours].min(axis=1))
    stray &= counts <= max(_MAX_CLUSTER, len(cloud) // 200)
    return without_strays(cloud[~stray[cell_of]]) if stray.any() else cloud


def cleaned(shape: Shape) -> Shape:
    """Removes a cloud's outliers, unless a quick check shows that no point is far out."""
    if shape.is_mesh:
        return shape
    radii = np.linalg.norm(shape.points - shape.points.mean(0), axis=1)
    if radii.max() <= _FAR * radii.mean():
        return shape
    return Shape.from_points(shape.name, without_strays(shape.points))


def misfits(shapes: Sequence[Shape], per_shape: bool) -> dict[int, str]:
    """Maps the index of each shape that would spoil training to the cause and the remedy."""
    centres, sizes = _measure_all(shapes)
    counts = np.array([POINTS if shape.is_mesh else len(shape.points) for shape in shapes])
    # Not the median, since each scan may come with one or two files of camera matrices.
    usual = int(np.quantile(counts, 0.9, method="higher"))
    found = {}
    for i, count in enumerate(counts.tolist()):
        if (count <= 4 and usual >= 32) or (count <= 16 and usual >= 100 * count):
            found[i] = (
                f"has {count} point{'s' * (count > 1)} where others have {usual:,}, so it is not "
                "a scan; perhaps it is a camera's matrix. Move it out of the data."
            )
        elif sizes[i] == 0 and sizes.any():
            found[i] = "is a single point, so it is not a scan. Move it out of the data."
    if per_shape or not sizes.any():
        return found

    def others() -> np.ndarray:
        return np.array([i for i in range(len(shapes)) if i not in found], int)

    if len(scans := others()) == 0:
        return found
    odd = _size_outliers(sizes[scans], gap=15, fraction=0.2)
    usual_size = float(np.median(sizes[scans[~odd]]))
    for i in scans[odd].tolist():
        found[i] = f"{_units_message(sizes[i], usual_size, 'the others')}, or {_PER_SHAPE}"
    scans = others()
    middle, distances = _from_the_middle(centres[scans])
    limit = 5 * sizes[scans].max() + 10 * np.quantile(distances, 0.5, method="lower")
    for i in scans[distances > limit].tolist():
        found[i] = (
            f"{_offset_message(centres[i], middle, usual_size, 'the others')}, or {_PER_SHAPE}"
        )
    return dict(sorted(found.items()))


def check_training_set(shapes: Sequence[Shape], per_shape: bool) -> None:
    """Rejects shapes that are not scans or, unless `per_shape`, in other units or far away."""
    lines = [f"{shapes[i].name}: {fault}" for i, fault in misfits(shapes, per_shape).items()]
    if more := lines[_NAMED_FILES:]:
        lines[_NAMED_FILES:] = [f"{len(more)} more shapes do not fit; inspect the data to see all."]
    if lines:
        raise UserError("\n".join(lines))
    if not per_shape:
        _warn_of_unusual_shapes(shapes)


@dataclass(frozen=True)
class Extent:
    """The training shapes' range of sizes and positions. A size is a bounding box's diagonal."""

    smallest: float
    median: float
    largest: float
    low: tuple[float, ...]  # the corners of the box that holds the shapes' centres
    high: tuple[float, ...]

    @classmethod
    def of(cls, shapes: Sequence[Shape]) -> Self:
        """Measures the shapes, ignoring outlying points and `misfits`."""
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
    """Rejects a cloud of a size or position unseen in training. `partial` marks a partial scan."""
    if normalisation.per_shape:
        return
    if extent is None or extent.largest == 0:
        # A standard deviation says little about the range of sizes, especially its lower end.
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
    if size > most or (0 < size < least and len(cloud) > _MAX_CLUSTER):
        fault = _units_message(size, usual, "the training shapes")
    elif np.linalg.norm(centre - np.clip(centre, low, high)) > leeway:
        fault = _offset_message(centre, (low + high) / 2, usual, "the training shapes")
    else:
        return
    raise UserError(
        f"{name}: {fault}. Only a run trained with `dataset.per_shape=` accepts any size and "
        "position."
    )


def _warn_of_unusual_shapes(shapes: Sequence[Shape]) -> None:
    """Warns of unusual sizes and positions, which may be intended and so are not rejected."""
    centres, sizes = _measure_all(shapes)
    if not sizes.all():
        return
    usual = float(np.median(sizes))
    for i in np.flatnonzero(_size_outliers(sizes, gap=6, fraction=0.1))[:_NAMED_FILES]:
        _log.warning(
            f"{shapes[i].name}: is about {sizes[i]:.3g} across, while the others are about "
            f"{usual:.3g} across. Unless it is another kind of object, convert it to their units."
        )
    if (apart := np.median(_from_the_middle(centres)[1])) > 5 * sizes.max():
        _log.warning(
            f"The shapes are about {usual:.3g} across but lie some {apart:.3g} apart, so the model "
            f"will learn their positions more than their geometry. To avoid that, {_PER_SHAPE}"
        )


def _measure(cloud: np.ndarray) -> tuple[np.ndarray, float]:
    """The centre and diagonal of the bounding box, ignoring the outermost points on each side."""
    outermost = min(len(cloud) // 8, max(_MAX_CLUSTER, len(cloud) // 100))
    low, high = np.sort(cloud.T)[:, [outermost, -1 - outermost]].T.astype(np.float64)
    if np.array_equal(low, high):
        low, high = cloud.min(axis=0), cloud.max(axis=0)
    return (low + high) / 2, float(np.linalg.norm(high - low))


def _measure_all(shapes: Sequence[Shape]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    centres, sizes = zip(*(_measure(shape.as_cloud(rng, POINTS)) for shape in shapes), strict=True)
    return np.array(centres), np.array(sizes)


def _size_outliers(sizes: np.ndarray, gap: float, fraction: float) -> np.ndarray:
    """Marks up to `fraction` of the sizes, if a factor of `gap` separates them from the rest.

    A larger group may be another kind of object, so it is marked only if the factor is over 50.
    """
    ordered = np.sort(sizes)
    odd = np.zeros(len(sizes), bool)
    for at in np.flatnonzero(ordered[1:] > gap * ordered[:-1]):
        above = sizes > ordered[at]
        fewer = above if above.mean() <= 0.5 else ~above
        if fewer.mean() <= fraction or ordered[at + 1] > 50 * ordered[at]:
            odd |= fewer
    return odd


def _from_the_middle(centres: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the centre nearest to the median, and every centre's distance from it."""
    middle = centres[np.linalg.norm(centres - np.median(centres, axis=0), axis=1).argmin()]
    return middle, np.linalg.norm(centres - middle, axis=1)


def _units_message(size: float, usual: float, others: str) -> str:
    cause = f"is about {size:.3g} across, while {others} are about {usual:.3g} across"
    ratio = max(size / usual, usual / size)
    # Shapes vary in size, so a metric factor wins unless another is much nearer.
    factor = min(_UNITS, key=lambda f: abs(np.log(ratio / f)) + 0.3 * (f % 10 != 0))
    if not 0.5 < ratio / factor < 2:
        return f"{cause}, so it is probably in other units. Convert it to their units"
    own, theirs = _UNITS[factor][:: 1 if size > usual else -1]
    return (
        f"{cause}, so it is probably in other units, such as {own} instead of {theirs}. "
        f"If so, {'divide' if size > usual else 'multiply'} its coordinates by {factor:g}"
    )


def _offset_message(centre: np.ndarray, middle: np.ndarray, size: float, others: str) -> str:
    decimals = 2 - int(np.floor(np.log10(size)))  # however large the coordinates
    offset = ", ".join(f"{x + 0:.15g}" for x in np.round(centre - middle, decimals))
    return (
        f"lies far from {others}, which are about {size:.3g} across: its centre is offset by "
        f"({offset}). Subtract that from its coordinates"
    )
