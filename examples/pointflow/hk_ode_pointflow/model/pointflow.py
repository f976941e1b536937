"""The whole model, its initial weights, and its use as a pure function."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

import hk_ode

from ..config import ModelConfig
from .encoder import Encoder
from .fields import PRECISIONS, make_field
from .flow import Flow

Result = TypeVar("Result")


class Weights(NamedTuple):
    params: hk.Params
    state: hk.State  # the norms' running statistics

    def __or__(self, other: "Weights") -> "Weights":
        return Weights({**self.params, **other.params}, {**self.state, **other.state})


class PointFlow:
    """The encoder, latent flow and point flow. Build it in a Haiku transform, or use `apply`.

    `axis_name` names the mapped axis across which batch statistics are taken. Without a latent
    flow, `latent_flow` is the identity, so the prior is the standard normal.

    Two more parts have weights only after a run's closing stage. `prior` then takes the place of
    `latent_flow`, and `completer` predicts a whole shape's code from a partial scan.
    """

    def __init__(self, config: ModelConfig, axis_name: str | None = None):
        self.encode = Encoder(config, axis_name, "encoder")
        field = partial(make_field, config, config.latent_widths, 0)
        blocks = config.latent_blocks if config.latent_flow else 0
        self.latent_flow = Flow(config, field, blocks, axis_name, "latent_flow")
        field = partial(make_field, config, config.point_widths, config.octaves)
        self.point_flow = Flow(config, field, config.point_blocks, axis_name, "point_flow")

        self.completer = Encoder(replace(config, deterministic=True), None, "completer")
        residual = partial(hk_ode.ResidualField, config.prior_width, config.prior_depth)
        plain = replace(config, flow_norm=True, end_time=1.0, train_end_time=False)
        self.prior = Flow(plain, residual, 1, None, "prior", rotated=True)


def initial_weights(config: ModelConfig, seed: int = 0) -> Weights:
    """The float32 parameters and state of an untrained model, as NumPy arrays."""

    def use(model: PointFlow) -> None:
        clouds = jnp.zeros((2, 2, 3), jnp.float32)
        codes = model.encode(clouds, is_training=True).mean
        model.latent_flow(codes)
        model.point_flow(clouds, codes)

    return draw_weights(config, use, seed)


def draw_weights(config: ModelConfig, use: Callable[[PointFlow], object], seed: int) -> Weights:
    """Returns initial weights for the parts of the model that `use` calls.

    NumPy draws them, because JAX takes seconds to compile a generator for every array.
    """
    rng = np.random.default_rng(seed)
    params: dict[str, dict[str, Any]] = {}

    def create(_: Any, shape: Any, dtype: Any, init: Any, context: hk.GetterContext) -> jax.Array:
        if isinstance(init, hk.initializers.RandomUniform):
            value = rng.uniform(init.minval, init.maxval, shape)
        elif isinstance(init, hk.initializers.TruncatedNormal):
            value = init.stddev * rng.standard_normal(shape).clip(-2, 2)
        else:
            with jax.ensure_compile_time_eval():
                value = np.full(shape, init((), dtype))
        opened = config.open_gates and context.name == "gate_b"
        params.setdefault(context.module_name, {})[context.name] = np.asarray(value + opened, dtype)
        return jnp.zeros(shape, dtype)

    def build() -> None:
        with hk.custom_creator(create):
            use(PointFlow(config))

    @jax.jit
    def initial_state() -> hk.State:
        _, state = hk.transform_with_state(build).init(None)
        return state

    return Weights(params, jax.tree.map(np.array, initial_state()))


def transform(
    config: ModelConfig, use: Callable[..., Any], axis_name: str | None = None
) -> hk.TransformedWithState:
    """Transforms `use(model, *args)`, with every matrix product at the precision of `config`.

    An accelerator would otherwise round the products of the encoder and the prior.
    """

    def forward(*args: Any) -> Any:
        with jax.default_matmul_precision(PRECISIONS[config.precision][0]):
            return use(PointFlow(config, axis_name), *args)

    return hk.transform_with_state(forward)


def apply(
    config: ModelConfig, params: hk.Params, state: hk.State, use: Callable[[PointFlow], Result]
) -> Result:
    """`use(model)` as a pure function of `params` and `state`, fit for `jax.jit` and `jax.grad`."""
    result, _ = transform(config, use).apply(params, state, None)
    return result
