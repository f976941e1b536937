"""The metrics of the PointFlow paper, computed exactly in float64.

MMD, COV and 1-NNA depend only on each cloud's nearest cloud. So every pair gets a cheap lower bound
on its distance, and the exact distance is computed only for pairs that the bound cannot rule out.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

from .cores import in_threads, usable_cores
from .errors import UserError
from .progress import T, Track, untracked

MAX_EMD_POINTS = 8192  # One pair's cost matrix is then 0.5 GB.
_EMD_BYTES = 2**31  # For the cost matrices of all threads together.
_GRID_CELLS = 30_000
_SKETCH_POINTS = 256
_BLOCK = 512  # clouds per block of bounds, in a search among many


class Neighbour(NamedTuple):
    distance: float
    cloud: int


def _in_parallel(
    work: Callable[[int], T], count: int, label: str, track: Track, threads: int = 0
) -> list[T]:
    return list(track(in_threads(work, range(count), threads), label, count))


def _tree(cloud: np.ndarray) -> "scipy.spatial.KDTree":
    return scipy.spatial.KDTree(cloud, leafsize=32)


def _chamfer(a: "scipy.spatial.KDTree", b: "scipy.spatial.KDTree") -> float:
    return float(np.mean(a.query(b.data)[0] ** 2) + np.mean(b.query(a.data)[0] ** 2))


def chamfer(a: np.ndarray, b: np.ndarray) -> float:
    """Mean squared distance to the other cloud's nearest point, summed over both directions."""
    return _chamfer(_tree(a), _tree(b))


def one_way(a: np.ndarray, b: np.ndarray) -> float:
    """Mean squared distance from a point of `a` to the nearest point of `b`."""
    return float(np.mean(_tree(b).query(a)[0] ** 2))


def spacing(cloud: np.ndarray) -> float:
    """Mean squared distance to the nearest other point. Estimates `one_way` for a perfect fit."""
    return float(np.mean(_tree(cloud).query(cloud, [2])[0] ** 2))


