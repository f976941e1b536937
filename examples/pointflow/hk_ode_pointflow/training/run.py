"""Starts or resumes a run: checks its folder and data, trains it, and plots an overview."""

import contextlib
import dataclasses
import logging
import time
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .. import plots
from ..config import Config, check_trainable
from ..data import POINTS, Shape, categories, normalisation, screening
from ..errors import UserError
from ..inference import Drawing, Encoded, Inference, generator
from ..model import Weights, initial_weights
from ..storage import checkpoints, runs
from ..storage.roster import digest
from . import closing, devices, division, hosts, loop, options
from .state import Progress, TrainState, resume, to_arrays

_OVERVIEW_STEPS = 32

_log = logging.getLogger(__name__)


def start_or_resume(
    run: Path,
    changes: Mapping[str, Any],
    in_memory: list[Shape] | None,
    *,
    device_count: int | None,
    save_every: float,
    tensorboard: bool,
    on_progress: loop.OnProgress,
) -> runs.Trained:
    """Trains a run to its end. Nothing is written until every check has passed.

    Args:
      changes: The options that the user gave, nested as in `Config`.
      in_memory: The data set, if it was given as arrays.
    """
    began, first_host = time.monotonic(), jax.process_index() == 0
    with hosts.together():  # all hosts read the folder before the first host changes it
        stored = runs.read_settings(run) if runs.exists(run) else None
        if stored is None:
            runs.check_vacant(run)
        config = (
            options.resumed_config(run, stored, changes) if stored else options.new_config(changes)
        )
        check_trainable(config)
        options.warn_of_unused(config, changes)
        mesh = devices.make_mesh(config.training.batch_size, device_count)
        source = config.data if in_memory is None else in_memory
        if stored:
            shapes = division.for_resumed_run(run, stored, source).cleaned()
            settings = stored._replace(config=config, roster=shapes.roster)
        else:
            settings, shapes = _new_run(config, division.for_new_run(config, source))
        labels = _labels(settings.categories, shapes)
        weights = _starting_weights(run, config)

    with contextlib.ExitStack() as stack:
        with hosts.together():
            if first_host:
                stack.enter_context(runs.locked(run))
                if stored is None:
                    runs.check_vacant(run)  # again, now that no other process can enter
            state, progress = resume(run, config.training, weights)
        if jax.process_count() > 1:
            hosts.check_same(_starting_point(settings, shapes, mesh.size, state, progress))
            hosts.connect(mesh)
        if first_host:
            size = sum(np.size(leaf) for leaf in jax.tree.leaves(weights.params))
            _log.info(
                f"This run trains PointFlow ({config.preset} preset, {size:,} parameters) with the "
                f"{config.objective} objective on {len(shapes.train)} shapes from "
                f"{division.describe_source(config.data)}, using {devices.describe(mesh)}.\n"
                f"{shapes.describe_held_out()}"
            )
        # Writing the settings upgrades the run's format, which an older release then rejects. So a
        # run whose checkpoint does not fit, or that has nothing left to do, is left as it is.
        changed = stored is None or config != stored.config
        unfinished = progress.done(config, len(shapes.train)) < 1
        was_finished = stored and progress.done(stored.config, len(shapes.train)) >= 1
        if first_host and was_finished and unfinished:
            runs.keep(run, progress.step, state.average)
            runs.keep_best(run)
            _log.info(f"The finished model is kept, as `checkpoint={progress.step}`.")
        if first_host and (changed or unfinished):
            runs.write_settings(run, settings)
        final = loop.train_to_end(
            run,
            settings,
            state,
            progress,
            shapes,
            mesh,
            began=began,
            save_every=save_every,
            tensorboard=tensorboard,
            on_progress=on_progress,
        )
        fitted = None
        if config.training.closing:
            fitted = closing.close(
                run, settings, final, shapes.train, labels, progress, save_every, on_progress
            )
        trained = settings.with_weights(final, fitted, progress.step)
        if first_host:
            try:
                save_overview(run / "overview.png", trained, shapes.train)
            except UserError as error:
                raise UserError(
                    f"{run} is finished and saved, but its overview could not be drawn: {error}"
                ) from error
    return trained


