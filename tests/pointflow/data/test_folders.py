"""Finding shapes and splits in folders."""

import numpy as np
import pytest

from hk_ode_pointflow.data import load_split, read_shapes
from hk_ode_pointflow.data.folders import Dataset
from hk_ode_pointflow.errors import UserError

SPLITS = ("train", "val", "test")


def make(root, *names):
    """Each file is a cloud whose coordinates are all its position in `names`."""
    for index, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / name, np.full((4, 3), index))


def ids(shapes):
    return [int(shape.points[0, 0]) for shape in shapes]


def test_folders_give_categories_and_splits(tmp_path):
    make(tmp_path, "02691156/train/a.npy", "02691156/val/a.npy", "train/train/a.npy")
    make(tmp_path / "train", "Validation/a.npy")
    assert ids(load_split(tmp_path, "train")) == [0, 2]
    assert ids(load_split(tmp_path, "val")) == [1, 0]
    assert ids(load_split(tmp_path, "val", categories=["airplane"])) == [1]
    assert ids(load_split(tmp_path / "02691156", "val", categories=["02691156"])) == [1]
    with pytest.raises(UserError, match=r"no category 'boat'.*02691156"):
        load_split(tmp_path, "train", categories=["boat"])
    with pytest.raises(UserError, match="no test shapes, only train and val"):
        load_split(tmp_path, "test")


def test_one_split_folder_is_not_divided_again(tmp_path):
    make(tmp_path, "train/a.npy", "val/a.npy", "val/b.npy", "val/c.npy")
    assert ids(load_split(tmp_path / "val", "val")) == [1, 2, 3]
    with pytest.raises(UserError, match="no train shapes, only val"):
        load_split(tmp_path / "val", "train")


def test_file_names_give_splits(tmp_path):
    make(tmp_path, "data_train0.npy", "data_train1.npy", "data_test0.npy")
    (tmp_path / "shape_names.txt").write_text("airplane\nbed\n")
    (tmp_path / "train_files.txt").write_text("data_train0.npy\n")
    assert ids(load_split(tmp_path, "train")) == [0, 1]
    assert ids(load_split(tmp_path, "test")) == [2]


@pytest.mark.parametrize("stacked", [False, True])
def test_a_seed_divides_a_flat_folder_or_a_stack(tmp_path, stacked):
    path = tmp_path / "all.npy" if stacked else tmp_path
    if stacked:
        np.save(path, np.arange(30)[:, None, None] * np.ones((4, 3)))
    else:
        make(path, *(f"train_{i:02}.npy" for i in range(30)))
    train, val, test = (ids(load_split(path, split)) for split in SPLITS)
    assert sorted(train + val + test) == list(range(30))
    assert (val, test) == ([2, 13, 28], [10, 24, 26]), "existing runs rely on this division"
    assert ids(load_split(path, "val", seed=1)) != val


def test_two_shapes_are_all_for_training(tmp_path):
    make(tmp_path, "a.npy", "b.npy")
    assert ids(load_split(tmp_path, "train")) == [0, 1]
    with pytest.raises(UserError, match="none for val"):
        load_split(tmp_path, "val")


def test_stray_files_are_left_out(tmp_path, caplog):
    make(tmp_path, "train/a.npy", "mean.npy")
    (tmp_path / "train/__MACOSX").mkdir()
    for name in [".DS_Store", "._a.npy", "__MACOSX/a.npy", "Thumbs.db", "README.txt", "notes.txt"]:
        (tmp_path / "train" / name).write_text("not points")
    (tmp_path / "train/loop").symlink_to(tmp_path)
    assert ids(load_split(tmp_path, "train")) == [0]
    assert "notes.txt" in caplog.text and "mean.npy" in caplog.text


def test_every_bad_file_is_named_at_once(tmp_path):
    make(tmp_path, "a.npy")
    (tmp_path / "b.txt").touch()
    (tmp_path / "c.npy").symlink_to(tmp_path / "gone")
    with pytest.raises(UserError, match=r"b\.txt: is empty.*\n.*c\.npy: cannot be opened"):
        read_shapes(tmp_path)


def test_a_path_or_split_with_nothing_to_read_is_refused(tmp_path):
    with pytest.raises(UserError, match="holds no shapes"):
        load_split(tmp_path, "train")
    with pytest.raises(UserError, match="no such file or folder"):
        read_shapes(tmp_path / "missing")
    with pytest.raises(UserError, match="no split 'dev'"):
        load_split(None, "dev")


def test_no_path_means_the_built_in_shapes():
    assert load_split(None, "val")[0].name == "synthetic/chair/val_0"


@pytest.mark.parametrize("folder", ["airplanes", "airplanes/02691156"])
def test_the_airplanes_have_their_published_splits(outside_data, folder):
    assert [len(load_split(outside_data / folder, split)) for split in SPLITS] == [512, 100, 97]


def test_splits_gives_those_that_there_are(tmp_path):
    make(tmp_path, "named/train/a.npy", "named/test/a.npy", *(f"flat/{i}.npy" for i in range(5)))

    def found(path):
        dataset = Dataset(tmp_path / path)
        return {name: ids(dataset.split(name)) for name in dataset.splits}

    assert found("named") == {"train": [0], "test": [1]}
    assert found("flat") == {"train": [3, 5, 6], "val": [4], "test": [2]}
    assert found("flat/0.npy") == {"train": [2]}


def test_3d_files_that_no_reader_takes_are_counted_once(tmp_path, caplog):
    make(tmp_path, "train/a.npy", "val/a.npy")
    for name in ["a.e57", "b.E57", "c.step", "d.ply.gz", "photo.jpg", "a.mtl", "notes.tar.gz"]:
        (tmp_path / "train" / name).write_text("not read")
    assert Dataset(tmp_path).splits == ["train", "val"]
    (message,) = caplog.messages
    assert "Skipped 4 3-D files that cannot be read (2 .e57, 1 .step, 1 .ply.gz)" in message
