import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import cli, model
from hk_ode_pointflow.config import TrainingConfig
from hk_ode_pointflow.storage import checkpoints, migration, runs
from hk_ode_pointflow.training.optimizer import make_optimizer
from hk_ode_pointflow.training.state import Progress, from_arrays, initial_state, resume

from .. import tiny

# Checkpoints of format 1 for `tree(0)`, written under optax 0.2.9 after updates with the gradients
# `tree(1)` to `tree(3)`, each with the `next_update` that the first release made of `tree(4)`.
STORED = np.load(Path(__file__).with_name("optimizers_format_1.npz"))
NORM = {"norm": {"mean": np.float32([1, 2]), "var": np.float32([3, 4])}}


def tree(seed):
    """Arrays of one shape could be mixed up unseen, and these modules sort unlike their keys."""
    rng = np.random.default_rng(seed)

    def draw(*shape):
        return np.float32(rng.integers(-8, 9, shape) / 8)

    return {
        "net": {"b": draw(2), "w": draw(16, 16)},
        "net/a": {"b": draw(2), "w": draw(2, 2)},
        "net_0": {"gate_w": draw(16, 16)},
    }


def stored(optimizer, clip_norm):
    prefix = f"{optimizer} {clip_norm} "
    arrays = {key.removeprefix(prefix): STORED[key] for key in STORED if key.startswith(prefix)}
    return arrays, arrays.pop("next_update")


@pytest.mark.parametrize("clip_norm", [0, 1])
@pytest.mark.parametrize("optimizer", ["adam", "muon", "sgd"])
def test_every_optimiser_goes_on_as_in_the_first_release(optimizer, clip_norm):
    arrays, next_update = stored(optimizer, clip_norm)
    options = TrainingConfig(optimizer=optimizer, clip_norm=clip_norm, weight_decay=0.01)
    like = initial_state(options, model.Weights(tree(5), NORM))
    state, progress = from_arrays(migration.upgraded(arrays, optimizer), like)
    np.testing.assert_equal((state.raw, state.average), ((tree(0), NORM), (tree(9), NORM)))
    assert (state.updates, progress) == (3, Progress(step=4, skipped=1, seconds=2.5))
    update, _ = jax.jit(make_optimizer(options).update)(tree(4), state.optimizer, tree(0))
    np.testing.assert_allclose(ravel_pytree(update)[0], next_update, atol=1e-4)


def test_a_checkpoint_of_another_optimiser_is_refused():
    arrays, _ = stored("adam", 0)
    with pytest.raises(ValueError, match="19 arrays of training state, not 13"):
        migration.upgraded(arrays, "sgd")


def test_a_run_that_cannot_be_resumed_keeps_its_format(tmp_path):
    run = shutil.copytree(tiny.RUN_FORMAT_1, tmp_path / "run")
    settings = (run / "run.json").read_text().replace('"muon"', '"adam"')
    (run / "run.json").write_text(settings)
    with pytest.raises(pointflow.UserError, match="does not fit its settings"):
        pointflow.train(run, minutes=100)
    assert (run / "run.json").read_text() == settings


@pytest.mark.unoptimized
def test_a_run_of_the_first_release_goes_on_for_its_minutes_and_loses_nothing_if_stopped(
    tmp_path, no_overview
):
    run = shutil.copytree(tiny.RUN_FORMAT_1, tmp_path / "run")
    before = checkpoints.restore(run)
    step, minutes = before["progress:step"].item(), (before["progress:seconds"] + 0.01) / 60

    def stop(record):
        raise KeyboardInterrupt

    # Stopped when the settings have the new format, and no checkpoint in it is whole.
    with pytest.raises(KeyboardInterrupt):
        pointflow.train(run, minutes=minutes, progress=stop)
    (run / f"checkpoints/{step + 1}.orbax-checkpoint-tmp").mkdir()
    assert json.loads((run / "run.json").read_text())["format"] == runs.FORMAT
    tiny.assert_same_checkpoint(run, tiny.RUN_FORMAT_1)

    assert cli.main(["train", "--out", str(run), "--minutes", str(minutes)]) == 0
    after = checkpoints.restore(run)
    assert after["progress:step"] == step + 1
    assert after["progress:seconds"] > before["progress:seconds"]
    assert after["progress:skipped"] == 0
    assert after["updates"] == after["optimizer:muon:muon:count"] == step + 1

    # The old checkpoint is kept, and still serves if the new one is damaged.
    shutil.rmtree(run / f"checkpoints/{step + 1}/d")
    trained = runs.load(run, checkpoint=step)
    _, progress = resume(run, trained.config.training, model.Weights(trained.params, trained.state))
    assert progress.step == step
