"""The whole model, its first weights, and its use as a pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

from ..config import ModelConfig
from .encoder import Encoder
from .flow import Flow

Result = TypeVar("Result")


class Weights(NamedTuple):
    params: hk.Params
    state: hk.State  # the norms' running statistics


class PointFlow:
    """The three parts. Build it inside a Haiku transform, or use `apply`.

    `axis_name` names the mapped axis across which batch statistics are taken. Without a latent
    flow, `latent_flow` is the identity, so the prior is the standard normal.
    """

    def __init__(self, config: ModelConfig, axis_name: str | None = None):
        self.encode = Encoder(config, axis_name)
        blocks = config.latent_blocks if config.latent_flow else 0
        self.latent_flow = Flow(config, config.latent_widths, blocks, 0, axis_name, "latent_flow")
        self.point_flow = Flow(
            config,
            config.point_widths,
            config.point_blocks,
            config.octaves,
            axis_name,
            "point_flow",
        )


def initial_weights(config: ModelConfig, seed: int = 0) -> Weights:
    """The float32 parameters and state of an untrained model, as NumPy arrays.

    NumPy draws them, because JAX takes seconds to compile a generator for every array.
    """
    rng = np.random.default_rng(seed)
    params: dict[str, dict[str, Any]] = {}

    def create(_: Any, shape: Any, dtype: Any, init: Any, context: hk.GetterContext) -> jax.Array:
        if isinstance(init, hk.initializers.RandomUniform):
            value = rng.uniform(init.minval, init.maxval, shape)
        else:
            with jax.ensure_compile_time_eval():
                value = np.full(shape, init((), dtype))
        opened = config.open_gates and context.name == "gate_b"
        params.setdefault(context.module_name, {})[context.name] = np.asarray(value + opened, dtype)
        return jnp.zeros(shape, dtype)

    def build() -> None:
        with hk.custom_creator(create):
            model, clouds = PointFlow(config), jnp.zeros((2, 2, 3), jnp.float32)
            codes = model.encode(clouds, is_training=True).mean
            model.latent_flow(codes)
            model.point_flow(clouds, codes)

    @jax.jit
    def initial_state() -> hk.State:
        _, state = hk.transform_with_state(build).init(None)
        return state

    return Weights(params, jax.tree.map(np.array, initial_state()))


def apply(
    config: ModelConfig, params: hk.Params, state: hk.State, use: Callable[[PointFlow], Result]
) -> Result:
    """`use(model)` as a pure function of `params` and `state`, fit for `jax.jit` and `jax.grad`."""
    result, _ = hk.transform_with_state(lambda: use(PointFlow(config))).apply(params, state, None)
    return result
