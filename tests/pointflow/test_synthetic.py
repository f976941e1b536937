import numpy as np
from matplotlib.image import imread

from hk_ode_pointflow import plots
from hk_ode_pointflow.data.synthetic import POINTS, SPLIT_SIZES, synthetic_clouds


def test_splits_are_repeatable_and_share_no_shape():
    val, test = synthetic_clouds("val"), synthetic_clouds("test")
    assert val.shape == (SPLIT_SIZES["val"], POINTS, 3)
    np.testing.assert_array_equal(val, synthetic_clouds("val"))
    extents = np.ptp(np.concatenate([val, test]), axis=1)
    assert len(np.unique(extents.round(4), axis=0)) == len(extents)


def test_shapes_fill_a_centred_box_of_diagonal_one():
    clouds = synthetic_clouds("val")
    np.testing.assert_allclose(np.linalg.norm(np.ptp(clouds, axis=1), axis=-1), 1, atol=0.03)
    np.testing.assert_allclose(clouds.min(axis=1) + clouds.max(axis=1), 0, atol=0.04)


def test_picture_wraps_long_rows_and_draws_far_off_and_single_point_clouds(tmp_path):
    clouds = synthetic_clouds("val")[:9, :200].astype(np.float64)
    plots.save_clouds(tmp_path / "a.png", {"far": clouds + 5e6, "one": [clouds[0, :1]]})
    ink = imread(tmp_path / "a.png")[:, 40:, :3].min(axis=-1) < 0.9
    cells = ink.reshape(3, 200, 8, 200).any(axis=(1, 3))
    assert cells.sum(axis=1).tolist() == [8, 1, 1]


def test_curves_skip_what_is_not_a_number(tmp_path):
    records = [{"step": 1, "loss": 2.0, "steps": None}, {"step": 2, "loss": 1.0, "note": "a"}]
    plots.save_curves(tmp_path / "a.png", records)
    ink = imread(tmp_path / "a.png")[..., :3].min(axis=-1) < 0.9
    assert ink[:, :360].any() and not ink[:, 400:].any()
