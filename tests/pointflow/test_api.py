"""PointFlow from Python."""

import os
import re
import shutil
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
from scipy import stats

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import cli, selection
from hk_ode_pointflow.storage import checkpoints, runs

from . import tiny
from .tiny import CLOUDS, MEAN, STD

TRAINING_ARRAYS = np.load(tiny.RUN_FORMAT_2 / "expected.npz")["clouds"]


@pytest.fixture(scope="module")
def gaussian(stored_runs):
    return pointflow.load(stored_runs / "gaussian")


@pytest.fixture
def array_run(tmp_path):
    """A run of 3 steps on TRAINING_ARRAYS."""
    return shutil.copytree(tiny.RUN_FORMAT_2, tmp_path / "run")


def test_stacks_and_lists_of_any_sizes_are_scored_in_the_datas_units(gaussian):
    expected = stats.norm.logpdf(CLOUDS, MEAN, STD * (1 + 1e-4)).sum(-1)
    stacked = gaussian.log_prob(CLOUDS)
    assert type(stacked) is np.ndarray
    np.testing.assert_allclose(stacked, expected, atol=1e-4)
    counts = [40, 1, 23]
    ragged = [cloud[:n].tolist() for cloud, n in zip(CLOUDS, counts, strict=True)]
    for scores, row, n in zip(gaussian.log_prob(ragged), expected, counts, strict=True):
        np.testing.assert_allclose(scores, row[:n], atol=1e-4)
    codes = gaussian.encode(ragged)
    assert type(codes) is np.ndarray and codes.shape == (3, 4)
    decoded = gaussian.decode(codes, points=40)
    assert type(decoded) is np.ndarray and decoded.shape == (3, 40, 3)
    np.testing.assert_allclose(((decoded - MEAN) / STD).std(), 1, atol=0.15)


@pytest.mark.parametrize(
    ("clouds", "message"),
    [
        (CLOUDS[0], "single cloud in a list"),
        (CLOUDS[..., :2], r"clouds\[0\]: expected numbers of shape \(n, 3\)"),
        ([CLOUDS[0], CLOUDS[1] * np.nan], r"clouds\[1\]: 40 of 40 points are NaN"),
        ([CLOUDS[0, :0]], "holds no points"),
        ([[[1, 2, 3], [4, 5]]], "rows of clouds"),
        ([], "it is empty"),
        ("chairs.npy", "not a str"),
        (None, "not a NoneType"),
    ],
)
def test_bad_clouds_are_refused(gaussian, clouds, message):
    for method in (gaussian.encode, gaussian.log_prob):
        with pytest.raises(pointflow.UserError, match=message):
            method(clouds)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("decode", {"codes": np.zeros((2, 5))}, r"\(shapes, 4\), not float64 \(2, 5\)"),
        ("decode", {"codes": np.zeros(4)}, r"\(shapes, 4\)"),
        ("decode", {"codes": np.zeros((0, 4))}, r"\(shapes, 4\)"),
        ("decode", {"codes": [[0] * 4, [0]]}, "rows differ"),
        ("decode", {"codes": [[0] * 4, [np.inf] * 4]}, r"codes\[1\] holds NaN or infinity"),
        ("decode", {"codes": np.zeros((1, 4)), "points": 0}, "`points=` is 0"),
        ("sample", {"shapes": -1}, "`shapes=` is -1"),
        ("sample", {"points": 2.5}, "whole number"),
        ("sample", {"truncate": "2"}, "`truncate=` is '2'"),
        ("sample", {"seed": None}, "`seed=` is None"),
    ],
)
def test_bad_codes_and_counts_are_refused(gaussian, method, options, message):
    with pytest.raises(pointflow.UserError, match=message):
        getattr(gaussian, method)(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"training": {"batchsize": 4}}, "no option 'batchsize'. Choose from batch_size"),
        ({"model": "small"}, "must be a dictionary"),
        ({"dataset": {"categories": "chair"}}, "must be of type"),
        ({"dataset": {"categories": ["chair"]}}, "categories cannot be selected from the arrays"),
        ({"solver": "rk4", "model": {"solver": "euler"}}, "given twice"),
        ({"preset": "tiny"}, "choose one of"),
        ({"steps": 2.5}, "`steps=` is 2.5"),
        ({"minutes": "10"}, "`minutes=` must be above 0"),
        ({"steps": 1, "epochs": 1}, "only one of `minutes=`"),
        ({"devices": 1.5}, "whole number"),
        ({"progress": True}, "must be a function"),
        ({"data": CLOUDS * np.nan}, r"data\[0\]: 40 of 40 points are NaN"),
    ],
)
def test_bad_options_of_train_are_explained_and_leave_no_folder(tmp_path, options, message):
    with pytest.raises(pointflow.UserError, match=message):
        pointflow.train(tmp_path / "run", **{"data": CLOUDS} | options)
    assert not (tmp_path / "run").exists()


