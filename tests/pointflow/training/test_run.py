import json
import shutil

import jax
import numpy as np
import pytest

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import model, selection
from hk_ode_pointflow.data.screening import Extent
from hk_ode_pointflow.storage import checkpoints, runs
from hk_ode_pointflow.training import batches, losses

from .. import tiny


def log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    file = tmp_path_factory.mktemp("data") / "clouds.npy"
    np.save(file, np.sign(tiny.clouds(10)) + 0.05 * tiny.clouds(10))
    return file


@pytest.fixture(scope="module")
def finished(tmp_path_factory, data):
    run = tmp_path_factory.mktemp("runs") / "finished"
    assert tiny.train(run, data, "--steps", 300, "--tensorboard") == 0
    return run


def test_training_learns_and_leaves_its_pictures(finished):
    first, *_, last = log(finished)
    assert (last["step"], last["skipped"]) == (300, 0)
    assert last["recon"] < 0.8 * first["recon"]
    train = selection.shapes_to_score(finished, None, "train", None)
    assert runs.load(finished).extent == Extent.of(train)
    for picture in ("overview.png", "curves.png"):
        assert (finished / picture).read_bytes().startswith(b"\x89PNG")
    assert b"val_recon" in next((finished / "tensorboard").iterdir()).read_bytes()


def test_the_held_out_loss_is_logged_and_chooses_the_best_checkpoint(finished):
    measured = {r["step"]: r["val_recon"] for r in log(finished) if "val_loss" in r}
    assert list(measured) == [100, 200, 300] and measured[300] < measured[100]
    best = checkpoints.restore(finished / runs.BEST)
    assert best["best:step"] == min(measured, key=measured.get)

    # The loss itself, of the weights that were kept, on the val shape's first two batches.
    config, params, state, units, *_ = runs.load(finished, best=True)
    val = selection.shapes_to_score(finished, None, "val", None)

    @jax.jit
    def recon(batch):
        result = model.apply(config.model, params, state, lambda m: losses.loss(m, config, batch))
        return result.figures["recon"].mean()

    expected = np.mean([recon(batches.batch(val, units, config, i)) for i in range(2)])
    assert min(measured.values()) == pytest.approx(expected, rel=1e-4)


def test_a_finished_run_stays_as_it_is_even_if_its_data_has_moved(
    finished, data, tmp_path, no_overview
):
    run = shutil.copytree(finished, tmp_path / "run")
    assert tiny.train(run, shutil.copy(data, tmp_path), "--steps", 300) == 0
    tiny.assert_same_checkpoint(run, finished)


@pytest.mark.unoptimized
def test_likelihood_on_the_stock_solver_continues_a_matching_run(
    finished, data, tmp_path, no_overview, capsys
):
    flags = ["--objective", "likelihood", "--solver", "jax", "--init", finished]
    flags += ["--devices", min(2, jax.device_count())]
    assert tiny.train(tmp_path, data, *flags, "--minutes", 0.001) == 0
    said = capsys.readouterr().err
    assert "Holding out 1 shape as val (clouds.npy[2]) and 1 as test." in said
    assert "ended at step 1, too soon" in said and "more --minutes" in said
    (record,) = log(tmp_path)
    assert (record["step"], record["skipped"]) == (1, 0)
    assert record["seconds"] > 0.06
    before, after = (runs.load(run).params for run in (finished, tmp_path))
    change = max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), before, after)))
    assert 0 < change < 0.01


@pytest.mark.unoptimized
def test_failed_solves_stop_the_run_with_their_cause(data, tmp_path, capsys):
    flags = ["--objective", "likelihood", "--model.max-steps", 1, "--model.tolerance", 1e-7]
    assert tiny.train(tmp_path, data, *flags, "--model.no-latent-flow", "--steps", 50) == 1
    assert "10 skipped steps in a row: a solve ran out of steps" in capsys.readouterr().err
    assert log(tmp_path)[-1]["skipped"] == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--seed", 1], "--seed 0, not 1"),
        (["--solver", "rk4"], "--solver dopri5, not rk4"),
        (["--dataset.per-axis"], "--dataset.per-axis False, not True"),
        (["--steps", 100], "--steps 300, not --steps 100"),
        (["--minutes", 400], "--steps 300, not --minutes 400"),
    ],
)
def test_other_settings_on_a_run_are_refused(finished, data, flags, message, capsys):
    settings = (finished / "run.json").read_text()
    assert tiny.train(finished, data, *flags) == 1
    assert message in capsys.readouterr().err
    assert (finished / "run.json").read_text() == settings


