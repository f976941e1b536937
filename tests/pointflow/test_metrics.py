import itertools

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, jensenshannon

from hk_ode_pointflow import metrics
from hk_ode_pointflow.data.synthetic import synthetic_clouds
from hk_ode_pointflow.errors import UserError


def dense_chamfer(a, b):
    squares = cdist(a, b, "sqeuclidean")
    return squares.min(axis=0).mean() + squares.min(axis=1).mean()


def dense_emd(a, b):
    cost = cdist(a, b)
    return cost[linear_sum_assignment(cost)].mean()


def all_pairs(distance, first, second):
    return np.array([[distance(a, b) for b in second] for a in first])


def from_matrix(name, matrix, samples):
    across = matrix[:samples, samples:]
    is_sample = np.arange(len(matrix)) < samples
    neighbour = (matrix + np.diag(np.full(len(matrix), np.inf))).argmin(axis=1)
    return {
        f"mmd_{name}": across.min(axis=0).mean(),
        f"cov_{name}": len(set(across.argmin(axis=1))) / across.shape[1],
        f"nna_{name}": np.mean(is_sample[neighbour] == is_sample),
    }


SHAPES = synthetic_clouds("val")[:14, :300].astype(np.float64)
POOLS = {
    "shapes": SHAPES,
    "survey coordinates": SHAPES[:, :64] + np.array([5e6, -3e6, 100]),
    "flat": SHAPES[:, :64] * [1, 0, 1],
    "outliers": np.concatenate([SHAPES[:, :64], 1e4 * SHAPES[:, :1]], axis=1),
    "duplicates": np.tile(SHAPES[:3, :64], (4, 1, 1)),
    "single points": SHAPES[:, :1],
    "all the same": np.ones((8, 5, 3)),
}


@pytest.mark.parametrize("pool", POOLS)
def test_pruned_search_equals_the_full_matrix(pool):
    clouds = POOLS[pool]
    cd, emd = all_pairs(dense_chamfer, clouds, clouds), all_pairs(dense_emd, clouds, clouds)
    assert np.all(metrics.chamfer_bounds([KDTree(c) for c in clouds]) <= cd * (1 + 1e-9) + 1e-18)
    assert np.all(metrics.emd_bounds(clouds) <= emd * (1 + 1e-9) + 1e-15)
    samples, references = clouds[:6], clouds[6:]
    assert metrics.chamfer_metrics(samples, references) == pytest.approx(from_matrix("cd", cd, 6))
    assert metrics.emd_metrics(samples, references) == pytest.approx(from_matrix("emd", emd, 6))


@pytest.mark.parametrize("pool", ["shapes", "duplicates"])
def test_the_nearest_of_many_clouds_is_found_across_blocks(pool, monkeypatch):
    monkeypatch.setattr(metrics, "_BLOCK", 4)
    clouds, among = POOLS[pool][:3], POOLS[pool][3:]
    matrix = all_pairs(dense_chamfer, clouds, among)
    distances, indices = zip(*metrics.nearest_chamfer(clouds, among), strict=True)
    assert distances == pytest.approx(matrix.min(axis=1))
    assert indices == tuple(matrix.argmin(axis=1))


def test_bounds_are_close_enough_to_prune():
    a, b = SHAPES[:2]
    assert metrics.chamfer_bounds([KDTree(a), KDTree(b)])[0, 1] > 0.9 * dense_chamfer(a, b)
    assert metrics.emd_bounds([a, b])[0, 1] > 0.9 * dense_emd(a, b)


def test_distances_in_closed_form():
    line = np.arange(5)[:, None] * [1.0, 0, 0]
    shifted = line + np.array([0, 0.3, 0.4])
    assert metrics.chamfer(line, shifted) == pytest.approx(2 * 0.25)
    assert metrics.emd(line, shifted[::-1]) == pytest.approx(0.5)
    assert metrics.chamfer(line, line[:1]) == pytest.approx((1 + 4 + 9 + 16) / 5)
    assert (metrics.one_way(line[:1], line), metrics.one_way(line, line[:1])) == (0, 6)
    assert metrics.spacing(3 * line) == 9
    box = np.array([[1, 10, 5], [9, 12, 5], [3, 11, 5]])
    assert metrics.in_unit_box(box).tolist() == [[-1, -0.25, 0], [1, 0.25, 0], [-0.5, 0, 0]]


def test_chamfer_takes_unequal_point_counts_and_emd_refuses_them():
    clouds = [cloud[: 20 + 7 * i] for i, cloud in enumerate(SHAPES)]
    expected = from_matrix("cd", all_pairs(dense_chamfer, clouds, clouds), 9)
    assert metrics.chamfer_metrics(clouds[:9], clouds[9:]) == pytest.approx(expected)
    with pytest.raises(UserError, match=r"from 20 to 111 points.*points=20`"):
        metrics.emd_metrics(clouds[:9], clouds[9:])


def test_emd_refuses_what_would_not_fit():
    cloud = np.zeros((metrics.MAX_EMD_POINTS + 1, 3))
    with pytest.raises(UserError, match="points=2048"):
        metrics.emd(cloud, cloud)


def test_jsd_counts_outside_points_for_their_nearest_node():
    nodes = np.array(list(itertools.product(np.arange(28) / 27 - 0.5, repeat=3)))
    nodes = nodes[(nodes**2).sum(axis=1) <= 0.25]
    sides = 3 * SHAPES[:4, :100], 3 * SHAPES[4:6, :100]
    p, q = (
        np.bincount(cdist(side.reshape(-1, 3), nodes).argmin(axis=1), minlength=len(nodes))
        for side in sides
    )
    assert metrics.jsd(*sides) == pytest.approx(jensenshannon(p, q, base=2) ** 2)
    assert metrics.jsd([np.full((3, 3), 0.2)], [np.full((7, 3), -0.2)]) == pytest.approx(1)


def test_metrics_agree_with_the_authors(outside_data):
    known = np.load(outside_data / "reference" / "metrics.npz")
    sides = known["samples"], known["references"]
    np.testing.assert_allclose(all_pairs(metrics.chamfer, *sides), known["cd"], rtol=1e-6)
    np.testing.assert_allclose(all_pairs(metrics.emd, *sides), known["emd"], rtol=1e-6)
    ours = metrics.chamfer_metrics(*sides) | metrics.emd_metrics(*sides)
    ours["jsd"] = metrics.jsd(*sides)
    assert ours == pytest.approx({key: float(known[key]) for key in ours}, rel=1e-6)
