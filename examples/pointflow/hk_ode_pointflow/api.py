"""PointFlow's Python interface: `train`, `load`, `evaluate`, `compare` and `inspect`."""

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
    """Loads a trained model, by default from the run's newest checkpoint.

    Args:
      run: The run's folder.
      best: Load the checkpoint with the lowest held-out reconstruction loss instead.
      checkpoint: Load the checkpoint of this step instead, such as a milestone or an earlier
        finished model.
      tolerance: The solver's tolerance, which is independent of the one used in training. Default:
        1e-5, or 1e-9 in float64.
      float64: Compute in double precision. This is always done when `jax_enable_x64` is on.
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
    """Trains a model in the folder `out`, or resumes the run in it, and returns the model.

    An option left at None takes its value from the resumed run, or else from the preset. On SIGINT
    or SIGTERM the current step is finished and saved, and `KeyboardInterrupt` is raised.

    Args:
      out: The run's folder.
      data: A file or folder of shapes, an array `(shapes, points, 3)`, or a list of clouds. The
        names of folders, files or arrays can define the train, val and test splits. If they do not,
        a random fifth of the shapes is held out. Default: built-in synthetic shapes.
      preset: The named set of options to start from: "small" (the default), which trains in minutes
        on a CPU, or "paper".
      objective: The training objective. Default: "likelihood" with the "paper" preset or with
        `solver`, otherwise "matching" (flow matching).
      solver: The name of the ODE solver for likelihood training, such as "dopri5".
      minutes, steps, epochs: The length of the run. Give at most one.
      seed: The random seed for the initial weights and all batches.
      init: Another run, whose model options and weights initialise this one.
      devices: The number of JAX devices to use on each host. Default: the largest number over which
        a batch divides evenly.
      save_every: Seconds between checkpoints.
      tensorboard: Also write TensorBoard logs to `out/tensorboard`.
      model, dataset, training: Further options by name, as in `training={"batch_size": 32}`.
        `config.py` describes each option.
      progress: A callback, called on the first host before the first step, about once per second,
        and after the last step. It receives a dictionary with `done` (from 0 to 1), `step`,
        `skipped` and `seconds`. After a step, the dictionary also holds the other logged metrics,
        including `val_loss` when it was measured. During the closing stage, `done` is 1 and
        `closing` gives that stage's progress.
    """
    check_local(out, data, init)
    changes = options.given(preset=preset, objective=objective, seed=seed)
    changes |= options.length_changes(minutes, steps, epochs)
    for section, values in {"model": model, "dataset": dataset, "training": training}.items():
        changes[section] = options.section_changes(section, values)
    if solver is not None and changes["model"].setdefault("solver", solver) != solver:
        raise UserError("the solver is given twice, with different values. Give only `solver=`.")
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
    """Scores a run's reconstructions, likelihood and generated shapes.

    Returns a dictionary, whose keys docs/metrics.md lists.

    Args:
      run: The run's folder.
      data: The data set, as in `train`. Default: the run's training data. It is required if the run
        was trained on arrays.
      split: The split to score: "val", "test", "train", or "all" for every shape that the run was
        not trained on.
      categories: The categories to score. Default: the run's training categories.
      shapes: Score only this many shapes of the split, chosen at random.
      points: The number of points per scored cloud. It is lowered if the smallest shape has fewer.
      emd: Add the earth mover's distance (EMD) metrics, which are slow.
      each: Add the key "each", which lists a dictionary per shape with its name and scores.
      nearest: Add the distance from each generated shape to its nearest training shape.
      normalise: Scale each shape's bounding box to [-1, 1] before the sets are compared.
      steps, fit: As in `Model.reconstruct`.
      seed: The random seed of the first repeat.
      repeats: Evaluate with this many seeds, and report each metric's mean and standard error.
      out: A .npy file in which to save the generated shapes that are scored.
      best, checkpoint, tolerance, float64: As in `load`, but with a default tolerance of 1e-3 in
        float32.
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
      samples, references: The two sets, each in any form that `train` accepts as `data`.
      split: The split to use from a data set with several named splits, or "all" to pool them.
        Default: "val".
      points: The maximum number of points per shape. Default: the size of the smallest cloud, where
        a mesh counts as 2048 points.
      normalise: Scale each shape's bounding box to [-1, 1] first.
      emd: Add the earth mover's distance (EMD) metrics, which are slow.
      seed: The random seed for sampling points.
    """
    check_whole(**options.given(points=points))
    ours, theirs = _checked_data("samples", samples), _checked_data("references", references)
    return evaluation.compare(
        ours, theirs, split=split, points=points, normalise=normalise, emd=emd, seed=seed
    )


def _checked_data(name: str, data: Shapes) -> selection.Data:
    check_local(data)
    return Path(data) if isinstance(data, str | PathLike) else shapes_from_arrays(name, data)
