"""What a run trains on and holds out, as its files change. No model is trained here."""

import shutil

import numpy as np
import pytest

from hk_ode_pointflow.config import ARRAYS, Config
from hk_ode_pointflow.data import load_split, normalisation
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.selection import shapes_to_score
from hk_ode_pointflow.storage import runs
from hk_ode_pointflow.training import division

from .. import tiny

CLOUDS = tiny.clouds(40, 8)
VAL, TEST = [1, 18], [8, 19]  # of the first twenty
TRAIN = [i for i in range(20) if i not in VAL + TEST]


def save(folder, indices, name="{:02}.npy"):
    folder.mkdir(parents=True, exist_ok=True)
    for i in indices:
        np.save(folder / name.format(i), CLOUDS[i])
    return folder


def ids(shapes):
    return [int(np.abs(CLOUDS - shape.points).sum((1, 2)).argmin()) for shape in shapes]


def begin(run, data, init=None, old=False):
    """Writes the settings of a new run, or with `old` those of format 2."""
    source = data if isinstance(data, list) else str(data)
    config = Config(data=ARRAYS if source is data else source, init=init and str(init))
    shapes = division.for_new_run(config, source)
    units = normalisation.fit(shapes.train, False, False)
    run.mkdir()
    roster = None if old else shapes.roster
    runs.write_settings(run, runs.Settings(config, units, len(shapes.train), roster=roster))
    return shapes


def resumed(run, data):
    return division.for_resumed_run(run, runs.read_settings(run), str(data))


def scored(run, split, data=None):
    return sorted(ids(shapes_to_score(run, data, split, None)))


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def data(tmp_path):
    return save(tmp_path / "data", range(20))


def test_renamed_moved_and_added_files_change_no_split(run, data, tmp_path, caplog):
    shapes = begin(run, data)
    assert (
        shapes.describe_held_out() == "Holding out 2 shapes as val (01.npy, 18.npy) and 2 as test."
    )
    (data / "01.npy").rename(data / "z.npy")
    (data / "05.npy").rename(data / "01.npy")
    save(data, [20, 21], "0{}.npy")
    for place in (data, shutil.copytree(data, tmp_path / "moved")):
        assert [scored(run, split, place) for split in ("train", "val", "test")] == [
            TRAIN,
            VAL,
            TEST,
        ]
        assert scored(run, "all", place) == sorted([*VAL, *TEST, 20, 21])
        again = resumed(run, place)
        assert (ids(again.train), sorted(ids(again.val))) == (TRAIN, VAL)
    assert "Left out 2 shapes that are new" in caplog.text
    assert "Left out 16 of the 22 shapes" in caplog.text
    assert "does not train on 2 new ones" in caplog.text


def test_an_edited_training_file_is_not_held_out_and_stops_resuming(run, data):
    begin(run, data)
    np.save(data / "05.npy", CLOUDS[5].round(3))
    assert scored(run, "all") == sorted(VAL + TEST)
    with pytest.raises(UserError, match=r"different data.*Missing or changed: \S*05.npy\."):
        resumed(run, data)


def test_copies_of_training_shapes_are_in_no_other_split(run, tmp_path):
    data = tmp_path / "named"
    for split, indices in {"train": [0, 1, 2], "val": [2, 3], "test": [0]}.items():
        save(data / split, indices, split + "{}.npy")
    assert ids(begin(run, data).val) == scored(run, "val") == scored(run, "all") == [3]
    with pytest.raises(UserError, match="none of its shapes is held out"):
        scored(run, "test")


def test_other_data_is_divided_by_the_seed_unless_it_holds_training_shapes(run, data, tmp_path):
    begin(run, data)
    other = save(tmp_path / "other", range(20, 40))
    assert scored(run, "val", other) == [20 + i for i in VAL]
    save(other, [0])
    with pytest.raises(UserError, match='with `split="all"`'):
        scored(run, "val", other)
    assert scored(run, "all", other) == list(range(20, 40))


def test_scoring_a_tenth_of_held_out_data_is_not_silent(run, tmp_path, caplog):
    np.savez(file := tmp_path / "a.npz", data=CLOUDS[:20], unseen=CLOUDS[20:])
    begin(run, file / "data")
    assert scored(run, "test") == TEST and len(scored(run, "all", file / "unseen")) == 20
    assert not caplog.text
    scored(run, "test", file / "unseen")
    assert "test is 2 of its 20 shapes" in caplog.text


def test_an_array_named_as_a_split_is_scored_whole(run, tmp_path, caplog):
    np.savez(file := tmp_path / "a.npz", data=CLOUDS[:20], test_data=CLOUDS[20:])
    begin(run, file / "data")
    assert scored(run, "test", file / "test_data") == list(range(20, 40))
    assert not caplog.text
    again = resumed(run, file / "*")
    assert (ids(again.train), ids(again.val)) == (TRAIN, VAL)


