"""The schedule and the choice of the best, with a stand-in for the training step."""

import shutil

import jax
import numpy as np
import pytest
from jax.sharding import Mesh

import hk_ode_pointflow as pointflow
from hk_ode_pointflow.data.normalisation import Normalisation
from hk_ode_pointflow.model import Weights
from hk_ode_pointflow.storage import runs
from hk_ode_pointflow.training import devices
from hk_ode_pointflow.training.state import Progress, TrainState
from hk_ode_pointflow.training.step import StepResult
from hk_ode_pointflow.training.validation import Validation

from .. import tiny

SETTINGS = runs.Settings(tiny.config("small", "matching"), Normalisation(), 8)
SHAPES = tiny.shapes_of(tiny.clouds(10))


def step(state, batch, done):
    """The reconstruction loss equals the single weight, and the total loss ranks in reverse."""
    weight = state.raw.params["net"]["w"]
    return state, StepResult(
        {"loss": -weight, "recon": weight, "prior": batch.clouds[0, 0, 0]}, 0, 1
    )


def validation(run, shapes=SHAPES):
    runs.write_settings(run, SETTINGS)
    return Validation(run, SETTINGS, shapes, Mesh(jax.devices()[:1], devices.AXIS), step)


def measure(validation, weight, step):
    raw, average = (Weights({"net": {"w": np.float32(w)}}, {}) for w in (-9, weight))
    figures = validation.measure(TrainState(raw, (), average, np.int32(step)), step)
    validation.save_best()
    return figures


def best(run):
    return runs.load(run, best=True).params["net"]["w"]


def test_the_best_average_is_kept_across_resuming_until_the_shapes_change(tmp_path):
    first = validation(tmp_path)
    with pytest.raises(pointflow.UserError, match="no best checkpoint"):
        pointflow.load(tmp_path, best=True)
    figures = [measure(first, weight, i) for i, weight in enumerate([3, 2, np.nan, 4])]
    assert [f.get("val_recon") for f in figures] == [3, 2, None, 4] and best(tmp_path) == 2
    again = measure(validation(tmp_path, SHAPES[::-1]), 2.5, 5)
    assert again["val_prior"] == figures[0]["val_prior"] and best(tmp_path) == 2
    measure(validation(tmp_path, SHAPES[1:]), 7, 6)
    assert best(tmp_path) == 7
    assert runs.load(tmp_path, checkpoint=1).params["net"]["w"] == 2
    shutil.rmtree(tmp_path / "best/checkpoints/6/d")
    measure(validation(tmp_path, SHAPES[1:]), 8, 7)
    assert best(tmp_path) == 8


def test_it_is_measured_only_where_the_run_can_afford_it(tmp_path):
    three_batches = validation(tmp_path)
    due = [n for n in range(1, 500) if three_batches.is_due(Progress(n, 0, n), False, 1.0)]
    assert due == [150, 300, 450]
    assert [three_batches.is_due(Progress(n, 0, n), True, 1.0) for n in (70, 80)] == [False, True]
    assert not validation(tmp_path, []).is_due(Progress(400, 0, 400), True, 1.0)
