"""Runs that are killed, interrupted or spread over hosts, each in a process of its own."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import jax
import numpy as np
import pytest

import hk_ode_pointflow as pointflow
from hk_ode_pointflow.storage import checkpoints

from .. import tiny

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="only a CPU repeats a run bit for bit"
)

LENGTH = ("--steps", 100, "--model.no-latent-flow")


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A run with no interruption, beside its data.

    It is trained from Python on arrays, so the runs that equal it show that the command agrees.
    """
    folder = tmp_path_factory.mktemp("unbroken")
    np.save(folder / "clouds.npy", tiny.clouds(10))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hk_ode_pointflow.training.run.save_overview", lambda *_: None)
        model = tiny.MODEL | tiny.FEW_FEATURES | {"latent_flow": False}
        options = {"model": model, "training": tiny.TRAINING}
        pointflow.train(folder / "run", tiny.clouds(10), steps=100, devices=2, **options)
    return folder / "run"


@pytest.fixture
def launch(tmp_path, unbroken):
    """Starts `train` on the same data in a process of its own."""
    processes = []
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(unbroken.parent / "cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }

    def start(*flags):
        arguments = tiny.arguments(tmp_path / "run", unbroken.parent / "clouds.npy", *flags)
        command = [sys.executable, tiny.SCRIPT, *arguments]
        processes.append(subprocess.Popen(command, env=os.environ | cache))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()


def wait_for_a_save(run, process):
    """Returns while a checkpoint is being written, after at least one new one is whole."""
    before = checkpoints.saved_steps(run)
    while checkpoints.saved_steps(run) == before or not any(run.glob("checkpoints/*tmp*")):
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
    tiny.assert_same_checkpoint(run / "best", unbroken / "best")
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
    assert 0 < checkpoints.saved_steps(run)[-1] < 100
    assert [process.wait(240) for process in hosts()] == [0, 0]
    tiny.assert_same_checkpoint(run / "best", unbroken / "best")
    tiny.assert_same_checkpoint(run, unbroken)
