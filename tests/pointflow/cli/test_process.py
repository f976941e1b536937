import os
import subprocess

import jax
import pytest

from hk_ode_pointflow.cli import process

SLURM = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}
CROWDED = SLURM | {"SLURM_NTASKS": "8"}


@pytest.mark.parametrize(
    ("env", "devices"),
    [
        (SLURM, []),
        (CROWDED, None),
        (CROWDED | {"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),
        (CROWDED | {"CUDA_VISIBLE_DEVICES": "3"}, []),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "1,2"}, None),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, []),
        (SLURM | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, None),
        ({}, None),
    ],
)
def test_jax_shares_out_gpus_only_among_processes_that_see_the_same_ones(env, devices, monkeypatch):
    given = {}
    monkeypatch.setattr(os, "environ", dict(env))
    monkeypatch.setattr(jax.distributed, "initialize", lambda *_, **options: given.update(options))
    process.set_up_jax(process.Hosts(count=2), None)
    assert given["local_device_ids"] == devices


@pytest.mark.parametrize(
    ("version", "status", "known"), [((0, 11, 2), 1, True), ((9,), 0, True), ((9,), -6, False)]
)
def test_devices_get_a_long_timeout_wherever_xla_has_one(version, status, known, monkeypatch):
    monkeypatch.setattr(os, "environ", {"XLA_FLAGS": "--mine"})
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(subprocess, "run", lambda *a, **_: subprocess.CompletedProcess(a, status))
    process.set_up_jax(process.Hosts(), None)
    assert ("terminate_timeout" in os.environ["XLA_FLAGS"]) == known
    assert os.environ["XLA_FLAGS"].endswith("--mine")