def chamfer_bounds(trees: Sequence["scipy.spatial.KDTree"], track: Track = untracked) -> np.ndarray:
    """A lower bound on the Chamfer distance of every pair of clouds.

    With d(p) the distance from p to a cloud, d(p)^2 - |p|^2 is a minimum of linear functions, so it
    is concave and lies above its interpolation between the corners c of a grid cell:
    d(p)^2 >= sum_c w_c (d(c)^2 - |c - p|^2). Each cloud is thus queried once, at the grid's nodes.
    """
    spread = np.concatenate([tree.data[:: 1 + tree.n // 256] for tree in trees])
    low, high = np.quantile(spread, [0.001, 0.999], axis=0)
    sides = np.maximum(high - low, (high - low).max() / 32 or 1.0)
    spacing = np.cbrt(sides.prod() / _GRID_CELLS)
    cells = (sides // spacing).astype(int) + 1

    weights, slack = np.zeros((len(trees), np.prod(cells + 1))), np.zeros(len(trees))
    for i, tree in enumerate(trees):
        at = (tree.data - low) / spacing
        at = at[((at >= 0) & (at < cells)).all(axis=1)]  # A point off the grid is bounded by 0.
        cell, within = at.astype(int), at % 1
        slack[i] = np.sum(within * (1 - within)) * spacing**2 / tree.n
        for corner in itertools.product((0, 1), repeat=3):
            corner_weights = np.where(corner, within, 1 - within).prod(axis=1) / tree.n
            np.add.at(
                weights[i], np.ravel_multi_index((cell + corner).T, cells + 1), corner_weights
            )

    used = np.flatnonzero(weights.any(axis=0))
    weights, nodes = weights[:, used], spacing * np.transpose(np.unravel_index(used, cells + 1))

    def towards(i: int) -> np.ndarray:
        squares = _tree(trees[i].data - low).query(nodes)[0] ** 2
        return np.maximum(np.einsum("cn,n->c", weights, squares) - slack, 0)

    one_way = np.stack(_in_parallel(towards, len(trees), "CD bounds", track))
    return one_way + one_way.T


def check_emd(counts: Sequence[int]) -> None:
    """Rejects cloud sizes that are unequal or too large for the EMD."""
    remedy = f"Draw the same number from each with `points={min(*counts, 2048)}`."
    if min(counts) != max(counts):
        raise UserError(
            f"EMD matches points one to one, but the clouds have from {min(counts)} to "
            f"{max(counts)} points. {remedy}"
        )
    if counts[0] > MAX_EMD_POINTS:
        raise UserError(f"EMD takes up to {MAX_EMD_POINTS} points, not {counts[0]}. {remedy}")


def _sketch(cloud: np.ndarray) -> np.ndarray:
    """Summarises a cloud by the centroids of compact, roughly equal groups of points."""
    ordered = cloud[scipy.spatial.KDTree(cloud, leafsize=1 + len(cloud) // _SKETCH_POINTS).indices]
    groups = np.array_split(ordered, min(len(cloud), _SKETCH_POINTS))
    return np.stack([group.mean(axis=0) for group in groups])


def _potential(sketch_a: np.ndarray, sketch_b: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A 1-Lipschitz function that is high on a and low on b, from Sinkhorn's iteration.

    Its mean on a minus its mean on b is a lower bound on their EMD, even without convergence.
    """
    cost = scipy.spatial.distance.cdist(sketch_a, sketch_b)
    blur = cost.max() / 150 or 1.0
    kernel, u, v = np.exp(-cost / blur), np.ones(len(sketch_a)), np.ones(len(sketch_b))
    with np.errstate(all="ignore"):
        for _ in range(80):  # Over-relaxed, which is faster but can overflow.
            u *= (u * (kernel @ v)) ** -1.7
            v *= (v * (u @ kernel)) ** -1.7
        duals = np.nan_to_num(blur * np.log(v), posinf=0, neginf=0)
    return lambda points: (scipy.spatial.distance.cdist(sketch_b, points) - duals[:, None]).min(
        axis=0
    )


def emd(a: np.ndarray, b: np.ndarray) -> float:
    """Mean distance under the best one-to-one matching."""
    check_emd([len(a), len(b)])
    # Shifting rows and columns keeps the best matching, and lets SciPy find it sooner.
    potential, cost = _potential(_sketch(a), _sketch(b)), scipy.spatial.distance.cdist(a, b)
    cost += potential(b)
    cost -= cost.min(axis=1, keepdims=True)
    cost -= cost.min(axis=0)
    _, partners = scipy.optimize.linear_sum_assignment(cost)
    return float(np.linalg.norm(a - b[partners], axis=1).mean())


def emd_bounds(clouds: Sequence[np.ndarray], track: Track = untracked) -> np.ndarray:
    """A lower bound on the EMD of every pair of clouds."""
    sketches, bounds = [_sketch(cloud) for cloud in clouds], np.zeros((len(clouds), len(clouds)))

    def fill_row(i: int) -> None:
        for j in range(i):
            potential = _potential(sketches[i], sketches[j])
            bounds[i, j] = potential(clouds[i]).mean() - potential(clouds[j]).mean()

    _in_parallel(fill_row, len(clouds), "EMD bounds", track)
    return bounds + bounds.T


def _nearest(
    distance: Callable[[int], float], bounds: np.ndarray, limit: float = np.inf
) -> Neighbour:
    """Tries clouds in the order of their lower bounds, while a bound is within `limit`."""
    best = Neighbour(np.inf, -1)
    for j in map(int, np.argsort(bounds)):
        if np.isinf(bounds[j]) or bounds[j] > min(best.distance, limit) * (1 + 1e-9):
            break
        best = min(best, Neighbour(distance(j), j))
    return best


def nearest_chamfer(
    clouds: Sequence[np.ndarray], among: Sequence[np.ndarray], track: Track = untracked
) -> list[Neighbour]:
    """For each cloud, the nearest of `among` by the Chamfer distance."""
    trees, best = list(map(_tree, clouds)), [Neighbour(np.inf, -1)] * len(clouds)

    def search(start: int) -> list[Neighbour]:
        block = list(map(_tree, among[start : start + _BLOCK]))
        bounds = chamfer_bounds(trees + block, track)[: len(trees), len(trees) :]

        def nearer(i: int) -> Neighbour:
            found = _nearest(lambda j: _chamfer(trees[i], block[j]), bounds[i], best[i].distance)
            return min(best[i], Neighbour(found.distance, start + found.cloud))

        return _in_parallel(nearer, len(trees), "nearest", track)

    for start in range(0, len(among), _BLOCK):
        best = search(start)
    return best


def in_unit_box(cloud: np.ndarray) -> np.ndarray:
    """Centres the cloud's bounding box, and scales its longest side to span [-1, 1]."""
    low, high = cloud.min(axis=0), cloud.max(axis=0)
    return (cloud - (low + high) / 2) / ((high - low).max() / 2 or 1.0)


def _nearest_metrics(
    name: str,
    distance: Callable[[int, int], float],
    bounds: np.ndarray,
    samples: int,
    threads: int,
    track: Track,
) -> dict[str, float]:
    """MMD, COV and 1-NNA of pooled clouds, of which the first `samples` are the samples."""
    known = functools.cache(distance)
    is_sample = np.arange(len(bounds)) < samples

    def nearest(i: int, among: np.ndarray) -> Neighbour:
        others = np.where(among & (np.arange(len(bounds)) != i), bounds[i], np.inf)
        return _nearest(lambda j: known(min(i, j), max(i, j)), others)

    def search(i: int) -> tuple[float, int, int]:
        return *nearest(i, is_sample != is_sample[i]), nearest(i, np.ones_like(is_sample)).cloud

    found = _in_parallel(search, len(bounds), name.upper(), track, threads)
    gap, across, overall = map(np.array, zip(*found, strict=True))
    return {
        f"mmd_{name}": float(gap[samples:].mean()),
        f"cov_{name}": len(set(across[:samples])) / (len(bounds) - samples),
        f"nna_{name}": float(np.mean(is_sample[overall] == is_sample)),
    }


def chamfer_metrics(
    samples: Sequence[np.ndarray], references: Sequence[np.ndarray], track: Track = untracked
) -> dict:
    trees = [_tree(cloud) for cloud in (*samples, *references)]
    return _nearest_metrics(
        "cd",
        lambda i, j: _chamfer(trees[i], trees[j]),
        chamfer_bounds(trees, track),
        len(samples),
        0,
        track,
    )


def emd_metrics(
    samples: Sequence[np.ndarray], references: Sequence[np.ndarray], track: Track = untracked
) -> dict:
    clouds = [np.asarray(cloud, np.float64) for cloud in (*samples, *references)]
    check_emd([len(cloud) for cloud in clouds])
    threads = min(usable_cores(), _EMD_BYTES // (8 * len(clouds[0]) ** 2))
    return _nearest_metrics(
        "emd",
        lambda i, j: emd(clouds[i], clouds[j]),
        emd_bounds(clouds, track),
        len(samples),
        threads,
        track,
    )


def jsd(samples: Sequence[np.ndarray], references: Sequence[np.ndarray]) -> float:
    """Jensen-Shannon divergence, in bits, of point counts on a 28^3 grid's nodes within 0.5."""
    nodes = np.array(list(itertools.product(np.linspace(-0.5, 0.5, 28), repeat=3)))
    grid = scipy.spatial.KDTree(nodes[np.linalg.norm(nodes, axis=1) <= 0.5])

    def occupancy(clouds: Sequence[np.ndarray]) -> np.ndarray:
        counts = np.zeros(grid.n)
        for cloud in clouds:
            counts += np.bincount(grid.query(cloud, workers=-1)[1], minlength=grid.n)
        return counts / counts.sum()

    p, q = occupancy(samples), occupancy(references)
    return float(
        np.sum(scipy.special.rel_entr(p, (p + q) / 2) + scipy.special.rel_entr(q, (p + q) / 2))
        / (2 * np.log(2))
    )
