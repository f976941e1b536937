"""The one-file example trains on a folder, draws a picture, and refuses files it cannot use."""

import re
import runpy

import numpy as np
import pytest
from matplotlib.image import imread

from . import tiny

SCRIPT = tiny.SCRIPT.with_name("minimal.py")


@pytest.fixture(scope="module")
def minimal():
    return runpy.run_path(str(SCRIPT))


def test_it_is_short_and_uses_only_public_names():
    source = SCRIPT.read_text(encoding="utf-8")
    assert len(source.splitlines()) <= 200
    assert not re.search(r"hk_ode(_|\._|\.[a-z]\w*\.)|from hk_ode", source)


@pytest.mark.unoptimized
def test_it_learns_and_draws(minimal, tmp_path, capsys, monkeypatch):
    rng, names = np.random.default_rng(0), minimal["main"].__globals__
    # Fields of one hidden layer compile faster.
    monkeypatch.setitem(names, "cnf", lambda name, _: minimal["cnf"](name, [16]))
    monkeypatch.setitem(names, "SHOWN", 2)
    for i in range(9):  # Airplanes of different point counts, in other units.
        np.save(tmp_path / f"{i}.npy", 1000 * minimal["make_shape"](2, rng)[250 * i :] + 5e6)
    minimal["main"](["--data", str(tmp_path), "--steps", "100", "--out", str(tmp_path / "a.png")])
    distance = float(re.search(r"held-out .*: (\S+)", capsys.readouterr().out)[1])
    assert 0 < distance < 0.5  # After one step it is 1.1.
    assert np.ptp(imread(tmp_path / "a.png")) > 0.5


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ones((9, 2)), r"a\.npy must hold .*\(9, 2\)"),
        (np.full((9, 3), np.nan), r"a\.npy must hold finite"),
        (np.ones((9, 3)), r"more than 6 \.npy files"),
    ],
)
def test_unusable_data_is_refused(minimal, tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(SystemExit, match=message):
        minimal["main"](["--data", str(tmp_path)])


@pytest.mark.parametrize(
    ("name", "message"), [("a.pgn", "ending"), ("a", "ending"), ("folder.png", "cannot write")]
)
def test_an_unusable_picture_is_refused_first(minimal, tmp_path, capsys, name, message):
    (tmp_path / "folder.png").mkdir()
    with pytest.raises(SystemExit):
        minimal["main"](["--data", str(tmp_path), "--out", str(tmp_path / name)])
    assert message in capsys.readouterr().err
