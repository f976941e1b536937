"""PointFlow from Python: `train` and `load` give a `Model`; `evaluate`, `compare`, `inspect`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Real
from os import PathLike
from pathlib import Path
from typing import Any

from numpy.typing import ArrayLike

from . import evaluation, selection
from .config import ARRAYS, Objective, Preset, Solver
from .data import POINTS, shapes_from_arrays
from .data import inspect as inspect
from .errors import UserError, check_local, check_whole, require
from .inference import Accuracy, Inference
from .loaded import Model
from .storage import runs
from .training import options
from .training.run import start_or_resume

Shapes = str | PathLike | Iterable[ArrayLike]  # a file or folder, a stack, or a list of clouds


def load(
    run: str | PathLike,
    *,
    best: bool = False,
    checkpoint: int | None = None,
    tolerance: float | None = None,
    float64: bool = False,
) -> Model:
    """The model in a run's newest checkpoint.

    Args:
      best: Take the checkpoint with the lowest held-out loss instead.
      checkpoint: Take that of this step instead, such as a milestone or an earlier finished model.
      tolerance: The solver's, whatever the run was trained with. Default: 1e-5, in float64 1e-9.
      float64: Compute in double precision, as is always done with `jax_enable_x64` on.
    """
    check_local(run)
    trained = runs.load(Path(run), best=best, checkpoint=checkpoint)
    return Model(Inference(trained, Accuracy(tolerance, float64)))


def train(
    out: str | PathLike,
    data: Shapes | None = None,
    *,
    preset: Preset | None = None,
    objective: Objective | None = None,
    solver: Solver | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    init: str | PathLike | None = None,
    devices: int | None = None,
    save_every: float = 30.0,
    tensorboard: bool = False,
    model: Mapping[str, Any] | None = None,
    dataset: Mapping[str, Any] | None = None,
    training: Mapping[str, Any] | None = None,
    progress: Callable[[dict[str, float]], object] | None = None,
) -> Model:
    """Trains a model in the folder `out`, or resumes the run that is there, and returns it.

    An option left at None has the value of the resumed run, or else of the preset. On SIGINT or
    SIGTERM the step is finished and saved, and `KeyboardInterrupt` is raised.

    Args:
      data: A file or folder of shapes, an array `(shapes, points, 3)`, or a list of clouds. Without
        split folders, a fifth of the shapes is held out. Default: built-in synthetic shapes.
      preset: "small", the default, which learns in minutes on a CPU, or "paper".
      objective: Default: "likelihood" for the paper's preset or with `solver`, else "matching".
      solver: The integrator for training by likelihood.
      minutes, steps, epochs: The run's length; give at most one.
      seed: Of the first weights and of every batch.
      init: Begin with the model and weights of this run.
      devices: How many of JAX's devices to use on each host. Default: as many as share a batch.
      save_every: Seconds between checkpoints.
      tensorboard: Also log to `out/tensorboard`.
      model, dataset, training: Further options by name, as in `training={"batch_size": 32}`.
        `config.py` describes each.
      progress: Called on the first host before the first step, about once a second, and after the
        last. It gets a dictionary with `done`, from 0 to 1, `step`, `skipped` and `seconds`, and
        after steps the other figures of the log, with `val_loss` when that was measured.
        The closing stage follows at `done` 1, and adds its own progress as `closing`.
    """
    check_local(out, data, init)
    changes = options.given(preset=preset, objective=objective, seed=seed)
    changes |= options.length_changes(minutes, steps, epochs)
    for section, values in {"model": model, "dataset": dataset, "training": training}.items():
        changes[section] = options.section_changes(section, values)
    if solver is not None and changes["model"].setdefault("solver", solver) != solver:
        raise UserError("the solver is given twice, and differently. Give only `solver=`.")
    if not (isinstance(save_every, Real) and save_every >= 0):
        raise UserError("`save_every=` must be at least 0.")
    if tensorboard:
        require("tensorboardX", "tensorboard")
    if devices is not None:
        check_whole(devices=devices)
        if devices < 1:
            raise UserError("`devices=` must be at least 1.")
    if progress is not None and not callable(progress):
        raise UserError(f"`progress=` is {progress!r}, but must be a function, such as print.")
    if init is not None:
        changes["init"] = str(Path(init).resolve())
    in_memory = None
    if isinstance(data, str | PathLike):
        changes["data"] = str(Path(data).resolve())
    elif data is not None:
        changes["data"], in_memory = ARRAYS, shapes_from_arrays("data", data)
    trained = start_or_resume(
        Path(out),
        changes,
        in_memory,
        device_count=devices,
        save_every=save_every,
        tensorboard=tensorboard,
        on_progress=progress or (lambda record: None),
    )
    return Model(Inference(trained))


def evaluate(
    run: str | PathLike,
    data: Shapes | None = None,
    *,
    split: selection.Split = "val",
    categories: Sequence[str] | None = None,
    shapes: int | None = None,
    points: int = POINTS,
    emd: bool = False,
    each: bool = False,
    nearest: bool = False,
    normalise: bool = False,
    best: bool = False,
    checkpoint: int | None = None,
    steps: int | None = None,
    fit: int = 0,
    seed: int = 0,
    repeats: int = 1,
    out: str | PathLike | None = None,
    tolerance: float | None = None,
    float64: bool = False,
) -> dict[str, Any]:
    """Scores a run's reconstructions, likelihood and new shapes. docs/metrics.md has the keys.

    Args:
      data: As in `train`. Default: the data that the run was trained on, unless that was arrays.
      split: "val", "test", "train", or "all" for every shape that the run was not trained on.
      categories: Default: those that the run was trained on.
      shapes: Use only this many of the split's shapes, drawn at random.
      points: Points of every cloud that is scored, or as many as the smallest shape has.
      emd: Add the EMD figures, which are slow.
      each: Add the key "each": a dictionary for each shape, with its name and scores.
      nearest: Add the distance from each new shape to its nearest training shape.
      normalise: Scale each shape's bounding box to [-1, 1] before sets are compared.
      steps, fit: As in `Model.reconstruct`.
      repeats: Score with this many seeds, and give each figure's mean and standard error.
      out: A .npy file for the new shapes that are scored.
      best, checkpoint, tolerance, float64: As in `load`, but with a default tolerance of 1e-3
        in float32.
    """
    check_local(run, out)
    if isinstance(categories, str):
        raise UserError(f"`categories=` must be a list of names, such as [{categories!r}].")
    scoring = evaluation.Options(
        split=split,
        categories=None if categories is None else tuple(categories),
        shapes=shapes,
        points=points,
        emd=emd,
        each=each,
        nearest=nearest,
        normalise=normalise,
        steps=steps,
        fit=fit,
        seed=seed,
        repeats=repeats,
    )
    return evaluation.evaluate(
        Path(run),
        runs.load(Path(run), best=best, checkpoint=checkpoint),
        None if data is None else _checked_data("data", data),
        scoring,
        Accuracy(tolerance, float64),
        None if out is None else Path(out),
    )


def compare(
    samples: Shapes,
    references: Shapes,
    *,
    split: selection.Split | None = None,
    points: int | None = None,
    normalise: bool = False,
    emd: bool = False,
    seed: int = 0,
) -> dict[str, Any]:
    """Scores one set of shapes against another: MMD, COV, 1-NNA and JSD.

    Args:
      samples, references: Each is like the `data` of `train`.
      split: The one to take of a data set that names several. Default: "val". "all" pools them.
      points: The most to take of every shape. Default: all of the smallest cloud, 2048 of a mesh.
      normalise: Scale each shape's bounding box to [-1, 1] first.
      emd: Add the EMD figures, which are slow.
    """
    check_whole(**options.given(points=points))
    ours, theirs = _checked_data("samples", samples), _checked_data("references", references)
    return evaluation.compare(
        ours, theirs, split=split, points=points, normalise=normalise, emd=emd, seed=seed
    )


def _checked_data(name: str, data: Shapes) -> selection.Data:
    check_local(data)
    return Path(data) if isinstance(data, str | PathLike) else shapes_from_arrays(name, data)
