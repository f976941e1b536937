import numpy as np
import pytest

from hk_ode_pointflow.inference.surfaces import surface_of

RNG = np.random.default_rng(0)
DIRECTIONS = RNG.normal(size=(30_000, 3))
SPHERE = DIRECTIONS / np.linalg.norm(DIRECTIONS, axis=1, keepdims=True)


def test_a_sphere_far_away_is_one_solid_ball_whatever_strays_there_are():
    centre = np.array([4e6, -2e6, 30])
    mesh = surface_of(centre + np.vstack([SPHERE, RNG.uniform(-30, 30, (10, 3))]))
    mesh.vertices -= centre
    assert mesh.is_watertight and mesh.euler_number == 2
    np.testing.assert_allclose(np.linalg.norm(mesh.vertices, axis=1), 1, atol=0.05)
    assert mesh.volume == pytest.approx(4 / 3 * np.pi, rel=0.1)


def test_parts_that_do_not_touch_are_all_kept():
    mesh = surface_of(np.vstack([SPHERE, 0.2 * SPHERE[:1200] + [2, 0, 0]]))
    assert mesh.is_watertight and mesh.body_count == 2


def test_a_flat_sheet_gets_two_sides():
    mesh = surface_of(RNG.random((30_000, 3)) * [1, 1, 0])
    assert mesh.is_watertight and mesh.volume > 0
    np.testing.assert_allclose(mesh.bounds, [[0, 0, 0], [1, 1, 0]], atol=0.02)
