"""Saving and loading a model."""

import json

import numpy as np
import pandas as pd
import pytest

from hk_ode import Density


@pytest.fixture
def path(frame, untrained, tmp_path):
    untrained(frame).save(tmp_path / "model")
    return tmp_path / "model"


@pytest.mark.parametrize(
    "names",
    [
        ["prix (€)", "a/b\n", "header"],
        [1, "1", 2.5],
        np.array([5, 3, 4]),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    ],
)
def test_names_and_bounds_survive(names, frame, untrained, tmp_path):
    frame = frame.abs().set_axis(names, axis=1)
    model = untrained(frame, bounds={frame.columns[0]: (0, None)})
    model.save(tmp_path / "model")
    loaded = Density.load(str(tmp_path / "model"))
    assert loaded.sample(2).columns.equals(frame.columns)
    assert loaded.log_prob(frame.iloc[:, ::-1]).equals(model.log_prob(frame))
    with pytest.raises(ValueError, match="outside its bounds"):
        loaded.fit(-frame)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[:-30],
        lambda data: b"a,b\n1,2\n",
        lambda data: data.replace(np.float64(np.inf).tobytes(), bytes(8), 1),
    ],
)
def test_a_damaged_file_is_refused(path, spoil):
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(ValueError, match="truncated or damaged"):
        Density.load(path)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.ones(3)}, "not written by Density.save"),
        ({"header": np.array({}, object)}, "not written by Density.save"),
        ({"header": json.dumps({"kind": "hk_ode.Density", "format": 2})}, "format 2.* Upgrade"),
    ],
)
def test_a_foreign_or_newer_archive_is_refused(tmp_path, arrays, message):
    np.savez(tmp_path / "other.npz", **arrays)
    with pytest.raises(ValueError, match=message):
        Density.load(tmp_path / "other.npz")


def test_a_failed_save_leaves_the_earlier_file(path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left on device")

    before, model = path.read_bytes(), Density.load(path)
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == before and list(path.parent.iterdir()) == [path]


def test_damage_that_ends_the_reading_of_a_large_array_early_is_noticed(tmp_path, rng, untrained):
    path = tmp_path / "wide.npz"
    untrained(rng.normal(size=(200, 40))).save(path)
    path.write_bytes(path.read_bytes().replace(b"(40, 40)", b"(40, 10)"))
    with pytest.raises(ValueError, match="truncated or damaged"):
        Density.load(path)
