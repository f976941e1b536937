import numpy as np
import pytest

from hk_ode_pointflow.data import Shape

LINE = Shape.from_points("line", np.arange(10)[:, None] * np.ones(3))


@pytest.mark.parametrize(("n", "most"), [(7, 1), (10, 1), (25, 3)])
def test_a_cloud_repeats_points_only_as_it_must(n, most):
    drawn = LINE.sample(n, np.random.default_rng(0))
    assert drawn.shape == (n, 3) and drawn.dtype == np.float64
    assert np.unique(drawn[:, 0], return_counts=True)[1].max() == most


@pytest.mark.parametrize(("n", "size"), [(3, 3), (100, 5)])
def test_halves_are_disjoint(n, size):
    first, second = LINE.halves(n, np.random.default_rng(0))
    assert len(first) == len(second) == size
    assert len({*first[:, 0], *second[:, 0]}) == 2 * size


def test_a_mesh_is_sampled_uniformly_by_area():
    vertices = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [3, 0, 1], [0, 1, 1]])
    offset = 5648340.123
    mesh = Shape.from_mesh("two", vertices + offset, [[0, 0, 3], [0, 1, 2], [3, 4, 5]])
    drawn = mesh.sample(100_000, np.random.default_rng(0)) - offset
    assert set(drawn[:, 2]) == {0, 1}
    upper = drawn[drawn[:, 2] == 1, :2] / [3, 1]
    assert len(upper) / len(drawn) == pytest.approx(0.75, abs=0.005)
    assert upper.min() >= 0 and upper.sum(axis=1).max() <= 1
    np.testing.assert_allclose(upper.mean(axis=0), 1 / 3, atol=0.003)
    np.testing.assert_allclose(upper.var(axis=0), 1 / 18, atol=0.001)
