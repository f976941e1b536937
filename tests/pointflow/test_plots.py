import numpy as np
from matplotlib.image import imread

from hk_ode_pointflow import plots
from hk_ode_pointflow.data.synthetic import synthetic_clouds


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