def process_state():
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), dict(jax.config.values), handlers


@pytest.mark.unoptimized
def test_training_resumes_on_arrays_saves_on_a_signal_and_leaves_the_process_as_it_was(
    array_run, capfd
):
    before, records = process_state(), []

    def progress(record):
        records.append(record)
        if "loss" in record and len(records) == 2:
            signal.raise_signal(signal.SIGTERM)

    options = {"steps": 10, "training": {"keep_every": 4}, "progress": progress}
    with pytest.raises(KeyboardInterrupt, match="after step 5"):
        pointflow.train(array_run, list(TRAINING_ARRAYS), save_every=0, **options)
    assert [(r["step"], r["done"]) for r in records] == [(3, 0.3), (4, 0.4), (5, 0.5)]
    assert checkpoints.restore(array_run)["updates"] == 5
    assert process_state() == before
    assert capfd.readouterr() == ("", "")

    # The model that was finished and the milestone outlive their checkpoints.
    milestone = checkpoints.unpack(checkpoints.read(array_run, 4))
    shutil.rmtree(array_run / "checkpoints/4")
    assert checkpoints.saved_steps(array_run) == [5]
    np.testing.assert_equal(runs.load(array_run, checkpoint=4).params, milestone.params)
    assert runs.load(array_run, checkpoint=3).checksum == runs.load(tiny.RUN_FORMAT_2).checksum


@pytest.mark.unoptimized
def test_a_finished_run_gives_its_model(array_run, no_overview):
    trained = pointflow.train(array_run, TRAINING_ARRAYS)
    assert isinstance(trained, pointflow.Model)
    loaded = pointflow.load(str(array_run))
    np.testing.assert_array_equal(trained.encode(TRAINING_ARRAYS), loaded.encode(TRAINING_ARRAYS))


@pytest.mark.unoptimized
def test_a_signal_in_the_last_step_is_not_swallowed(array_run):
    def progress(record):
        if record["done"] == 1:
            signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt, match="after step 4"):
        pointflow.train(array_run, TRAINING_ARRAYS, steps=4, progress=progress)


def test_a_failed_overview_says_that_the_run_is_saved(array_run, monkeypatch):
    def fail(*_):
        raise pointflow.UserError("the model failed")

    monkeypatch.setattr("hk_ode_pointflow.training.run.save_overview", fail)
    with pytest.raises(pointflow.UserError, match="finished and saved"):
        pointflow.train(array_run, TRAINING_ARRAYS)


def test_a_run_on_arrays_resumes_only_on_the_same_ones(array_run):
    with pytest.raises(pointflow.UserError, match=r"trained on arrays.*Give `data=`"):
        pointflow.train(array_run, steps=10)
    for other in (2 * TRAINING_ARRAYS, TRAINING_ARRAYS[::-1], TRAINING_ARRAYS[1:]):
        with pytest.raises(
            pointflow.UserError, match="different data: the 8 shapes that were in the arr"
        ):
            pointflow.train(array_run, other, steps=10)


def test_no_command_takes_a_run_on_arrays_for_one_on_the_built_in_shapes(array_run, capsys):
    new = array_run.with_name("new")
    for command in (["evaluate"], ["train", "--out"], ["train", "--out", str(new), "--init"]):
        assert cli.main([*command, str(array_run)]) == 1
        assert "trained on arrays, which it does not store. Give --data." in capsys.readouterr().err
    assert not new.exists()


def test_a_file_gives_held_out_shapes_of_a_run_on_arrays_only_if_it_holds_those_arrays(array_run):
    file = array_run.with_name("clouds.npy")
    np.save(file, TRAINING_ARRAYS)
    assert len(selection.shapes_to_score(array_run, file, "val", None)) == 1
    np.save(file, TRAINING_ARRAYS[::-1])
    with pytest.raises(pointflow.UserError, match="would now hold training shapes"):
        selection.shapes_to_score(array_run, file, "val", None)


def test_the_package_imports_without_its_extra_and_then_names_it():
    program = "import sys; sys.modules['numpy'] = None; import hk_ode_pointflow as p; p.load"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert re.search(r'ImportError: this needs numpy.*pip install "\.\[pointflow\]"', done.stderr)
