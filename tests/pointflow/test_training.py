import json
import shutil

import jax
import numpy as np
import pytest

from hk_ode_pointflow import (
    batches,
    devices,
    model,
    normalisation,
    runs,
    scoring,
    step,
    train_command,
)
from hk_ode_pointflow.config import TrainingConfig, updated
from hk_ode_pointflow.data import Shape
from hk_ode_pointflow.errors import UserError

from . import tiny
from .tiny import quick_compiles  # noqa: F401


def shapes_of(clouds):
    return [Shape.from_points(str(i), cloud) for i, cloud in enumerate(clouds)]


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


@pytest.fixture
def no_overview(monkeypatch):
    monkeypatch.setattr(train_command, "save_overview", lambda *_: None)


def test_normalisation_keeps_the_precision_of_survey_coordinates():
    clouds = tiny.clouds() * [1, 2, 3] + [5e6, -4e6, 100]
    units = normalisation.fit(shapes_of(clouds), per_shape=False, per_axis=False)
    seen = units.apply(clouds)
    np.testing.assert_allclose(seen.mean((0, 1)), 0, atol=1e-8)
    np.testing.assert_allclose(seen.std(), 1)
    np.testing.assert_allclose(units.undo(np.float32(seen)), clouds, rtol=0, atol=1e-5)


def test_per_shape_and_per_axis_normalisation_leave_a_flat_axis_flat():
    clouds = tiny.clouds() * [1, 20, 0] + np.arange(6)[:, None, None]
    units = normalisation.fit(shapes_of(clouds), per_shape=True, per_axis=True)
    config = tiny.config("small", None, training={"points": 64})
    seen = batches.batch(shapes_of(clouds), units, config, 0).clouds
    np.testing.assert_allclose(seen.mean(1), 0, atol=1e-6)
    np.testing.assert_allclose(seen.std(1), [[1, 1, 0]] * 4, atol=1e-6)


def test_every_epoch_shows_every_shape_once_and_hosts_agree():
    shapes = shapes_of(np.arange(6)[:, None, None] * np.ones((6, 20, 3)))
    arguments = shapes, normalisation.Normalisation(), tiny.config("small", None)
    drawn = [batches.batch(*arguments, index) for index in range(3)]
    epochs = np.concatenate([batch.clouds[:, 0, 0] for batch in drawn]).reshape(2, 6)
    np.testing.assert_array_equal(np.sort(epochs), [range(6)] * 2)
    assert (epochs[0] != epochs[1]).any()
    assert len(np.unique(np.concatenate([batch.keys for batch in drawn]), axis=0)) == 12
    for part, whole in zip(batches.batch(*arguments, 1, range(2, 4)), drawn[1], strict=True):
        np.testing.assert_array_equal(part, whole[2:])


def test_rotation_keeps_heights_and_distances():
    arguments = shapes_of(tiny.clouds()), normalisation.Normalisation(mean=(1, 2, 3))
    config = tiny.config("small", None)
    plain = batches.batch(*arguments, config, 0).clouds
    turned = batches.batch(*arguments, updated(config, {"dataset": {"rotate": "y"}}), 0).clouds
    np.testing.assert_allclose(turned[..., 1], plain[..., 1], atol=1e-6)
    np.testing.assert_allclose((turned**2).sum(-1), (plain**2).sum(-1), rtol=1e-5)
    assert np.abs(turned - plain).max() > 1


@pytest.mark.parametrize(
    ("schedule", "shares"),
    [
        ("linear", [1, 0.75, 0]),
        ("cosine", [1, np.cos(np.pi / 8) ** 2, 0]),
        ("exponential", [1, 0.01**0.25, 0.01]),
        ("step", [1, 0.1, 0.1]),
        ("constant", [1, 1, 1]),
    ],
)
def test_schedules(schedule, shares):
    options = TrainingConfig(schedule=schedule, learning_rate=2.0, warmup_steps=3)
    rates = [step.learning_rate(options, 9, done) for done in (0.4, 0.625, 1.0)]
    np.testing.assert_allclose(rates, 2 * np.array(shares), atol=1e-6)
    assert step.learning_rate(options, 0, 0.0) == 0.5