def test_other_data_and_a_second_process_are_refused(finished, data, tmp_path, capsys):
    np.save(tmp_path / "other.npy", 2 * np.load(data))
    assert tiny.train(finished, tmp_path / "other.npy") == 1
    assert "was trained on different data" in capsys.readouterr().err
    with runs.locked(finished):
        assert tiny.train(finished, data) == 1
    assert "another process is training" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 0], "--steps must be above 0"),
        (["--steps", 1, "--minutes", 1], "only one of"),
        (["--training.batch-size", 1], "batch statistics"),
        (["--training.times", 5], "multiple of"),
        (["--training.kinetic-weight", 1], "--objective likelihood"),
        pytest.param(["--devices", 3], "shared evenly", marks=pytest.mark.four_devices),
        (["--hosts.count", 2, "--hosts.index", 2], "--hosts.index"),
        (["--init", "nowhere"], "not a run"),
    ],
)
def test_bad_flags_are_explained_and_leave_no_folder(data, tmp_path, flags, message, capsys):
    assert tiny.train(tmp_path / "run", data, *flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("index", [0, 2, 8], ids=["train", "val", "test"])
def test_a_shape_in_other_units_is_named_in_any_split(tmp_path, index):
    clouds = tiny.clouds(10)
    clouds[index] *= 1000
    with pytest.raises(pointflow.UserError, match=rf"data\[{index}\]: .*other units"):
        pointflow.train(tmp_path / "run", clouds)
    assert not (tmp_path / "run").exists()


@pytest.mark.unoptimized
def test_a_stray_point_sets_no_units_and_the_run_resumes_with_it(tmp_path, monkeypatch):
    def stop(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr("hk_ode_pointflow.training.loop.train_to_end", stop)
    clouds = np.random.default_rng(0).uniform(-1, 1, (2, 500, 3))
    clouds[0, 0] = 1000
    options = {"model": tiny.MODEL, "training": {"optimizer": "sgd"}}
    for _ in ("begun", "resumed"):
        with pytest.raises(KeyboardInterrupt):
            pointflow.train(tmp_path, clouds, **options)
        settings = runs.read_settings(tmp_path)
        assert settings.normalisation.std[0] == pytest.approx(3**-0.5, rel=0.03)
        assert settings.extent.largest == pytest.approx(12**0.5, rel=0.06)


@pytest.mark.unoptimized
def test_categories_epochs_and_sgd_and_evaluation_on_an_unchanged_split(tmp_path, no_overview):
    for i, cloud in enumerate(tiny.clouds(20)):
        folder = tmp_path / "data" / "ab"[i % 2]
        folder.mkdir(parents=True, exist_ok=True)
        np.save(folder / f"{i}.npy", cloud)
    run, data = tmp_path / "run", tmp_path / "data"
    flags = ["--dataset.categories", "a", "--epochs", 3, "--training.optimizer", "sgd"]
    assert tiny.train(run, data, *flags) == 0
    assert runs.read_settings(run).training_shapes == 8
    assert log(run)[-1]["step"] == 3 * 8 / 4

    def loaded(split, data=None, categories=None):
        return {shape.name for shape in selection.shapes_to_score(run, data, split, categories)}

    assert [len(loaded(split)) for split in ("train", "val", "test")] == [8, 1, 1]
    val, test = loaded("val"), loaded("test")
    assert val | test == loaded("all", data / "a")
    assert len(loaded("train") | val | test) == 10
    assert loaded("val", categories=("a", "b")) == val
    np.save(data / "a" / "00.npy", 2 * tiny.clouds(1)[0])
    assert loaded("val") == val
    assert loaded("all") == val | test | {str(data / "a" / "00.npy")}
