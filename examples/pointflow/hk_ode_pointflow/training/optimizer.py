"""The optimisers and the learning rate schedules."""

from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import optax

from ..config import TrainingConfig

_MUON_MIN_SIDE = 16  # thinner matrices, at a network's ends, are left to Adam
_MUON_RATE = 3.0  # an orthogonal update has smaller entries than Adam's

_SCHEDULES: dict[str, optax.Schedule] = {
    "linear": optax.linear_schedule(1.0, 0.0, 1),
    "cosine": optax.cosine_decay_schedule(1.0, 1),
    "exponential": optax.exponential_decay(1.0, 1, 0.01),
    "step": lambda part: jnp.where(part > 0, 0.1, 1.0),
    "constant": optax.constant_schedule(1.0),
}


def learning_rate(options: TrainingConfig, updates: jax.Array, done: jax.Array) -> jax.Array:
    """The learning rate after `updates` updates, when the fraction `done` of the run has passed."""
    part = jnp.clip((done - options.decay_start) / (1 - options.decay_start), 0, 1)
    warmup = jnp.minimum(1, (updates + 1) / (options.warmup_steps + 1))
    return options.learning_rate * warmup * _SCHEDULES[options.schedule](part)


def make_optimizer(options: TrainingConfig) -> optax.GradientTransformation:
    """Computes the descent direction. The step applies the rate, which can depend on wall time."""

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
