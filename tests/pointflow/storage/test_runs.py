import json

import numpy as np
import pytest

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import model
from hk_ode_pointflow.config import Config, preset
from hk_ode_pointflow.data.normalisation import Normalisation
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.inference import Inference
from hk_ode_pointflow.storage import checkpoints, runs

from .. import tiny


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
    for changes in ({"format": runs.FORMAT + 1}, {"config": {"model": {"attention": True}}}):
        with pytest.raises(UserError, match="Upgrade"):
            reopened(**changes)
    with pytest.raises(UserError, match="damaged"):
        reopened(config=None)


@pytest.mark.parametrize("damage", ["truncate", "flip", "delete"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, damage, caplog):
    checkpoints.save(run, 5, checkpoints.pack(model.Weights(weights(5), {})), keep=0)
    assert_holds(run, 5)
    files = [file for file in (run / "checkpoints/5").rglob("*") if file.is_file()]
    file = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:50] if damage == "truncate" else content)
    if damage == "delete":
        file.unlink()
    assert_holds(run, 0)
    assert "Skipping damaged" in caplog.text

    checkpoints.save(run, 3, checkpoints.pack(model.Weights(weights(3), {})), keep=0)
    assert checkpoints.saved_steps(run) == [0, 3]
    assert_holds(run, 3)


def test_a_full_disk_leaves_the_last_checkpoint(run):
    resource = pytest.importorskip("resource", reason="Windows cannot limit a file's size")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UserError, match="make room"):
            checkpoints.save(run, 1, checkpoints.pack(model.Weights(weights(1, 2**19), {})), keep=0)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_holds(run, 0)
    checkpoints.save(run, 1, checkpoints.pack(model.Weights(weights(1), {})), keep=0)
    assert_holds(run, 1)


@pytest.mark.parametrize("run", [tiny.RUN_FORMAT_1, tiny.RUN_FORMAT_2], ids=lambda run: run.name)
def test_a_run_of_an_earlier_release_means_the_same(run):
    net, expected = Inference(runs.load(run)), np.load(run / "expected.npz")
    (log_prob,) = net.log_prob([expected["points"]], net.encode([expected["points"]]))
    np.testing.assert_allclose(log_prob, expected["log_prob"], atol=1e-3)
    np.testing.assert_allclose(net.codes_from(expected["noise"]), expected["codes"], atol=1e-3)


def test_a_run_of_format_3_keeps_its_categories_its_prior_and_its_completer():
    loaded, expected = (
        pointflow.load(tiny.RUN_FORMAT_3),
        np.load(tiny.RUN_FORMAT_3 / "expected.npz"),
    )
    assert loaded.categories == ("airplane", "chair", "mug", "table")
    mugs = loaded.sample(2, 40, category="mug", steps=4)
    np.testing.assert_allclose(mugs, expected["mugs"], atol=1e-4)
    np.testing.assert_allclose(loaded.complete(mugs, 40, steps=4), expected["whole"], atol=1e-4)
