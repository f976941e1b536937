import numpy as np
import pytest
import trimesh
from matplotlib.image import imread

from hk_ode_pointflow import plots
from hk_ode_pointflow.data.synthetic import synthetic_clouds
from hk_ode_pointflow.errors import UserError

from . import tiny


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


def test_a_full_disk_leaves_the_earlier_picture(tmp_path):
    file = tmp_path / "a.png"
    file.write_bytes(b"earlier")
    for save, content in [(plots.save_clouds, {"": tiny.CLOUDS}), (plots.save_curves, [{"a": 1}])]:
        with tiny.full_disk(100), pytest.raises(UserError, match="cannot be written"):
            save(file, content)
        assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"earlier"


def cells(path, rows, **options):
    """The picture, as (row, column, y, x, colour)."""
    plots.save_clouds(path, rows, **options)
    pixels = imread(path)[:, 40:, :3]
    return pixels.reshape(len(pixels) // 200, 200, -1, 200, 3).swapaxes(1, 2)


@pytest.mark.parametrize(
    ("up", "axes"),
    [("z", "x -z y"), ("-z", "x z -y"), ("x", "y -x z"), ("-x", "-y x z"), ("-y", "x -y -z")],
)
def test_up_turns_a_shape_upright_without_mirroring_it(tmp_path, up, axes):
    cloud = np.random.default_rng(0).exponential(size=(50, 3))
    turned = np.stack([cloud[:, "xyz".index(a[-1])] * (3 - 2 * len(a)) for a in axes.split()], 1)
    upright = cells(tmp_path / "a.png", {"": [cloud]})
    np.testing.assert_allclose(cells(tmp_path / "a.png", {"": [turned]}, up=up), upright, atol=0.01)


def test_a_shared_frame_draws_a_part_where_it_is_in_the_whole(tmp_path):
    whole = np.linspace([0, 0, 0], [0, 1, 0], 200)
    for shared, top in [(True, 100), (False, 14)]:
        drawn = cells(tmp_path / "a.png", {"a": [whole[:100]], "b": [whole]}, shared_frame=shared)
        part, full = (np.flatnonzero((cell < 0.9).any(axis=(1, 2))) for cell in drawn[:, 0])
        assert [*part[[0, -1]], *full[[0, -1]]] == pytest.approx([top, 186, 14, 186], abs=4)


def test_a_mesh_is_solid_and_shaded_and_names_are_written_as_they_are(tmp_path):
    box = trimesh.creation.box().apply_translation([5e6, 0, 0])
    named, plain = cells(tmp_path / "a.png", {"": [box, box]}, names=["$\\x$ 椅子", ""])[0]
    _, pixels = np.unique(plain[50:150, 50:150].reshape(-1, 3), axis=0, return_counts=True)
    assert plain[50:150, 50:150].max() < 0.9 and (pixels > 1000).sum() == 3
    assert (named[:14] != plain[:14]).any() and (named[20:] == plain[20:]).all()
