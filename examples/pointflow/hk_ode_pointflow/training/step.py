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

from ..config import Config
from ..model import Weights, transform
from . import losses
from .batches import Batch
from .devices import AXIS
from .optimizer import learning_rate, make_optimizer
from .state import TrainState


class Gradient(NamedTuple):
    """The gradient of a batch's mean loss, with the outputs of its forward pass."""

    grads: hk.Params
    state: hk.State  # with the norms' statistics updated
    figures: dict[str, jax.Array]  # means over the batch
    status: jax.Array  # an hk_ode.Status, OK only if every solve was


class StepResult(NamedTuple):
    figures: dict[str, jax.Array]
    status: jax.Array
    applied: jax.Array  # false if the step was skipped


def gradient(config: Config, mesh: Mesh, weights: Weights, batch: Batch) -> Gradient:
    forward = transform(config.model, lambda net, batch: losses.loss(net, config, batch), AXIS)

    def mean_loss(params: hk.Params, state: hk.State, batch: Batch) -> tuple[jax.Array, Any]:
        (loss, figures, status), state = forward.apply(params, state, None, batch)
        return loss.mean(), (state, {k: v.mean() for k, v in figures.items()}, status.max())

    def on_device(params: hk.Params, state: hk.State, batch: Batch) -> Gradient:
        # JAX sums the gradient of a replicated value over the devices wherever that value is used,
        # even inside a solver's loop, where devices take different numbers of steps and would hang.
        # Cast to "varying", the parameters get a local gradient, which is averaged once below.
        params = jax.lax.pcast(params, AXIS, to="varying")
        grads, (state, figures, status) = jax.grad(mean_loss, has_aux=True)(params, state, batch)
        flat, unravel = ravel_pytree((grads, figures))
        grads, figures = unravel(jax.lax.pmean(flat, AXIS))
        return Gradient(grads, state, figures, jax.lax.pmax(status, AXIS))

    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    mapped = jax.shard_map(on_device, mesh=mesh, in_specs=(whole, whole, split), out_specs=whole)
    return mapped(weights.params, weights.state, batch)


def make_step(config: Config, mesh: Mesh) -> Callable[..., tuple[TrainState, StepResult]]:
    """`step(state, batch, done)`, which changes nothing if a solve or the gradient fails."""
    options = config.training

    def step(old: TrainState, batch: Batch, done: jax.Array) -> tuple[TrainState, StepResult]:
        grads, state, figures, status = gradient(config, mesh, old.raw, batch)
        rate, norm = learning_rate(options, old.updates, done), optax.tree.norm(grads)
        direction, optimizer = make_optimizer(options).update(grads, old.optimizer, old.raw.params)
        raw = Weights(optax.tree.add_scale(old.raw.params, -rate, direction), state)

        # Norm statistics are averaged like the weights that they belong to. The decay starts low,
        # so that the average forgets the random initial weights even in a short run.
        decay = jnp.minimum(options.average, old.updates / (old.updates + 10))
        average = jax.tree.map(
            lambda mean, x: (x + decay * (mean - x)).astype(x.dtype), old.average, raw
        )
        new = TrainState(raw, optimizer, average, old.updates + 1)
        applied = (status == hk_ode.Status.OK) & jnp.isfinite(norm + figures["loss"])
        figures |= {"gradient_norm": norm, "learning_rate": rate}
        return optax.tree.where(applied, new, old), StepResult(figures, status, applied)

    return step
