"""A second host is simulated here. `test_loop.py` runs real hosts."""

import shutil

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import hk_ode_pointflow as pointflow
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.training import devices, hosts

from .. import tiny


@pytest.mark.parametrize(
    ("index", "fact"), [*enumerate(["checkpoint", "settings", "data", "weights"])]
)
def test_hosts_that_start_from_different_places_stop(index, fact, tmp_path, monkeypatch):
    def gather(own):
        other = own.copy()
        if own.dtype == np.uint32:
            other[index] += 1
        return np.stack([own, other])

    run = shutil.copytree(tiny.RUN_FORMAT_2, tmp_path / "run")
    before = (run / "run.json").read_text()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    monkeypatch.setattr(devices, "make_mesh", lambda *_: Mesh(jax.devices()[:1], devices.AXIS))
    monkeypatch.setattr(hosts, "_gather", gather)
    with pytest.raises(UserError, match=f"hosts 0 and 1 differ in their {fact}"):
        pointflow.train(run, np.load(run / "expected.npz")["clouds"], steps=50)
    assert (run / "run.json").read_text() == before


def test_one_hosts_refusal_reaches_the_others(monkeypatch):
    sent = []
    monkeypatch.setattr(hosts, "_gather", lambda own: sent.append(own) or np.stack([own, sent[0]]))
    with pytest.raises(UserError, match="no data"), hosts.together():
        raise UserError("no data")
    with pytest.raises(UserError, match="host 1 cannot train"), hosts.together():
        pass


def test_hosts_wait_for_hours_before_a_collective_that_would_wait_for_seconds(monkeypatch):
    calls = []

    def barrier(key, timeout_ms):
        calls.append("barrier" if timeout_ms > 3600_000 else "impatient")

    monkeypatch.setattr(jax.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(hosts, "get_barrier_sync_fn", lambda: barrier)
    monkeypatch.setattr(hosts, "_gather", lambda own: calls.append("gather") or own[None])
    with hosts.together():
        calls.append("load")
    with pytest.raises(UserError), hosts.together():
        raise UserError("no data")
    assert calls == ["load", "barrier", "gather", "barrier", "gather"]


def test_devices_are_named_by_number_and_kind():
    meshes = [Mesh(jax.devices("cpu")[:count], devices.AXIS) for count in (1, 2)]
    assert list(map(devices.describe, meshes)) == ["1 cpu device", "2 cpu devices"]
