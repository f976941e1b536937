import json
import os
import resource
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from hk_ode_pointflow import cli, runs, train_command
from hk_ode_pointflow.config import Config, preset
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.inference import Inference
from hk_ode_pointflow.normalisation import Normalisation

from . import tiny
from .tiny import quick_compiles  # noqa: F401

FIRST_RELEASE = Path(__file__).parent / "run_format_1"
LENGTH = ("--steps", 100, "--model.no-latent-flow")


def weights(seed, size=1000):
    return {"layer": {"w": np.random.default_rng(seed).normal(size=size)}}


def assert_holds(run, seed):
    np.testing.assert_array_equal(runs.load(run).params["layer"]["w"], weights(seed)["layer"]["w"])


@pytest.fixture
def run(tmp_path):
    units = Normalisation((5e6 + 0.1, 2.0, 3.0), (0.1, 0.1, 0.1))
    runs.create(tmp_path / "run", runs.Trained(preset("small"), weights(0), {}, units))
    return tmp_path / "run"


def test_a_run_keeps_its_settings_and_is_not_overwritten(run):
    trained = runs.load(run)
    assert trained.config == preset("small")
    assert trained.normalisation.mean == (5e6 + 0.1, 2.0, 3.0)
    with pytest.raises(UserError, match="already in use"):
        runs.create(run, trained._replace(params=weights(1)))
    assert_holds(run, 0)


def test_missing_options_keep_their_old_meaning_and_newer_runs_are_refused(run):
    stored = json.loads((run / "run.json").read_text())

    def reopened(**changes):
        (run / "run.json").write_text(json.dumps(stored | changes))
        return runs.load(run).config

    assert reopened(config={"model": {}}) == Config()
    for changes in ({"format": 2}, {"config": {"model": {"attention": True}}}):
        with pytest.raises(UserError, match="Upgrade"):
            reopened(**changes)
    with pytest.raises(UserError, match="damaged"):
        reopened(config=None)


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, damage, capsys):
    runs.save(run, 5, runs.pack(weights(5), {}), keep=0)
    assert_holds(run, 5)
    files = [file for file in (run / "checkpoints/5").rglob("*") if file.is_file()]
    file = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:50] if damage == "truncate" else content)
    if damage == "delete":
        file.unlink()
    assert_holds(run, 0)
    assert "Skipping damaged" in capsys.readouterr().err

    runs.save(run, 3, runs.pack(weights(3), {}), keep=0)
    assert runs.checkpoint_steps(run) == [0, 3]
    assert_holds(run, 3)


def test_a_full_disk_leaves_the_last_checkpoint(run):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UserError, match="make room"):
            runs.save(run, 1, runs.pack(weights(1, 2**19), {}), keep=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_holds(run, 0)
    runs.save(run, 1, runs.pack(weights(1), {}), keep=0)
    assert_holds(run, 1)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run with no interruption, beside its data."""
    folder = tmp_path_factory.mktemp("unbroken")
    np.save(folder / "clouds.npy", tiny.clouds(10))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train_command, "save_overview", lambda *_: None)
        assert tiny.train(folder / "run", folder / "clouds.npy", *LENGTH, "--devices", 2) == 0
    return folder / "run"


@pytest.fixture
def launch(tmp_path, unbroken):
    """Starts `train` on the same data in a process of its own."""
    processes = []
    quick = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "cache"),
        "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    }

    def start(*flags):
        arguments = tiny.arguments(tmp_path / "run", unbroken.parent / "clouds.npy", *flags)
        command = [sys.executable, Path(cli.__file__).with_name("train.py"), *arguments]
        processes.append(subprocess.Popen(command, env=os.environ | quick))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_for_a_save(run, process):
    """Returns while a checkpoint is being written, after at least one new one is whole."""
    before = runs.checkpoint_steps(run)
    while runs.checkpoint_steps(run) == before or not any(run.glob("checkpoints/*tmp*")):
        assert process.poll() is None
        time.sleep(0.002)


def test_a_run_killed_in_a_save_and_then_interrupted_ends_like_an_unbroken_one(
    tmp_path, unbroken, launch
):
    run, flags = tmp_path / "run", (*LENGTH, "--devices", 2)
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        process = launch(*flags, "--save-every", 0)
        wait_for_a_save(run, process)
        process.send_signal(number)
        assert process.wait(120) == status
    assert launch(*flags).wait(240) == 0
    tiny.assert_same_checkpoint(run, unbroken)
    steps = [json.loads(line)["step"] for line in (run / "log.jsonl").read_text().splitlines()]
    assert steps == sorted(set(steps))


def test_two_hosts_stop_together_resume_and_end_like_one(tmp_path, unbroken, launch):
    def hosts(*flags):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        flags = (*LENGTH, *flags, "--hosts.count", 2, "--hosts.coordinator", address)
        return [launch(*flags, "--hosts.index", index) for index in range(2)]

    run, processes = tmp_path / "run", hosts("--save-every", 0)
    wait_for_a_save(run, processes[0])
    processes[1].terminate()
    assert [process.wait(120) for process in processes] == [143, 143]
    assert 0 < runs.checkpoint_steps(run)[-1] < 100
    assert [process.wait(240) for process in hosts()] == [0, 0]
    tiny.assert_same_checkpoint(run, unbroken)


def test_a_run_of_the_first_release_means_the_same():
    model = Inference(runs.load(FIRST_RELEASE))
    expected = np.load(FIRST_RELEASE / "expected.npz")
    (log_prob,) = model.log_prob([expected["points"]], [expected["points"]])
    np.testing.assert_allclose(log_prob, expected["log_prob"], atol=1e-3)
    np.testing.assert_allclose(model.codes_from(expected["noise"]), expected["codes"], atol=1e-3)


def test_a_run_of_the_first_release_goes_on_for_the_minutes_it_has_left(tmp_path, monkeypatch):
    monkeypatch.setattr(train_command, "save_overview", lambda *_: None)
    run = shutil.copytree(FIRST_RELEASE, tmp_path / "run")
    before = runs.restore(run)
    minutes = (before["progress:seconds"] + 0.01) / 60
    assert cli.main(["train", "--out", str(run), "--minutes", str(minutes)]) == 0
    after = runs.restore(run)
    assert after["progress:step"] == before["progress:step"] + 1
    assert after["progress:seconds"] > before["progress:seconds"]
    assert after["progress:skipped"] == 0
