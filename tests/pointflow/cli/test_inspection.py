import json
from pathlib import Path

import numpy as np
import pytest
import trimesh
from matplotlib.image import imread

from hk_ode_pointflow import cli
from hk_ode_pointflow.data import inspect, inspection, load_split
from hk_ode_pointflow.errors import UserError

CORNERS = np.repeat(trimesh.creation.box([1, 2, 3]).vertices, 5, axis=0)


@pytest.fixture(autouse=True)
def _scans(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("scans").mkdir()
    for i in range(8):
        np.save(f"scans/{i}.npy", CORNERS)
    np.save("scans/mm.npy", 1000 * CORNERS)
    np.savetxt("scans/intrinsics.txt", [[525, 0, 320], [0, 525, 240], [0, 0, 1]])
    trimesh.creation.box().export("box.stl")


def test_totals_files_splits_and_misfits():
    np.save("stack.npy", [CORNERS] * 3)
    seen = inspect("scans", Path("box.stl"), "stack.npy", "scans/0.npy", split_seed=3)
    files = {file.pop("path"): file for file in seen.pop("files")}
    assert list(seen.pop("misfits")) == ["scans/intrinsics.txt", "scans/mm.npy"]
    assert seen.pop("points") == 12 * 40 + 3 + files["box.stl"]["points"]
    box = dict(bbox_min=[-500, -1000, -1500], bbox_max=[525, 1000, 1500])
    assert seen == dict(shapes=14, triangles=12, area=6, splits=dict(train=9, val=2, test=2), **box)
    assert files["stack.npy"] == dict(
        bytes=128 + 3 * 40 * 24,
        shapes=3,
        points=120,
        bbox_min=[-0.5, -1, -1.5],
        bbox_max=[0.5, 1, 1.5],
        splits=dict(train=1, val=1, test=1),
    )
    assert files[load_split("scans", "val", seed=3)[0].name]["splits"] == {"val": 1}


def test_a_file_in_no_split_folder_counts_but_has_no_split():
    Path("scans/train").mkdir()
    Path("scans/0.npy").rename("scans/train/0.npy")
    seen = inspect("scans")
    assert (seen["shapes"], seen["splits"]) == (10, {"train": 1})


def test_the_command_prints_a_line_for_each_file_and_draws(capsys, monkeypatch):
    monkeypatch.setattr(inspection, "_PICTURED_SHAPES", 4)
    assert cli.main(["inspect", "scans", "box.stl", "--out", "new/a.png", "--up", "-z"]) == 0
    printed = capsys.readouterr()
    lines = [" ".join(line.split()) for line in printed.out.splitlines()]
    assert lines[10].startswith("scans/mm.npy 1.09kB 1 40 1000 x 2000 x 3000 t")
    assert "splits 8 train, 1 val, 1 test" in lines or "splits 8 train, 1 test, 1 val" in lines
    assert lines[-1].startswith("scans/mm.npy: is about") and "--dataset.per-shape" in lines[-1]
    assert imread("new/a.png").shape[:2] == (200, 840) and "Drew 4 of 11" in printed.err
    assert cli.main(["inspect", "box.stl", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == inspect("box.stl")


@pytest.mark.parametrize(
    ("paths", "options", "message"),
    [
        ([], {}, "one or more files"),
        ([["scans"]], {}, "one or more files"),
        (["scans"], {"out": "scans/0.npy"}, "must end in .png"),
        (["scans"], {"out": "box.stl/a.png"}, "cannot be written"),
        (["scans"], {"out": "a.png", "up": "w"}, "one of x, y, z, -x"),
    ],
)
def test_mistakes(paths, options, message):
    with pytest.raises(UserError, match=message):
        inspect(*paths, **options)