def test_an_old_run_on_a_file_with_two_arrays_asks_for_one(run, tmp_path):
    np.savez(file := tmp_path / "a.npz", data=CLOUDS[:20])
    begin(run, file, old=True)
    np.savez(file, data=CLOUDS[:20], test_data=CLOUDS[20:])
    with pytest.raises(UserError, match="cannot tell which of its arrays"):
        scored(run, "val")
    assert scored(run, "val", file / "data") == ids(resumed(run, file / "data").val) == VAL


def test_arrays_are_known_in_any_order_and_in_files(run, data):
    begin(run, tiny.shapes_of(CLOUDS[:20]))
    backwards = tiny.shapes_of(np.float32(CLOUDS[::-1]))
    assert scored(run, "val", backwards) == scored(run, "val", data) == VAL


@pytest.mark.parametrize("old", [False, True])
def test_what_earlier_runs_trained_on_is_never_held_out(run, data, tmp_path, old):
    first, second = tmp_path / "first", tmp_path / "second"
    begin(first, data, old=old)
    assert ids(begin(tmp_path / "same", data, first).train) == TRAIN
    begin(second, save(tmp_path / "other", [38, 39]), first, old=old)
    more = save(tmp_path / "more", range(30))
    shapes = begin(run, more, second)
    held = scored(run, "val") + scored(run, "test")
    assert len(held) == 6 and not set(held) & set(TRAIN) and ids(shapes.val) == held[:3]
    assert scored(run, "all", tiny.shapes_of(CLOUDS[37:])) == [37]


def test_an_old_run_keeps_its_seeded_split_or_refuses(run, data, tmp_path):
    begin(run, data, old=True)
    (data / "00.glb").write_text("a format that its release did not read")
    assert ids(resumed(run, data).train) == TRAIN
    (data / "00.glb").unlink()
    assert scored(run, "val") == ids(load_split(data, "val")) == VAL
    assert scored(run, "all", save(tmp_path / "mixed", [0, 1, 30])) == [1, 30]
    (data / "01.npy").rename(data / "z.npy")
    for split in ("val", "all"):
        with pytest.raises(UserError, match="would now hold training shapes"):
            scored(run, split)


def test_training_needs_neither_val_nor_test_to_be_readable(tmp_path, caplog):
    for split in ("train", "val", "test"):
        save(tmp_path / split, [0])
    for split in ("val", "test"):
        (tmp_path / split / "bad.npy").touch()
    shapes = division.for_new_run(Config(data=str(tmp_path)), tmp_path)
    assert (ids(shapes.train), shapes.val) == ([0], [])
    assert "val/bad.npy: is empty" in caplog.text and "test/bad.npy" not in caplog.text
    assert "no held-out loss" in shapes.describe_held_out()


@pytest.mark.parametrize("named", [False, True])
def test_a_val_file_in_other_units_is_refused_on_resuming(run, tmp_path, named):
    data = tmp_path / "data"
    save(data / "train" if named else data, TRAIN)
    val = save(data / "val" if named else data, VAL + TEST)
    begin(run, data)
    np.save(val / "01.npy", 1000 * CLOUDS[1])
    with pytest.raises(UserError, match=r"01.npy: .*other units"):
        resumed(run, data)


def test_a_run_that_began_with_a_training_file_in_other_units_resumes(run, tmp_path):
    data = save(tmp_path / "data/train", TRAIN).parent
    save(data / "val", VAL)
    np.save(data / "train/00.npy", 1000 * CLOUDS[0])
    begin(run, data, old=True)
    assert ids(resumed(run, data).val) == VAL


def test_only_a_new_run_refuses_shapes_that_come_in_two_formats(run, data):
    np.savetxt(data / "00.xyz", CLOUDS[0])
    division.for_new_run(Config(), data)  # One pair may be two shapes.
    for i in range(20):
        np.savetxt(data / f"{i:02}.xyz", CLOUDS[i])
    with pytest.raises(UserError, match=r"00\.npy and 00\.xyz.*\*\.npy'"):
        begin(run, data)
    assert ids(division.for_new_run(Config(), data / "**/*.npy").train) == TRAIN
    both = begin(run, data / "**/*.*", old=True)
    assert ids(resumed(run, data).train) == ids(both.train)


def test_a_new_run_does_not_train_on_a_stack_that_is_named_as_test_shapes(data):
    np.save(data / "test_tube.npy", CLOUDS[0] + 0.01)
    assert division.for_new_run(Config(), data).dataset.by_seed
    np.save(data / "test_data.npy", np.stack(CLOUDS[:3]) + 0.02)
    with pytest.raises(UserError, match=r"test_data\.npy.*folders named train"):
        division.for_new_run(Config(), data)
