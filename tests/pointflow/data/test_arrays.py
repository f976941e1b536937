"""Arrays that hold more, or less, than points."""

import h5py
import numpy as np
import pytest

from hk_ode_pointflow.data import Shape, shapes_from_arrays
from hk_ode_pointflow.data.files import read_file
from hk_ode_pointflow.errors import UserError

STACK = np.random.default_rng(0).random((4, 20, 3))


def save(path, array):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["data"] = array
    else:
        {".npy": np.save, ".npz": np.savez, ".txt": np.savetxt}[path.suffix](path, array)
    return path


def clouds(path):
    return [shape.points for shape in read_file(path)]


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.h5", "a.txt"])
@pytest.mark.parametrize(
    "index",
    [np.arange(20), np.arange(20) ** 2, np.arange(20) * 7 % 20],
    ids=["counting", "filtered", "shuffled"],
)
def test_an_index_is_never_read_as_x(tmp_path, name, index):
    with pytest.raises(UserError, match="may be a row index"):
        read_file(save(tmp_path / name, np.column_stack([index, STACK[0]])))


def test_whole_numbers_that_are_x(tmp_path):
    grid = np.column_stack([np.arange(20) // 4, STACK[0]])
    millimetres = np.arange(80).reshape(20, 4) ** 2
    line = np.column_stack([np.arange(20), STACK[0, :, :2]])
    for table in (grid, millimetres, line):
        np.testing.assert_array_equal(clouds(save(tmp_path / "a.npy", table)), [table[:, :3]])


def test_nan_pads_a_stack_and_is_counted_once(tmp_path, caplog):
    padded = STACK.copy()
    padded[1, 15:] = padded[3, 18:] = np.nan
    seen = clouds(save(tmp_path / "a.npy", padded))
    for cloud, whole, size in zip(seen, STACK, [20, 15, 20, 18], strict=True):
        np.testing.assert_array_equal(cloud, whole[:size])
    assert len(caplog.messages) == 1 and "dropped 7 points" in caplog.text
    padded[1, 19, 0] = 1
    with pytest.raises(UserError, match=r"\[1\]: 1 of 20 points are NaN.*point 20"):
        read_file(save(tmp_path / "a.npy", padded))
    with pytest.raises(UserError, match="all its 20 points are NaN"):
        read_file(save(tmp_path / "a.npy", STACK[0] * np.nan))


def test_zeros_at_the_end_of_a_cloud_are_read_aloud(tmp_path, caplog):
    padded = np.pad(STACK[0], [(0, 5), (0, 0)])
    np.testing.assert_array_equal(clouds(save(tmp_path / "a.h5", padded)), [padded])
    assert "end in a run of zeros" in caplog.text


@pytest.mark.parametrize(
    "options",
    [{}, {"fillvalue": -1}, {"chunks": (4, 20, 3)}, {"chunks": (1, 8, 3), "compression": "gzip"}],
)
def test_a_stack_that_was_only_partly_written(tmp_path, options):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file.create_dataset("data", STACK.shape, "f8", **options)[:3] = STACK[:3]
    with pytest.raises(UserError, match="only partly written"):
        read_file(path)
    with h5py.File(path, "a") as file:
        file["data"][3] = STACK[3]
    np.testing.assert_array_equal(clouds(path), STACK)


def test_a_virtual_dataset_needs_all_its_sources(tmp_path):
    layout = h5py.VirtualLayout(STACK.shape, "f8")
    for i, cloud in enumerate(STACK):
        layout[i] = h5py.VirtualSource(save(tmp_path / f"{i}.h5", cloud).name, "data", cloud.shape)
        with h5py.File(tmp_path / f"first {i + 1}.h5", "w") as file:
            file.create_virtual_dataset("data", layout)
    np.testing.assert_array_equal(clouds(tmp_path / "first 4.h5"), STACK)
    with pytest.raises(UserError, match="only partly written"):
        read_file(tmp_path / "first 3.h5")
    (tmp_path / "2.h5").unlink()
    with pytest.raises(UserError, match=r"data in 2\.h5, which is missing"):
        read_file(tmp_path / "first 4.h5")


@pytest.mark.parametrize("kind", ["hard", "soft", "external", "external group"])
def test_points_behind_a_link_are_read_and_not_the_normals(tmp_path, kind):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["scan/points"] = STACK
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["normals"], file["loop"] = -STACK, h5py.SoftLink("/")
        if kind == "external group":
            file["scan"] = h5py.ExternalLink("other.h5", "scan")
        elif kind == "external":
            file["points"] = h5py.ExternalLink("other.h5", "scan/points")
        else:
            file["data"] = STACK
            file["points"] = file["data"] if kind == "hard" else h5py.SoftLink("/data")
    np.testing.assert_array_equal(clouds(path), STACK)


@pytest.mark.parametrize("link", [h5py.SoftLink("/gone"), h5py.ExternalLink("gone.h5", "points")])
def test_a_broken_link_is_not_replaced_by_another_array(tmp_path, link):
    with h5py.File(path := tmp_path / "a.h5", "w") as file:
        file["normals"], file["points"] = -STACK, link
    for named in (path, path / "points"):
        with pytest.raises(UserError, match="points is a link to a missing file or array"):
            read_file(named)


@pytest.mark.parametrize("shape", [(5_000_000, 4, 3), (100_001, 1, 3), (1_000_001, 3, 17)])
def test_a_stack_of_too_many_shapes_is_refused_before_any_is_made(tmp_path, monkeypatch, shape):
    monkeypatch.delattr(Shape, "from_points")
    stack = np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.int8, shape)
    with pytest.raises(UserError, match=f"a.npy: holds {shape[0]:,} shapes of"):
        read_file(tmp_path / "a.npy")
    with pytest.raises(UserError, match=f"data: holds {shape[0]:,} shapes of"):
        shapes_from_arrays("data", stack)
