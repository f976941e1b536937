"""One conditional run on the built-in shapes, judged by its codes."""

import shutil
import signal

import jax
import numpy as np
import pytest
from scipy.spatial.distance import cdist

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import cli
from hk_ode_pointflow.config import Config, TrainingConfig
from hk_ode_pointflow.data.synthetic import KINDS, synthetic_clouds
from hk_ode_pointflow.inference import Inference
from hk_ode_pointflow.storage import checkpoints, runs
from hk_ode_pointflow.training import closing

from .. import tiny

CLOUDS = synthetic_clouds("val")[:, :256]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    out = tmp_path_factory.mktemp("closing") / "run"
    model = tiny.MODEL | tiny.FEW_FEATURES | {"encoder_widths": (32, 32), "conditional": True}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hk_ode_pointflow.training.run.save_overview", lambda *_: None)
        pointflow.train(
            out,
            steps=400,
            devices=1,
            model=model | {"prior_width": 32, "prior_depth": 1},
            training={"points": 32, "encoder_points": 128, "target_points": 128, "closing": 0.5},
        )
    return out


@pytest.fixture
def small_bank(monkeypatch):
    monkeypatch.setattr("hk_ode_pointflow.training.bank._DRAWS", 1)


def test_new_shapes_are_of_the_category_asked_for_or_of_all(run):
    net = Inference(runs.load(run))
    known = net.encode(CLOUDS).codes

    def kinds(category):
        codes = net.new_codes([category] * 64, np.random.default_rng(0))
        return np.bincount(cdist(codes, known).argmin(axis=1) % len(KINDS), minlength=4) / 64

    for i, kind in enumerate(KINDS):
        assert kinds(kind)[i] > 0.85, kind
    assert kinds(None).min() > 0.1


def test_the_completer_finds_the_whole_shapes_code_from_either_half(run):
    net = Inference(runs.load(run))
    wholes = net.encode(CLOUDS).codes
    heights = np.einsum("spd,sd->sp", CLOUDS, np.random.default_rng(0).normal(size=(64, 3)))
    for side in (heights, -heights):
        halves = [cloud[h > np.median(h)] for cloud, h in zip(CLOUDS, side, strict=True)]
        completed, encoded = (
            np.linalg.norm(use(halves).codes - wholes, axis=1).mean()
            for use in (net.complete, net.encode)
        )
        assert completed < 0.5 * encoded


@pytest.mark.unoptimized
def test_commands_give_what_python_does(tmp_path):
    loaded, part, out = pointflow.load(tiny.RUN_FORMAT_3), tmp_path / "part.npy", tmp_path / "a.npy"
    np.save(part, CLOUDS[0, :40])
    flags = ["--points", "40", "--steps", "4", "--out", str(out)]
    assert cli.main(["complete", str(tiny.RUN_FORMAT_3), str(part), *flags]) == 0
    np.testing.assert_array_equal(np.load(out), loaded.complete(CLOUDS[:1, :40], 40, steps=4))
    assert cli.main(["sample", str(tiny.RUN_FORMAT_3), "--category", "mug", *flags]) == 0
    np.testing.assert_array_equal(np.load(out), loaded.sample(8, 40, category="mug", steps=4))


@pytest.mark.unoptimized
def test_an_interrupted_closing_stage_resumes_and_serves_the_last_and_the_best(
    tmp_path, no_overview, small_bank, monkeypatch, caplog
):
    run = shutil.copytree(tiny.RUN_FORMAT_3, tmp_path / "run")
    (run / "closing").rename(tmp_path / "closing")
    last = checkpoints.unpack(checkpoints.restore(run))
    best = last._replace(params=jax.tree.map(lambda x: 2 * x, last.params))
    checkpoints.save(run / runs.BEST, 1, checkpoints.pack(best))
    unbroken = shutil.copytree(run, tmp_path / "unbroken")
    pointflow.train(unbroken)

    def stop(record):
        if record.get("closing"):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        pointflow.train(run, save_every=0, progress=stop)
    with pytest.raises(pointflow.UserError, match="closing stage, which has not finished"):
        pointflow.load(run).sample(category="mug")
    pointflow.load(run).sample(1, 8, steps=1)
    assert "final prior has not been fitted" in caplog.text

    records = []
    pointflow.train(run, save_every=0, progress=records.append)
    closed = [record["closing"] for record in records[1:]]
    assert closed == sorted(closed) and closed[0] > 0 and closed[-1] == 1
    assert not list(run.glob("closing/*/unfinished"))
    tiny.assert_same_checkpoint(run, tiny.RUN_FORMAT_3)
    for best in (False, True):
        trained = runs.load(run, best=best)
        if jax.default_backend() == "cpu":
            np.testing.assert_equal(trained.closing, runs.load(unbroken, best=best).closing)
        codes = Inference(trained).encode(CLOUDS).codes
        state = trained.closing.state
        centre = state["prior/rotation"]["axes"] @ state["prior/norm_0"]["mean"]
        assert np.linalg.norm(centre - codes.mean(axis=0)) < 0.2 * np.linalg.norm(centre)
    monkeypatch.setattr(closing, "make_bank", None)  # A finished run fits nothing.
    assert pointflow.train(run).categories == tuple(sorted(KINDS))


@pytest.mark.unoptimized
def test_a_run_of_format_4_takes_only_the_steps_that_its_closing_stage_lacks(
    tmp_path, no_overview, small_bank, monkeypatch
):
    run, fit, steps = shutil.copytree(tiny.RUN_FORMAT_4, tmp_path / "run"), closing._Fitter.fit, []

    def watched_fit(fitter, **options):
        before = fitter.state.step
        fit(fitter, **options)
        steps.append((before, fitter.state.step))

    monkeypatch.setattr(closing._Fitter, "fit", watched_fit)
    pointflow.train(run, save_every=1000)
    assert steps == [(2, 5), (2, 5)]
    closed = [runs.load(run, checkpoint=step).closing is not None for step in (3, 4, 5)]
    assert closed == [True, False, True]


def test_a_closing_stage_by_the_clock_resumes_with_the_time_that_was_left():
    config = Config(unit="minutes", length=10, training=TrainingConfig(closing=0.2))
    assert closing._length(config, 1000, 1.0, 7.0, 0.75).until == pytest.approx(7 + 30)


@pytest.mark.unoptimized
def test_an_error_in_the_progress_function_ends_the_closing_stage(
    tmp_path, small_bank, monkeypatch
):
    run = shutil.copytree(tiny.RUN_FORMAT_3, tmp_path / "run")
    shutil.rmtree(run / "closing")
    monkeypatch.setattr(closing, "_length", lambda *_: closing.Length(10**9))
    fit, reached = closing._Fitter.fit, []

    def watched_fit(fitter, **options):
        fit(fitter, **options)
        reached.append(fitter.state.done)

    monkeypatch.setattr(closing._Fitter, "fit", watched_fit)

    def progress(record):
        if "closing" in record:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        pointflow.train(run, progress=progress)
    assert len(reached) == 2 and max(reached) < 1
    assert runs.load(run).closing is None
