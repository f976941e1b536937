from pathlib import Path

import pytest

from hk_ode_pointflow.cli import naming
from hk_ode_pointflow.data import Shape
from hk_ode_pointflow.errors import UserError

from .. import tiny


def test_names_are_short_and_differ(tmp_path):
    names = {
        "a/scan.ply": "a/scan",
        "b/scan.ply": "b/scan.ply",
        "b/scan.xyz": "b/scan.xyz",
        "stack.npy[0]": "stack[0]",
        "stack.npy[1]": "stack[1]",
        "stack[1].ply": "stack[1]~2",
        "Stuhl ä 1.5 $_$.ply": "Stuhl ä 1.5 $_$",
        "STUHL Ä 1.5 $_$.ply": "STUHL Ä 1.5 $_$~2",
        "two\nlines \udcff.ply": "two_lines _",
    }
    shapes = [Shape.from_points(str(tmp_path / name), [[0, 0, 0]]) for name in names]
    assert naming.names_of(shapes, tmp_path) == list(names.values())
    (tmp_path / "a").mkdir()
    (tmp_path / "a/scan.ply").touch()
    assert naming.names_of(shapes[:1], Path(shapes[0].name)) == ["scan"]
    assert naming.names_of(shapes[:1], tmp_path / "*/scan.ply") == ["a/scan"]
    (tmp_path / "set.h5").touch()
    named = Shape.from_points(str(tmp_path / "set.h5/data[3]"), [[0, 0, 0]])
    assert naming.names_of([named], tmp_path / "set.h5/data") == ["set/data[3]"]


def test_names_from_a_file_stay_in_the_folder():
    names = naming.fit_for_files(["../up", "/root", "C:\\a", ".hidden", ""])
    assert names == ["_./up", "_/root", "C__a", "_hidden", "_"]


def test_a_list_that_does_not_fit_its_result_is_ignored_aloud(tmp_path, caplog):
    with naming.listing(tmp_path / "a.npy", ["ä", "b"]):
        pass
    assert naming.read_list(tmp_path / "a.npy", 2) == ["ä", "b"] and not caplog.text
    assert naming.read_list(tmp_path / "a.npy", 3) == [] and "not a list of 3" in caplog.text


def test_a_result_and_its_list_are_replaced_together_or_not_at_all(tmp_path):
    result = tmp_path / "a.npy"
    with naming.listing(result, ["old"]):
        result.write_text("old")
    with tiny.full_disk(4), pytest.raises(UserError), naming.listing(result, ["new"]):
        result.write_text("new")
    for names in (["new"], []):
        with pytest.raises(ZeroDivisionError), naming.listing(result, names):
            raise ZeroDivisionError
    assert (result.read_text(), naming.read_list(result, 1)) == ("old", ["old"])
