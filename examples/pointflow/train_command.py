"""The `train` command: from flags to a run's settings, then training and its picture."""

import contextlib
import dataclasses
import logging
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import jax
import numpy as np
import tyro

from . import devices, normalisation, runs, training
from .commands import save_overview
from .config import Config, Objective, Preset, Solver, check_trainable, preset, updated
from .data import Shape, load_split
from .errors import UserError, require
from .model import fresh

_UNUSED = {
    "matching": {"solver", "tolerance", "max_steps", "fixed_steps", "entropy_weight"},
    "likelihood": {"times", "time_power", "kl_weight", "stretch"},
}


def _flags(section: str) -> Any:
    """A section of the configuration as flags, each of which is None unless it is given."""
    small, paper = (getattr(preset(name), section) for name in ("small", "paper"))
    fields = []
    for field in dataclasses.fields(small):
        values = f"small: {getattr(small, field.name)}, paper: {getattr(paper, field.name)}"
        described = tyro.conf.arg(help=field.metadata["help"], help_behavior_hint=f"({values})")
        kind = Annotated[field.type | None, tyro.conf.DisallowNone, described]  # type: ignore
        if field.name != "solver":  # which has a flag of its own
            fields.append((field.name, kind, None))
    namespace = {"__doc__": small.__doc__}
    return dataclasses.make_dataclass(section, fields, frozen=True, namespace=namespace)


ModelFlags: Any = _flags("model")
DatasetFlags: Any = _flags("dataset")
TrainingFlags: Any = _flags("training")


@tyro.conf.configure(tyro.conf.DisallowNone)
def train(
    out: Path = Path("runs/pointflow"),
    data: Path | None = None,
    preset: Preset | None = None,
    objective: Objective | None = None,
    solver: Solver | None = None,
    minutes: float | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    seed: int | None = None,
    init: Path | None = None,
    devices: int | None = None,
    save_every: float = 30.0,
    tensorboard: bool = False,
    model: ModelFlags = ModelFlags(),  # noqa: B008
    dataset: DatasetFlags = DatasetFlags(),  # noqa: B008
    training: TrainingFlags = TrainingFlags(),  # noqa: B008
    hosts: devices.Hosts = devices.Hosts(),  # noqa: B008
) -> None:
    """Trains a model. The same command again resumes it.

    Args:
      out: The run's folder.
      data: A file or folder of shapes. Default: built-in synthetic shapes.
      preset: Default: small, which learns in minutes on a CPU.
      objective: Default: likelihood for paper or with --solver, otherwise matching.
      solver: The integrator for likelihood training; jax is JAX's own odeint, and lowers the
        preset's tolerance to 1e-5. Default: dopri5.
      minutes: The run's length by the clock, compilation included. Default for small: 10.
      steps: The run's length in steps, which makes it repeatable.
      epochs: The run's length in passes over the data. Default for paper: 4000.
      seed: Of the first weights and of every batch. Default: 0.
      init: Begin with the model and weights of this run.
      devices: How many to use on each host. Default: as many as share a batch evenly.
      save_every: Seconds between checkpoints.
      tensorboard: Also log to OUT/tensorboard.
    """
    lengths = {"minutes": minutes, "steps": steps, "epochs": epochs}
    changes = _given({"preset": preset, "objective": objective, "seed": seed})
    changes |= {k: str(v.resolve()) for k, v in _given({"data": data, "init": init}).items()}
    for unit, length in _given(lengths).items():
        if "unit" in changes:
            raise UserError("give only one of --minutes, --steps and --epochs.")
        if not 0 < length < np.inf:
            raise UserError(f"--{unit} must be above 0 and finite.")
        changes |= {"unit": unit, "length": length}
    changes["model"] = _given(vars(model) | {"solver": solver})
    changes["dataset"], changes["training"] = _given(vars(dataset)), _given(vars(training))
    _train(out, changes, hosts, devices, save_every, tensorboard)


