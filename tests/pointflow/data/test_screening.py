import json
from dataclasses import asdict

import numpy as np
import pytest
import trimesh

from hk_ode_pointflow.data import Shape, normalisation
from hk_ode_pointflow.data.screening import (
    Extent,
    check_like_training,
    check_training_set,
    misfits,
    without_strays,
)
from hk_ode_pointflow.data.synthetic import synthetic_clouds
from hk_ode_pointflow.errors import UserError

CLOUDS = synthetic_clouds("val")[:12, :2000].astype(np.float64)
SURVEY = np.array([4e6, -2e6, 30.0])


def shapes_of(*clouds):
    return [Shape.from_points(f"scan{i}", cloud) for i, cloud in enumerate(clouds)]


def test_clean_clouds_come_back_whole():
    rng = np.random.default_rng(0)
    blobs = [rng.normal(size=(n, 3)) * [1, 0.5, 2] for n in (1, 9, 40, 256, 4096) for _ in range(5)]
    rings = 1.8 / np.tan(np.radians(rng.choice(np.linspace(2, 25, 16), 4000)))
    angles = rng.uniform(0, 2 * np.pi, 4000)
    lidar = rings[:, None] * np.stack([np.cos(angles), 0 * angles, np.sin(angles)], axis=1)
    repeated = np.repeat(CLOUDS[0, :100], rng.integers(1, 40, 100), axis=0)
    two_parts = np.concatenate([CLOUDS[0], CLOUDS[1, :30] / 3 + 2])
    padded = np.concatenate([CLOUDS[0] + 1, np.zeros((500, 3))])
    for cloud in [*CLOUDS, *blobs, lidar, repeated, two_parts, padded, np.ones((50, 3))]:
        np.testing.assert_array_equal(without_strays(cloud), cloud)


@pytest.mark.parametrize("distance", [0.7, 30, 1e17])
@pytest.mark.parametrize("kind", ["one", "clump", "scattered"])
def test_strays_go_and_nothing_else(distance, kind):
    rng = np.random.default_rng(0)
    ways = rng.normal(size=(1 if kind == "one" else 6, 3)) + (40 if kind == "clump" else 0)
    strays = distance * ways / np.linalg.norm(ways, axis=1, keepdims=True)
    for cloud in CLOUDS[:4]:
        dirty = np.insert(cloud, 7, strays, axis=0) + SURVEY
        np.testing.assert_array_equal(without_strays(dirty), cloud + SURVEY)


def test_a_stray_inside_a_dense_scan_goes():
    ball = np.random.default_rng(0).normal(size=(200_000, 3))
    ball /= np.linalg.norm(ball, axis=1, keepdims=True)
    np.testing.assert_array_equal(without_strays(np.vstack([ball, [0, 0.5, 0]])), ball)


@pytest.mark.parametrize(
    ("odd", "message", "per_shape_helps"),
    [
        (np.array([[525, 0, 320], [0, 525, 240], [0, 0, 1]]), "has 3 points .* Move it", False),
        (np.eye(4)[:, :3], "has 4 points where others have 2,000", False),
        (np.ones((99, 3)), "is a single point", False),
        (CLOUDS[0] * 1000, "millimetres instead of metres. If so, divide .* by 1000,", True),
        (CLOUDS[0] / 100, "metres instead of centimetres. If so, multiply .* by 100,", True),
        (CLOUDS[0] * 25.4, "other units", True),
        (CLOUDS[0] + [0, 500, 0], r"far from the others.* offset by \(\S+, (500|499.9)", True),
    ],
)
def test_the_one_shape_that_does_not_fit_is_named(odd, message, per_shape_helps):
    shapes = shapes_of(*CLOUDS, odd)
    with pytest.raises(UserError, match=rf"\Ascan12: [^\n]*{message}[^\n]*\Z"):
        check_training_set(shapes, per_shape=False)
    assert list(misfits(shapes, per_shape=True)) == ([] if per_shape_helps else [12])


def test_many_misfits_are_found_and_a_few_named():
    with_poses = shapes_of(*CLOUDS[:6], *[np.eye(4)[:, :3]] * 13)
    assert list(misfits(with_poses, False)) == list(range(6, 19))
    with pytest.raises(UserError, match=r"scan15: .*\n3 more shapes"):
        check_training_set(with_poses, False)
    for others in (CLOUDS[6:] * 1000, CLOUDS[6:] + SURVEY):
        assert list(misfits(shapes_of(*CLOUDS[:6], *others), False)) in (
            list(range(6)),
            list(range(6, 12)),
        )


def test_honest_variety_is_no_misfit(caplog):
    box = trimesh.creation.box()
    for shapes in [
        shapes_of(*CLOUDS[:6] * 0.1, *CLOUDS[6:] * 2.5 + [0, 0.4, 0]),
        shapes_of(*CLOUDS[:, :3] * 1e-6),
        shapes_of(*CLOUDS[:, :1]),
        shapes_of(*CLOUDS + SURVEY, CLOUDS[0, :30] + SURVEY),
        shapes_of(*CLOUDS, np.vstack([CLOUDS[0], SURVEY])),
        shapes_of(CLOUDS[0]),
        [*shapes_of(*CLOUDS), Shape.from_mesh("box", box.vertices, box.faces)],
    ]:
        check_training_set(shapes, per_shape=False)
    assert not caplog.text


def test_what_may_be_meant_gets_a_warning(caplog):
    tenfold = shapes_of(*CLOUDS, 10 * CLOUDS[0])
    scattered = shapes_of(*CLOUDS + 100 * np.arange(12)[:, None, None])
    for per_shape in (True, False):
        check_training_set(tenfold, per_shape)
        check_training_set(scattered, per_shape)
    first, second = caplog.messages
    assert first.startswith("scan12: is about 9.") and "lie some 520 apart" in second


def test_extent_is_of_the_shapes_that_fit_and_survives_json():
    corners = np.repeat(trimesh.creation.box([2, 3, 6]).vertices, 10, axis=0)
    strayed = np.vstack([3 * corners, SURVEY])
    extent = Extent.of(shapes_of(corners, 2 * corners + [1, -2, 0], strayed, 1e4 * corners))
    assert extent == Extent(7, 14, 21, (0, -2, 0), (1, 0, 0))
    assert json.loads(json.dumps(asdict(extent)))["low"] == [0, -2, 0]


@pytest.mark.parametrize("stored", [True, False])
def test_input_must_be_like_the_training_shapes(stored):
    shapes, cloud = shapes_of(*CLOUDS[1:] + SURVEY), CLOUDS[0]
    extent, units = Extent.of(shapes) if stored else None, normalisation.fit(shapes, False, False)
    for fine in (cloud, 1.5 * cloud, cloud[:1], np.vstack([cloud, [1e4, 0, 0]])):
        check_like_training("a.ply", fine + SURVEY, extent, units)
    corner = cloud[(cloud[:, 1:] > [0.25, -1]).all(axis=1)]
    check_like_training("a.ply", corner + SURVEY, extent, units, partial=True)
    for wrong, message in [
        (1000 * cloud + SURVEY, "millimetres instead of metres"),
        (cloud / 1000, "multiply its coordinates by 1000"),
        (cloud + SURVEY + [3, 0, 0], r"offset by \((3|2.9)"),
    ]:
        for partial in (False, True):
            with pytest.raises(UserError, match=f"^a.ply: .*{message}"):
                check_like_training("a.ply", wrong, extent, units, partial)
        check_like_training("a.ply", wrong, extent, normalisation.fit(shapes, True, False))
