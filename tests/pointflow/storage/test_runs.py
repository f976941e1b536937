import errno
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import model
from hk_ode_pointflow.config import Config, preset
from hk_ode_pointflow.data.normalisation import Normalisation
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.inference import Inference
from hk_ode_pointflow.storage import checkpoints, runs
from hk_ode_pointflow.training.run import _starting_weights

from .. import tiny


def weights(seed, size=1000):
    return {"layer": {"w": np.random.default_rng(seed).normal(size=size)}}


def assert_holds(run, seed, **choice):
    np.testing.assert_equal(runs.load(run, **choice).params, weights(seed))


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
def test_only_training_takes_an_earlier_checkpoint_for_a_damaged_one(run, damage, caplog):
    checkpoints.save(run, 5, checkpoints.pack(model.Weights(weights(5), {})), keep=0)
    assert_holds(run, 5)
    files = [file for file in (run / "checkpoints/5").rglob("*") if file.is_file()]
    file = max(files, key=lambda file: file.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:50] if damage == "truncate" else content)
    if damage == "delete":
        file.unlink()
    with pytest.raises(UserError, match=r"damaged checkpoint \S*5 .*`checkpoint=0`"):
        runs.load(run)
    assert_holds(run, 0, checkpoint=0)
    np.testing.assert_equal(checkpoints.unpack(checkpoints.restore(run)).params, weights(0))
    assert "Skipping damaged" in caplog.text

    checkpoints.save(run, 3, checkpoints.pack(model.Weights(weights(3), {})), keep=0)
    assert checkpoints.saved_steps(run) == [0, 3]
    assert_holds(run, 3)


def test_a_damaged_run_to_begin_with_gets_advice_that_train_can_follow(run, tmp_path, monkeypatch):
    monkeypatch.setattr("hk_ode_pointflow.training.run.initial_weights", lambda *_: None)
    (run / "checkpoints/5").mkdir()
    with pytest.raises(UserError, match=r"damaged checkpoint .*\)\. Restore it from a copy"):
        _starting_weights(tmp_path / "new", Config(init=str(run)))


@pytest.mark.parametrize("step", [1, 0], ids=["a new step", "the same step"])
def test_a_full_disk_leaves_the_last_checkpoint(run, step):
    with tiny.full_disk(2**20), pytest.raises(UserError, match="make room"):
        checkpoints.save(run, step, checkpoints.pack(model.Weights(weights(1, 2**19), {})), keep=0)
    assert_holds(run, 0)
    checkpoints.save(run, step, checkpoints.pack(model.Weights(weights(1), {})), keep=0)
    assert_holds(run, 1)
    assert {entry.name for entry in (run / "checkpoints").iterdir()} == {"0", str(step)}


def test_a_kill_while_a_step_is_being_replaced_leaves_that_step(run, monkeypatch):
    rename = Path.rename

    def killed(source, target):
        if source.name == "0.new":
            raise KeyboardInterrupt
        return rename(source, target)

    arrays = checkpoints.pack(model.Weights(weights(1), {}))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", killed)
        checkpoints.save(run, 0, arrays)
    assert_holds(run, 0)
    checkpoints.save(run, 0, arrays)
    assert_holds(run, 1)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_lock_that_outlived_its_process_is_named(run, monkeypatch):
    def no_flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", no_flock)
    (run / "lock").write_text("12345\nanother-host\n")
    with pytest.raises(UserError) as refusal, runs.locked(run):
        pass
    if "cannot lock" in str(refusal.value):
        pytest.skip("this version of filelock needs flock")
    assert f"delete {run / 'lock'}" in str(refusal.value)
    (run / "lock").unlink()
    with runs.locked(run), pytest.raises(UserError, match="another process"), runs.locked(run):
        pass


@pytest.mark.parametrize("run", [tiny.RUN_FORMAT_1, tiny.RUN_FORMAT_2], ids=lambda run: run.name)
def test_a_run_of_an_earlier_release_means_the_same(run):
    net, expected = Inference(runs.load(run)), np.load(run / "expected.npz")
    (log_prob,) = net.log_prob([expected["points"]], net.encode([expected["points"]]))
    np.testing.assert_allclose(log_prob, expected["log_prob"], atol=1e-3)
    np.testing.assert_allclose(net.codes_from(expected["noise"]), expected["codes"], atol=1e-3)


@pytest.mark.parametrize(
    ("run", "step"), [(tiny.RUN_FORMAT_3, None), (tiny.RUN_FORMAT_4, 3)], ids=["3", "4"]
)
def test_a_finished_model_keeps_its_categories_its_prior_and_its_completer(run, step):
    loaded = pointflow.load(run, checkpoint=step)
    expected = np.load(tiny.RUN_FORMAT_3 / "expected.npz")
    assert loaded.categories == ("airplane", "chair", "mug", "table")
    mugs = loaded.sample(2, 40, category="mug", steps=4)
    np.testing.assert_allclose(mugs, expected["mugs"], atol=1e-4)
    np.testing.assert_allclose(loaded.complete(mugs, 40, steps=4), expected["whole"], atol=1e-4)


def test_a_damaged_closing_stage_is_not_left_out_in_silence(tmp_path):
    run = shutil.copytree(tiny.RUN_FORMAT_3, tmp_path / "run")
    shutil.rmtree(next(run.glob("closing/*/checkpoints/0/d")))
    with pytest.raises(UserError, match=r"damaged checkpoint .*closing stage.*resume the run"):
        runs.load(run)