def save_overview(path: Path, trained: runs.Trained, shapes: Sequence[Shape]) -> None:
    """Plots evenly spaced shapes of the list, their reconstructions, and new samples."""
    net, rng = Inference(trained), generator(0)
    chosen = np.unique(np.linspace(0, len(shapes) - 1, 8).astype(int))
    clouds = [shapes[i].as_cloud(rng, POINTS) for i in chosen]
    how = Drawing(steps=_OVERVIEW_STEPS if trained.config.objective == "matching" else None)
    rows = {"data": clouds, "reconstructions": net.draw(net.encode(clouds), how, rng)}
    if net.has_prior:
        rows["new samples"] = net.draw(Encoded(net.new_codes([None] * len(clouds), rng)), how, rng)
    plots.save_clouds(path, rows)


def _new_run(config: Config, shapes: division.Division) -> tuple[runs.Settings, division.Division]:
    """Returns a new run's settings and shapes. The shapes are screened first, then cleaned."""
    train, per_shape, per_axis = shapes.train, config.dataset.per_shape, config.dataset.per_axis
    # Screen the held-out shapes that were read too, since a bad file may land among them.
    read = shapes.dataset.shapes if shapes.dataset.by_seed else train + shapes.val
    screening.check_training_set(read, per_shape)
    cleaned = shapes.cleaned()
    units = normalisation.fit(cleaned.train, per_shape, per_axis)
    extent = screening.Extent.of(train)
    names: tuple[str, ...] = ()
    if config.model.conditional:
        names = categories.names_of(train, config.data)
        _log.info(f"The categories are {', '.join(names)}.")
    return runs.Settings(config, units, len(train), extent, shapes.roster, names), cleaned


def _labels(names: Sequence[str], shapes: division.Division) -> np.ndarray:
    """A row for each training shape, with a 1 in the column of its category."""
    own = [categories.category_of(shape, names) for shape in shapes.train]
    if missing := sorted(set(names) - set(own)):
        raise UserError(f"no training shape is in the folder {missing[0]} any more. Restore it.")
    return np.array([[name == category for name in names] for category in own], np.float32)


def _starting_point(
    settings: runs.Settings,
    shapes: division.Division,
    device_count: int,
    state: TrainState,
    progress: Progress,
) -> dict[str, str]:
    """What all hosts must agree on. JAX does not check that their copies of the model match."""
    units, checksum = settings.normalisation, checkpoints.checksum(to_arrays(state, progress))
    # Hosts may mount the same files in different places, and may round differently.
    config = dataclasses.replace(settings.config, data=None, init=None)
    centre = (np.divide(units.mean, units.std).round(3) + 0.0).tolist()  # adding 0 turns -0 into 0
    spread = ", ".join(f"{std:.4g}" for std in units.std)
    digests = [*map(digest, shapes.train), *sorted(map(digest, shapes.val))]
    content = zlib.crc32("".join(digests).encode()) if settings.config.data else 0
    return {
        "checkpoint": f"step {progress.step}",
        "settings": f"{device_count} devices and {config}",
        "data": f"{len(shapes.train)} shapes and {len(shapes.val)} of val with the checksum "
        f"{content}, deviations {spread}, scaled mean {centre}",
        "weights": f"the checksum {checksum} at step {progress.step}",
    }


def _starting_weights(run: Path, config: Config) -> Weights:
    """Random weights, or those of `config.init` until the run has a checkpoint of its own."""
    drawn = initial_weights(config.model, config.seed)
    if config.init is None or checkpoints.saved_steps(run):
        return drawn
    source = runs.load(Path(config.init), can_choose=False)
    given = Weights(source.params, source.state)
    if jax.tree.map(np.shape, given) != jax.tree.map(np.shape, drawn):
        changed = "; ".join(options.differences(source.config.model, config.model, "model."))
        raise UserError(
            f"the weights of {config.init} do not fit this model, because that run uses {changed}. "
            "Leave out those options."
        )
    return jax.tree.map(lambda new, old: np.asarray(old, new.dtype), drawn, given)
