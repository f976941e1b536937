"""A path can name arrays and files, and must do so where several could hold the shapes."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest

from hk_ode_pointflow.data import inspect, read_shapes
from hk_ode_pointflow.data.folders import Dataset
from hk_ode_pointflow.data.paths import covers
from hk_ode_pointflow.errors import UserError

CLOUD = np.random.default_rng(0).random((20, 3))


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(name, **arrays):
    """A number stands for a stack of one cloud, whose coordinates have that whole part."""
    arrays = {key: CLOUD[None] + a if np.isscalar(a) else a for key, a in arrays.items()}
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".npz"):
        np.savez(name, **arrays)
    else:
        with h5py.File(name, "w") as file:
            file.update(arrays)
    return name


def ids(shapes):
    return [int(shape.points[0, 0]) for shape in shapes]


def splits(path, *categories):
    dataset = Dataset(path, categories)
    return {name: ids(dataset.split(name)) for name in dataset.splits}


def suggestions(path):
    """The paths that the error message for this path suggests."""
    with pytest.raises(UserError, match="cannot tell which") as error:
        splits(path)
    return re.findall(r"(?:as in|with) '(.*?)'", str(error.value))


@pytest.mark.parametrize("file", ["a.npz", "a.h5"])
@pytest.mark.parametrize(
    ("other", "count"), [("test_data", 1), ("valPoints", 1), ("data2", 1), ("unseen", 2)]
)
def test_a_second_array_of_shapes_is_not_dropped(file, other, count):
    save(file, data=1, **{other: np.stack([CLOUD + 2] * count)})
    one, every = suggestions(file)
    assert ids(read_shapes(one)) == [1]
    assert ids(read_shapes(every)) == [1] + [2] * count
    assert ids(read_shapes(f"{file}/{other}")) == [2] * count


@pytest.mark.parametrize("file", ["a.npz", "a.h5"])
def test_taking_every_array_leaves_out_normals_and_labels(file, caplog):
    save(file, data=1, test_data=2, normal=3, test_label=np.zeros((1, 1)))
    assert ids(read_shapes(suggestions(file)[1])) == [1, 2]
    assert "['normal', 'test_label']" in caplog.text
    assert ids(read_shapes(f"{file}/n*")) == [3]


def test_what_describes_the_points_needs_no_choice():
    others = {"point_normals": 2, "curvature": 3, "test_label": np.eye(4), "pose": np.eye(4)}
    others |= {"points_mean": CLOUD[:1], "points_bbox": CLOUD[:2], "camera_pos": CLOUD[:8]}
    assert ids(read_shapes(save("a.npz", points=1, notes=np.array([None]), **others))) == [1]


@pytest.mark.parametrize("file", ["a.npz", "a.h5"])
def test_arrays_and_groups_give_splits_and_categories(file):
    names = [f"{group}/{split}" for group in ("02691156", "sofa") for split in ("train", "val")]
    save(file, **{name: i for i, name in enumerate(names)})
    one, every = suggestions(file)
    assert splits(one) == {"train": [0]}
    assert splits(every) == {"train": [0, 2], "val": [1, 3]}
    assert splits(every, "airplane") == {"train": [0], "val": [1]}
    assert splits(f"{file}/*/val") == {"val": [1, 3]}
    assert [(held["path"], held["shapes"]) for held in inspect(every)["files"]] == [(file, 4)]


@pytest.mark.parametrize(("name", "split"), [("test_data", "test"), ("valPoints", "val")])
def test_a_held_out_array_is_not_pooled_with_the_others(name, split):
    save("train.npz", data=1, **{name: 2})
    for _ in range(2):
        assert splits(suggestions("train.npz")[1]) == {"train": [1], split: [2]}
        assert splits(f"train.npz/{name}") == {split: [2]}
        save("test.npz", data=3)  # With it, the first file's own name gives a split too.


def test_an_array_named_train_is_that_split_unless_it_is_a_kind_of_shape():
    save("a.npz", train_data=np.stack([CLOUD + 1] * 3))
    assert splits("a.npz/train_data") == {"train": [1, 1, 1]}
    assert Dataset(save("b.npz", bus=0, car=1, train=2) + "/*").by_seed
    save("c.npz", **{"train/train_1": 0, "test/train_2": 1})
    assert splits("c.npz/*/*") == {"train": [0], "test": [1]}


def test_an_array_is_named_in_every_file():
    for i, name in enumerate(["set_train0", "set_train1", "set_test0"]):
        save(f"[old]/{name}.h5", data=i, data_noisy=9)
    assert splits("[old]/*.h5/data") == {"train": [0, 1], "test": [2]}


def test_a_pattern_opens_no_folder_that_it_rules_out(monkeypatch):
    for i, name in enumerate(["a.h5", "lost+found/a.h5", "set/val/a.h5", "set/other/a.h5"]):
        save(name, data=i)
    opened, iterdir = set(), Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: opened.add(path.name) or iterdir(path))
    assert ids(read_shapes("*.h5/data") + read_shapes("s*/val")) == [0, 2]
    assert opened == {"", "set", "val"}


def test_a_pattern_covers_only_the_files_that_it_would_take():
    save("set/a.h5", data=0)
    paths = ["set", "set/**/*.npy", "s*", "set/*.npy", "set/a.h5/data", "*.h5/data"]
    assert [path for path in paths if covers(Path(path), Path("set/new/b.npy"))] == paths[:3]


def test_a_group_or_its_vertices_are_a_mesh():
    mesh = {"vertices": np.diag([0.0, 2, 3]), "faces": np.array([[0, 1, 2]])}
    save("a.h5", **{f"{group}/{name}": a for group in "ab" for name, a in mesh.items()})
    assert [shape.area for shape in read_shapes("a.h5/*")] == [3, 3]
    assert suggestions(save("a.npz", points=CLOUD, **mesh))
    assert [read_shapes(f"a.npz/{name}")[0].area for name in ("vertices", "points")] == [3, 0]


def test_several_files_of_each_shape_are_not_all_trained_on():
    for i in range(2):
        save(f"set/chair/{i}/pointcloud.npz", points=i, normals=9)
        save(f"set/chair/{i}/points.npz", points=5 + i)
    one, every = suggestions("set")
    assert splits(one, "chair") == {"train": [0, 1]}
    assert ids(Dataset(every).shapes) == [0, 5, 1, 6]
    assert suggestions("set/ch*")


@pytest.mark.parametrize(
    "names",
    [
        ("a", "b"),
        ("cloud_1", "cloud_2"),
        ("points_train", "points_test"),
        ("vertebra_L1", "vertebra_T1"),
    ],
)
def test_categories_may_name_their_shapes_alike(names):
    for category in ("chair", "table"):
        for name in names:
            save(f"set/{category}/{name}.npz", points=0)
    assert len(Dataset("set").shapes) == 4


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("a.h5/typo", r"has no array typo. Choose from \['points'\]"),
        ("a.h5/x*", r"has no array x\*. Choose from \['points'\]"),
        ("b.h5/points", "no such file or folder"),
        ("*.ply", "matches no file"),
    ],
)
def test_a_name_that_finds_nothing(path, message):
    save("a.h5", points=0)
    with pytest.raises(UserError, match=message):
        read_shapes(path)