def _train(
    out: Path,
    changes: Mapping[str, Any],
    hosts: devices.Hosts,
    device_count: int | None,
    save_every: float,
    tensorboard: bool,
) -> None:
    began = time.monotonic()
    if not save_every >= 0:
        raise UserError("--save-every must be at least 0.")
    if tensorboard:
        require("tensorboardX", "tensorboard")
    devices.start(hosts, device_count)
    leader = jax.process_index() == 0

    stored = runs.read_settings(out) if runs.exists(out) else None
    if stored is None:
        runs.check_vacant(out)
    config = _resumed(out, stored, changes) if stored else _new(changes)
    check_trainable(config)
    for name in _UNUSED[config.objective] & {*changes["model"], *changes["training"]}:
        logging.warning("The option %s has no effect on training by %s.", name, config.objective)
    mesh = devices.make_mesh(config.training.batch_size, device_count)
    options = config.dataset
    shapes = load_split(
        config.data, "train", categories=options.categories, seed=options.split_seed
    )
    units = normalisation.fit(shapes, options.per_shape, options.per_axis)
    if stored:
        _check_same_data(out, stored, shapes, units)
        units = stored.normalisation
    start = runs.Trained(config, *_first_weights(out, config), units)
    devices.largest(0)  # every host has looked at the folder before it changes

    with runs.locked(out) if leader else contextlib.nullcontext():
        if leader:
            if stored is None:
                runs.check_vacant(out)  # again, now that no other process can enter
            runs.write_settings(out, runs.Settings(config, units, len(shapes)))
            size = sum(np.size(leaf) for leaf in jax.tree.leaves(start.params))
            print(
                f"{config.preset} PointFlow ({size:,} parameters) by {config.objective}, on "
                f"{len(shapes)} shapes of {config.data or 'the built-in synthetic set'}, with "
                f"{mesh.size} {jax.default_backend()} device(s)",
                file=sys.stderr,
            )
        progress = training.run(
            out, start, shapes, mesh, began=began, save_every=save_every, tensorboard=tensorboard
        )
        if leader:
            print(f"{out} is finished: {progress.step} steps, {progress.skipped} of them skipped.")
            save_overview(out / "overview.png", runs.load(out), shapes)
            print(f"See {out / 'overview.png'} and {out / 'curves.png'}.")


def _given(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _new(changes: Mapping[str, Any]) -> Config:
    """The preset with the flags. The run of `--init` gives the model, and defaults for the data."""
    objective = changes.get("objective", "likelihood" if "solver" in changes["model"] else None)
    if "init" in changes:
        source, _, trained_on = runs.read_settings(Path(changes["init"]))
        if trained_on is None and "data" not in changes:
            raise UserError(
                f"{changes['init']} was imported, so its data set is unknown. Give --data."
            )
        base = preset(changes.get("preset", source.preset), objective or source.objective)
        base = dataclasses.replace(
            base, model=source.model, data=source.data, dataset=source.dataset
        )
    else:
        base = preset(changes.get("preset", "small"), objective)
    if changes["model"].get("solver") == "jax":  # Its backward solve fails at small's tolerance.
        base = updated(base, {"model": {"tolerance": min(base.model.tolerance, 1e-5)}})
    return updated(base, changes)


def _resumed(out: Path, stored: runs.Settings, changes: Mapping[str, Any]) -> Config:
    """The run's own settings. Flags may lengthen it or find its data elsewhere, and no more."""
    advice = _elsewhere(out)
    if stored.training_shapes is None:
        raise UserError(f"{out} was imported, so it has no training to resume. {advice}")
    old, new = stored.config, updated(stored.config, changes)
    conflicts = list(_differences(old, dataclasses.replace(new, data=old.data)))
    if new.unit != old.unit or new.length < old.length:
        conflicts.append(f"--{old.unit} {old.length:g}, not --{new.unit} {new.length:g}")
    if conflicts:
        raise UserError(f"{out} is a run with other settings: {'; '.join(conflicts)}. {advice}")
    return new


def _elsewhere(out: Path) -> str:
    if not runs.checkpoint_steps(out):
        return f"For a new run, choose another --out or delete {out}, which holds no weights yet."
    return f"For a new run, choose another --out; --init {out} begins with this run's weights."


def _differences(old: Any, new: Any, prefix: str = "--") -> Iterator[str]:
    for name, before in vars(old).items():
        after = getattr(new, name)
        if dataclasses.is_dataclass(before):
            yield from _differences(before, after, f"--{name}.")
        elif before != after and name not in ("length", "unit"):
            flag = "--solver" if name == "solver" else prefix + name.replace("_", "-")
            yield f"{flag} {before}, not {after}"


def _check_same_data(
    out: Path, stored: runs.Settings, shapes: Sequence[Shape], units: normalisation.Normalisation
) -> None:
    old = stored.normalisation
    moved = old.apply(np.array([units.mean, np.add(units.mean, units.std)])) - [[0], [1]]
    if len(shapes) != stored.training_shapes or np.abs(moved).max() > 1e-6:
        raise UserError(
            f"{out} is a run on other data: {stored.training_shapes} shapes of "
            f"{stored.config.data or 'the built-in set'}, as they were then. Give those as --data "
            f"to resume it. {_elsewhere(out)}"
        )


def _first_weights(out: Path, config: Config) -> tuple[Any, Any]:
    """Fresh weights, or those of `--init` until the run has a checkpoint of its own."""
    drawn = fresh(config.model, config.seed)
    if config.init is None or runs.checkpoint_steps(out):
        return drawn
    source = runs.load(Path(config.init))
    given = source.params, source.state
    if jax.tree.map(np.shape, given) != jax.tree.map(np.shape, drawn):
        changed = "; ".join(_differences(source.config.model, config.model, "--model."))
        raise UserError(f"the weights of {config.init} need {changed}. Leave out those flags.")
    return jax.tree.map(lambda new, old: np.asarray(old, new.dtype), drawn, given)