def test_a_step_averages_weights_and_a_bad_one_changes_nothing():
    config = tiny.config("paper", "matching", training={"average": 0.9})
    advance = jax.jit(step.make_step(config, devices.make_mesh(4, 1)))
    old = step.new_learner(config.training, *model.fresh(config.model))
    old, batch = old._replace(updates=np.int32(1000)), tiny.batch()

    new, report = advance(old, batch, 0.0)
    assert report.applied
    assert new.params["point_flow/cnf_0"] == old.params["point_flow/cnf_0"]
    for part, module, name in ((0, "encoder/point_0", "w"), (1, "point_flow/norm_0", "var")):
        before, after = old[part][module][name], new[part][module][name]
        assert (before != after).any()
        average = new.average[part][module][name]
        np.testing.assert_allclose(average, 0.9 * before + 0.1 * after, atol=1e-6)

    batch.clouds[1, 2, 0] = np.nan
    new, report = advance(old, batch, 0.0)
    assert not report.applied
    jax.tree.map(np.testing.assert_array_equal, new, old)


def test_training_learns_and_leaves_its_pictures(finished):
    first, *_, last = log(finished)
    assert (last["step"], last["skipped"]) == (300, 0)
    assert last["recon"] < 0.8 * first["recon"]
    for picture in ("overview.png", "curves.png"):
        assert (finished / picture).read_bytes().startswith(b"\x89PNG")
    assert b"recon" in next((finished / "tensorboard").iterdir()).read_bytes()


def test_a_finished_run_stays_as_it_is_even_if_its_data_has_moved(
    finished, data, tmp_path, no_overview
):
    run = shutil.copytree(finished, tmp_path / "run")
    assert tiny.train(run, shutil.copy(data, tmp_path), "--steps", 300) == 0
    tiny.assert_same_checkpoint(run, finished)


def test_likelihood_on_the_stock_solver_continues_a_matching_run(
    finished, data, tmp_path, no_overview
):
    flags = ["--objective", "likelihood", "--solver", "jax", "--init", finished, "--devices", 2]
    assert tiny.train(tmp_path, data, *flags, "--minutes", 0.001) == 0
    (record,) = log(tmp_path)
    assert (record["step"], record["skipped"]) == (1, 0)
    assert record["seconds"] > 0.06
    before, after = (runs.load(run).params for run in (finished, tmp_path))
    change = max(jax.tree.leaves(jax.tree.map(lambda a, b: np.abs(a - b).max(), before, after)))
    assert 0 < change < 0.01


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
    assert "a run on other data" in capsys.readouterr().err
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
        (["--devices", 3], "shared evenly"),
        (["--hosts.count", 2, "--hosts.index", 2], "--hosts.index"),
        (["--init", "nowhere"], "not a run"),
    ],
)
def test_bad_flags_are_explained_and_leave_no_folder(data, tmp_path, flags, message, capsys):
    assert tiny.train(tmp_path / "run", data, *flags) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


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
        return {shape.name for shape in scoring._load(run, data, split, categories)}

    assert [len(loaded(split)) for split in ("train", "val", "test")] == [8, 1, 1]
    assert loaded("train") | loaded("val") | loaded("test") == loaded("all", data / "a")
    with pytest.raises(UserError, match="would now hold training shapes"):
        loaded("val", categories=("a", "b"))
    np.save(data / "a" / "new.npy", tiny.clouds(1)[0])
    with pytest.raises(UserError, match="would now hold training shapes"):
        loaded("val")


def test_a_solver_implies_likelihood():
    assert train_command._new({"model": {}}).objective == "matching"
    assert train_command._new({"model": {"solver": "jax"}}).objective == "likelihood"


def test_the_stock_solver_gets_a_tight_tolerance_unless_one_is_given():
    def tolerance(**flags):
        return train_command._new({"model": flags}).model.tolerance

    assert tolerance(solver="jax") == 1e-5 < tolerance(solver="dopri5")
    assert tolerance(solver="jax", tolerance=1e-3) == 1e-3


def test_an_imported_run_trains_only_on_data_that_is_named(finished, tmp_path):
    runs.create(tmp_path / "imported", runs.load(finished))
    changes = {"model": {}, "init": str(tmp_path / "imported")}
    with pytest.raises(UserError, match="Give --data"):
        train_command._new(changes)
    assert train_command._new(changes | {"data": "mine"}).data == "mine"
