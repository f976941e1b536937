"""The `train` command."""

import contextlib
import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Any

import tyro

from .. import api
from ..config import Objective, Preset, Solver, preset
from ..storage import checkpoints, runs
from ..training.signals import Interrupted
from .bars import TrainingBar
from .process import Hosts, set_up_jax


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
    hosts: Hosts = Hosts(),  # noqa: B008
) -> int:
    """Trains a model. Repeating the command resumes the run.

    Args:
      out: Folder of the run.
      data: File or folder of shapes. Default: built-in synthetic shapes.
      preset: Named set of options to start from. Default: small, which trains in minutes on a CPU.
      objective: Training objective. Default: likelihood with the paper preset or with --solver,
        otherwise matching (flow matching).
      solver: ODE solver for likelihood training; jax is JAX's own odeint. Default: dopri5.
      minutes: Length of the run in wall-clock minutes, including compilation. Default for small:
        10.
      steps: Length of the run in steps. On a CPU, such a run is exactly reproducible.
      epochs: Length of the run in passes over the data. Default for paper: 4000.
      seed: Random seed for the initial weights and all batches. Default: 0.
      init: Another run, whose model options and weights initialise this one.
      devices: Number of devices to use on each host. Default: the largest number over which a batch
        divides evenly.
      save_every: Seconds between checkpoints.
      tensorboard: Also write TensorBoard logs to OUT/tensorboard.
    """
    set_up_jax(hosts, devices)
    try:
        with contextlib.closing(TrainingBar()) as bar:
            api.train(
                out,
                data,
                preset=preset,
                objective=objective,
                solver=solver,
                minutes=minutes,
                steps=steps,
                epochs=epochs,
                seed=seed,
                init=init,
                devices=devices,
                save_every=save_every,
                tensorboard=tensorboard,
                model=vars(model),
                dataset=vars(dataset),
                training=vars(training),
                progress=bar,
            )
    except Interrupted as stop:
        print(f"Saved step {stop.step}. The same command resumes.", file=sys.stderr)
        return 128 + stop.signal_number
    if last := bar.record:  # only the first host has one
        print(f"{out} is finished: {last['step']} steps, {last['skipped']} of them skipped.")
        if (best := checkpoints.saved_steps(out / runs.BEST)) and best[-1] != last["step"]:
            print(
                f"The held-out reconstruction loss was lowest at step {best[-1]}; --best uses it."
            )
        print(f"See {out / 'overview.png'} and {out / 'curves.png'}.")
    return 0
