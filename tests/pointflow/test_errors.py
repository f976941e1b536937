from pathlib import Path

import pytest

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import cli
from hk_ode_pointflow.errors import UserError, check_local
from hk_ode_pointflow.storage import checkpoints


@pytest.mark.parametrize(
    "command",
    [
        "--out gs://bucket/x --data missing",
        "train --data=gs://bucket/x",
        "sample gs://bucket/x --out new.npy",
        "interpolate run a.npy gs://bucket/x --out new.npy",
        "import file.pt --out gs://bucket/x",
    ],
)
def test_commands_refuse_urls(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.split()) == 1
    assert "gs://bucket/x is a URL" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["s3://bucket/x", Path("s3://bucket/x")])
def test_python_refuses_urls(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("out", "data", "init"):
        with pytest.raises(UserError, match="s3://bucket/x is a URL"):
            pointflow.train(**{"out": "run", "data": "missing", name: url})
    with pytest.raises(UserError, match="s3://bucket/x is a URL"):
        pointflow.load(url)


def test_local_paths_may_hold_colons():
    check_local("C:/runs", "/work/gs:/bucket", "runs/12:30/a", "node0:7777")


def test_a_folder_that_orbax_would_take_for_a_url_is_refused():
    with pytest.raises(UserError, match="cloud storage"):
        checkpoints.restore(Path("/gs/bucket/x"))
