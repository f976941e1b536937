"""Polygons are covered by their triangles, and nothing else is."""

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from hk_ode_pointflow.data.files import read_file
from hk_ode_pointflow.data.polygons import shape_from_polygons

DART = [(0, 0), (2, 1), (4, 0), (2, 3)]
U = [(0, 0), (3, 0), (3, 2), (2, 2), (2, 1), (1, 1), (1, 2), (0, 2)]


@pytest.mark.parametrize(("outline", "area"), [(DART, 4), (U, 5), (U[::-1], 5)])
@pytest.mark.parametrize("angles", [(0, 0, 0), (90, 0, 0), (20, 70, 40)])
def test_a_concave_face_from_any_corner_in_any_plane(outline, area, angles):
    flat = np.pad(outline, [(0, 0), (0, 1)])
    vertices = Rotation.from_euler("xyz", angles, degrees=True).apply(flat) + 5e6
    for first in range(len(outline)):
        face = np.roll(np.arange(len(outline)), first)
        assert shape_from_polygons("a", vertices, [face]).area == pytest.approx(area)


def test_a_warped_face_keeps_the_diagonal_from_its_first_corner():
    vertices = [(0, 0, 0), (1, 1, 0), (2, 0, 0), (1, 0.1, 0.5)]
    assert shape_from_polygons("a", vertices, [[0, 1, 2, 3]]).area == pytest.approx(1 + 0.26**0.5)


def test_no_point_is_drawn_from_a_notch(tmp_path):
    path = tmp_path / "a.obj"
    path.write_text("".join(f"v {x} {y} 0\n" for x, y in U) + "f 1 2 3 4 5 6 7 8\nf 1 2 5 6\n")
    (shape,) = read_file(path)
    x, y, _ = shape.sample(2000, np.random.default_rng(0)).T
    assert shape.area == 5 + 2 and not ((abs(x - 1.5) < 0.5) & (y > 1)).any()
