"""From the options that a user gave to the configuration of a new or resumed run.

`changes` is always a nested mapping, shaped like `Config`, of only the options that were given.
"""

import dataclasses
import logging
import math
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from ..config import CLOSING, Config, preset, updated
from ..errors import UserError, check_whole
from ..storage import checkpoints, runs

_UNUSED = {
    "matching": {
        "solver",
        "tolerance",
        "max_steps",
        "fixed_steps",
        "entropy_weight",
        "biased_gradient",
    },
    "likelihood": {"times", "time_power", "target_points", "kl_weight", "stretch"},
}
_BIAS = "the gradient of the likelihood is biased with relu, at whose kinks the divergence jumps."

_log = logging.getLogger(__name__)


def given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def length_changes(minutes: float | None, steps: int | None, epochs: int | None) -> dict[str, Any]:
    lengths = given(minutes=minutes, steps=steps, epochs=epochs)
    if not lengths:
        return {}
    if len(lengths) > 1:
        raise UserError("give only one of `minutes=`, `steps=` and `epochs=`.")
    ((unit, length),) = lengths.items()
    if not (isinstance(length, Real) and 0 < float(length) < math.inf):
        raise UserError(f"`{unit}=` must be above 0 and finite.")
    check_whole(**given(steps=steps, epochs=epochs))
    return {"unit": unit, "length": length}


def section_changes(section: str, options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The options given for the model, the dataset or the training, with their names checked."""
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise UserError(f"`{section}=` must be a dictionary of options, not {options!r}.")
    known = vars(getattr(Config(), section))
    for name in options:
        if name not in known:
            raise UserError(f"`{section}=` has no option {name!r}. Choose from {', '.join(known)}.")
    return given(**options)


def new_config(changes: Mapping[str, Any]) -> Config:
    """Applies the changes to the preset. With `init`, that run gives the model and default data."""
    objective = changes.get("objective", "likelihood" if "solver" in changes["model"] else None)
    if "init" in changes:
        settings = runs.read_settings(Path(changes["init"]))
        if "data" not in changes:
            runs.require_known_data(changes["init"], settings)
        source = settings.config
        base = preset(changes.get("preset", source.preset), objective or source.objective)
        base = dataclasses.replace(
            base, model=source.model, data=source.data, dataset=source.dataset
        )
    else:
        base = preset(changes.get("preset", "small"), objective)
    if changes["model"].get("conditional") and not base.training.closing:
        base = updated(base, {"training": {"closing": CLOSING}})
    config = updated(base, changes)
    if config.has_biased_gradient and not config.training.biased_gradient:
        raise UserError(
            f'{_BIAS} Choose a smooth `model.activation=`, or `objective="matching"`. To train as '
            "the authors' code does, accept the bias with `training.biased_gradient=`."
        )
    return config


def resumed_config(run: Path, stored: runs.Settings, changes: Mapping[str, Any]) -> Config:
    """The run's stored settings. Only its length, milestones and data path may change."""
    advice = new_run_advice(run)
    if stored.training_shapes is None:
        raise UserError(f"{run} was imported, so it has no training to resume. {advice}")
    old, new = stored.config, updated(stored.config, changes)
    conflicts = list(differences(old, dataclasses.replace(new, data=old.data)))
    if new.unit != old.unit or new.length < old.length:
        conflicts.append(f"`{old.unit}={old.length:g}`, not `{new.unit}={new.length:g}`")
    if conflicts:
        raise UserError(
            f"{run} cannot be resumed with different settings. It uses {'; '.join(conflicts)}. "
            f"To resume it, leave out those options. {advice}"
        )
    if "data" not in changes:
        runs.require_known_data(run, stored)
    if new.has_biased_gradient and not new.training.biased_gradient:
        _log.warning("%s continues with its stored settings, but %s", run, _BIAS)
    return new


def warn_of_unused(config: Config, changes: Mapping[str, Any]) -> None:
    for name in sorted(_UNUSED[config.objective] & {*changes["model"], *changes["training"]}):
        _log.warning("The option %s has no effect on training by %s.", name, config.objective)


def new_run_advice(run: Path) -> str:
    advice = "For a new run, choose another `out=`"
    if not checkpoints.saved_steps(run):
        return f"{advice} or delete {run}, which holds no weights yet."
    return f"""{advice}; `init="{run}"` begins with this run's weights."""


def differences(old: Any, new: Any, prefix: str = "") -> Iterator[str]:
    """Describes each option in which two configurations differ, except length and milestones."""
    for name, before in vars(old).items():
        after = getattr(new, name)
        if dataclasses.is_dataclass(before):
            yield from differences(before, after, f"{name}.")
        elif before != after and name not in ("length", "unit", "keep_every"):
            option = name if name == "solver" else prefix + name  # `train` takes `solver` directly
            yield f"`{option}={before}`, not {after}"
