"""The training state, and the names under which a checkpoint stores it."""

import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.tree_util import DictKey, GetAttrKey

from ..config import Config, TrainingConfig
from ..errors import UserError
from ..model import Weights
from ..storage import checkpoints, migration
from ..storage.checkpoints import Arrays
from .optimizer import make_optimizer

State = TypeVar("State", bound=tuple)


class TrainState(NamedTuple):
    """What a step changes on the devices."""

    raw: Weights  # the weights that the optimiser updates
    optimizer: optax.OptState
    average: Weights  # their moving average, which is the model used for inference
    updates: jax.Array  # steps that were not skipped


@dataclass
class Progress:
    """A run's progress. The step alone determines the next batch and all its randomness."""

    step: int = 0
    skipped: int = 0
    seconds: float = 0.0

    def done(self, config: Config, shapes: int) -> float:
        """The fraction of the run that has passed, excluding its closing stage."""
        if config.unit == "minutes":
            seconds = 60 * config.length * (1 - config.training.closing)
            return self.seconds / seconds if self.step else 0.0
        if config.unit == "epochs":
            return self.step / math.ceil(config.length * shapes / config.training.batch_size)
        return self.step / config.length


def initial_state(options: TrainingConfig, weights: Weights) -> TrainState:
    optimizer = jax.jit(make_optimizer(options).init)(weights.params)
    return TrainState(weights, optimizer, weights, jnp.zeros((), jnp.int32))


def to_arrays(state: TrainState, progress: Progress) -> Arrays:
    return named(state) | {f"progress:{k}": np.asarray(v) for k, v in vars(progress).items()}


def from_arrays(arrays: Arrays, like: TrainState) -> tuple[TrainState, Progress]:
    check_fit(arrays, to_arrays(like, Progress()))
    progress = Progress(**{k: arrays[f"progress:{k}"].item() for k in vars(Progress())})
    return filled(like, arrays), progress


def named(state: tuple) -> Arrays:
    """The leaves of a named tuple, under the names that a checkpoint gives them."""
    leaves = map(np.asarray, jax.device_get(jax.tree.leaves(state)))
    return dict(zip(_names(state), leaves, strict=True))


def filled(like: State, arrays: Arrays) -> State:
    """Undoes `named`."""
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in _names(like)])


def check_fit(arrays: Arrays, needed: Arrays) -> None:
    """Raises a ValueError unless the arrays have exactly the names and shapes that are needed."""
    for name in sorted(needed.keys() | arrays.keys()):
        if name not in arrays:
            raise ValueError(f"it lacks {name}")
        if name not in needed:
            raise ValueError(f"there is no place for {name}")
        if arrays[name].shape != needed[name].shape:
            raise ValueError(f"{name} has shape {arrays[name].shape}, not {needed[name].shape}")


def resume(run: Path, options: TrainingConfig, weights: Weights) -> tuple[TrainState, Progress]:
    """Restores the state from the run's last checkpoint, or else creates one with `weights`."""
    initial, arrays = initial_state(options, weights), checkpoints.restore(run)
    if arrays is None:
        return initial, Progress()
    try:
        return from_arrays(migration.upgraded(arrays, options.optimizer), initial)
    except ValueError as error:
        raise UserError(
            f"the checkpoint in {run} does not fit its settings or this version of optax: {error}. "
            f'A new run with `init="{run}"` keeps its weights.'
        ) from error


def _names(state: tuple) -> list[str]:
    """The name of each leaf, in the order in which JAX flattens the state."""
    names = [_name(*path) for path, _ in jax.tree.leaves_with_path(state)]
    if shared := [name for name, count in Counter(names).items() if count > 1]:
        raise UserError(
            f"with this version of optax, two arrays would be stored as {shared[0]}. "
            "Upgrade hk_ode, or install optax 0.2.9."
        )
    return names


def _name(part: GetAttrKey, *path: Any) -> str:
    """Joins a leaf's dictionary keys and its innermost field, as in `optimizer:mu:MODULE:NAME`.

    Positions in optax's chains and the fields of its wrappers are left out. They say nothing about
    what an array means, and they are what changes when optax rearranges an optimiser.
    """
    fields = [entry for entry in path if isinstance(entry, GetAttrKey)]
    words = [] if part.name == "average" else [part.name]
    for entry in path:
        if isinstance(entry, DictKey):
            words.append(str(entry.key))
        elif fields and entry is fields[-1]:
            words.append(entry.name)
    return ":".join(words)
