"""One training step: the gradient over all devices, the optimiser, and the weights' average."""

from collections.abc import Callable
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh, PartitionSpec

import hk_ode

from . import losses
from .batches import Batch
from .config import Config, TrainingConfig
from .devices import AXIS
from .model import PointFlow

_MUON_MIN_SIDE = 16  # thinner matrices, at a network's ends, are left to Adam
_MUON_RATE = 3.0  # an orthogonal update has smaller entries than Adam's

_SCHEDULES: dict[str, optax.Schedule] = {
    "linear": optax.linear_schedule(1.0, 0.0, 1),
    "cosine": optax.cosine_decay_schedule(1.0, 1),
    "exponential": optax.exponential_decay(1.0, 1, 0.01),
    "step": lambda part: jnp.where(part > 0, 0.1, 1.0),
    "constant": optax.constant_schedule(1.0),
}


class Learner(NamedTuple):
    """All that a step changes."""

    params: hk.Params
    state: hk.State
    optimizer: optax.OptState
    average: tuple[hk.Params, hk.State]  # the model that a run hands out
    updates: jax.Array  # steps that were not skipped


class Report(NamedTuple):
    figures: dict[str, jax.Array]  # means over the batch
    status: jax.Array  # an hk_ode.Status, OK only if every solve was
    applied: jax.Array


def new_learner(options: TrainingConfig, params: hk.Params, state: hk.State) -> Learner:
    optimizer = jax.jit(_optimizer(options).init)(params)
    return Learner(params, state, optimizer, (params, state), jnp.zeros((), jnp.int32))


def learning_rate(options: TrainingConfig, updates: jax.Array, done: jax.Array) -> jax.Array:
    """The rate after so many updates, when the share `done` of the run has passed."""
    part = jnp.clip((done - options.decay_start) / (1 - options.decay_start), 0, 1)
    warmup = jnp.minimum(1, (updates + 1) / (options.warmup_steps + 1))
    return options.learning_rate * warmup * _SCHEDULES[options.schedule](part)


def gradient(
    config: Config, mesh: Mesh, params: hk.Params, state: hk.State, batch: Batch
) -> tuple[hk.Params, hk.State, dict[str, jax.Array], jax.Array]:
    """The gradient of the batch's mean loss, the new state, the figures and the worst status."""
    forward = hk.transform_with_state(
        lambda batch: losses.loss(PointFlow(config.model, AXIS), config, batch)
    )

    def mean_loss(params: hk.Params, state: hk.State, batch: Batch) -> tuple[jax.Array, Any]:
        (loss, figures, status), state = forward.apply(params, state, None, batch)
        return loss.mean(), (state, {k: v.mean() for k, v in figures.items()}, status.max())

    def on_device(params: hk.Params, state: hk.State, batch: Batch) -> Any:
        # Marked as each device's own, parameters get a local gradient, so that devices exchange
        # it once, here, and never inside a solver's loop, where their step counts differ.
        params = jax.lax.pcast(params, AXIS, to="varying")
        grads, (state, figures, status) = jax.grad(mean_loss, has_aux=True)(params, state, batch)
        flat, unravel = ravel_pytree((grads, figures))
        grads, figures = unravel(jax.lax.pmean(flat, AXIS))
        return grads, state, figures, jax.lax.pmax(status, AXIS)

    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(whole, whole, split), out_specs=whole)
    return mapped(params, state, batch)


def make_step(config: Config, mesh: Mesh) -> Callable[..., tuple[Learner, Report]]:
    """`step(learner, batch, done)`, which changes nothing if a solve or the gradient fails."""
    options = config.training

    def step(old: Learner, batch: Batch, done: jax.Array) -> tuple[Learner, Report]:
        grads, state, figures, status = gradient(config, mesh, old.params, old.state, batch)
        rate, norm = learning_rate(options, old.updates, done), optax.tree.norm(grads)
        direction, optimizer = _optimizer(options).update(grads, old.optimizer, old.params)
        params = optax.tree.add_scale(old.params, -rate, direction)

        # Norm statistics are averaged like the weights that they belong to. The average starts
        # short, so that it forgets the first weights even in a brief run.
        decay = jnp.minimum(options.average, old.updates / (old.updates + 10))
        average = jax.tree.map(
            lambda mean, x: (x + decay * (mean - x)).astype(x.dtype), old.average, (params, state)
        )
        new = Learner(params, state, optimizer, average, old.updates + 1)
        applied = (status == hk_ode.Status.OK) & jnp.isfinite(norm + figures["loss"])
        figures |= {"gradient_norm": norm, "learning_rate": rate}
        return optax.tree.where(applied, new, old), Report(figures, status, applied)

    return step


def _optimizer(options: TrainingConfig) -> optax.GradientTransformation:
    """Gives the direction to descend; the step applies the rate, which may follow the clock."""

    def labels(params: hk.Params) -> Any:
        return jax.tree.map(
            lambda p: "muon" if p.ndim == 2 and min(p.shape) >= _MUON_MIN_SIDE else "adam", params
        )

    def matrices(params: hk.Params) -> Any:
        return hk.data_structures.map(lambda _, name, __: name.split("_")[-1] == "w", params)

    direction = {
        "adam": optax.scale_by_adam(),
        "sgd": optax.trace(0.9),
        "muon": optax.partition(
            {"muon": optax.contrib.muon(-_MUON_RATE), "adam": optax.scale_by_adam(b2=0.99)}, labels
        ),
    }[options.optimizer]
    return optax.chain(
        optax.clip_by_global_norm(options.clip_norm) if options.clip_norm else optax.identity(),
        direction,
        optax.add_decayed_weights(options.weight_decay, matrices),
    )
