"""The CNF that a model's options describe: its field and its solver."""

from collections.abc import Sequence
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp

import hk_ode

from ..config import ModelConfig
from .shapewise import ShapewiseCNF, for_all_rows

# A flow sharpens a shape just before it reaches the data, at t = 0, so time enters on a log scale.
_TIME_FLOOR = 0.02
_TIME_FREQUENCIES = (0.5, 1.0, 2.0, 4.0)
PRECISIONS = {name: (name, None) for name in ("default", "high", "highest")} | {
    "bfloat16": ("highest", jnp.bfloat16)
}
RELU_GAIN = 6**0.5  # keeps the scale of activations through a rectifier


def linear(x: jax.Array, width: int, name: str, gain: float = 1.0, precision: Any = None) -> Any:
    """A linear layer, initialised uniformly in +-1/sqrt(fan in). `gain` scales the weights."""
    bound = x.shape[-1] ** -0.5
    w_init = hk.initializers.RandomUniform(-gain * bound, gain * bound)
    b_init = hk.initializers.RandomUniform(-bound, bound)
    return hk.Linear(width, w_init=w_init, b_init=b_init, name=name)(x, precision=precision)


def with_octaves(x: jax.Array, octaves: int) -> jax.Array:
    """`x`, with its sines and cosines at the frequencies 1, 2, 4 and so on."""
    return jnp.concatenate([x, *_waves(x, [2.0**k for k in range(octaves)])], axis=-1)


class FeatureField(hk.Module):
    """`ODEnet` for one shape, with Fourier features and an embedding of time and code."""

    def __init__(self, config: ModelConfig, widths: Sequence[int], octaves: int, name: str):
        super().__init__(name=name)
        self.config, self.widths, self.octaves = config, widths, octaves

    def __call__(self, y: jax.Array, t: jax.Array, context: jax.Array | None = None) -> jax.Array:
        config, (precision, inner_dtype) = self.config, PRECISIONS[self.config.precision]
        activation = getattr(jax.nn, config.activation)
        if config.embedding:
            time = jnp.reshape(t, 1).astype(y.dtype) / config.end_time
            inputs = [time, *_waves(jnp.log(jnp.abs(time) + _TIME_FLOOR), _TIME_FREQUENCIES)]
            joined = jnp.concatenate(inputs if context is None else [*inputs, context.ravel()])
            embedding = linear(joined, config.embedding, "embedding", RELU_GAIN, precision)
            context = for_all_rows(jax.nn.silu(embedding), y)
        x = with_octaves(y, self.octaves)
        for i, width in enumerate([*self.widths, y.shape[-1]]):
            dtype = inner_dtype if 0 < i < len(self.widths) else None
            layer = hk_ode.ODELayer(
                width, config.layer, precision=precision, compute_dtype=dtype, name=f"layer_{i}"
            )
            x = layer(activation(x) if i else x, t, context)
        return x


def make_field(config: ModelConfig, widths: Sequence[int], octaves: int, *, name: str) -> hk.Module:
    if octaves or config.embedding:
        return FeatureField(config, widths, octaves, name)
    activation = getattr(jax.nn, config.activation)
    precision, dtype = PRECISIONS[config.precision]
    return hk_ode.ODEnet(
        widths, config.layer, activation, precision=precision, compute_dtype=dtype, name=name
    )


def make_cnf(config: ModelConfig, field: Any, block: int) -> hk_ode.CNF:
    solvers = {
        "jax": hk_ode.JaxDopri5(),
        "dopri5": hk_ode.Dopri5(),
        "tsit5": hk_ode.Tsit5(),
        "bosh3": hk_ode.Bosh3(),
        "adams": hk_ode.Adams(),
        "rk4": hk_ode.RK4(config.fixed_steps),
        "midpoint": hk_ode.Midpoint(config.fixed_steps),
        "euler": hk_ode.Euler(config.fixed_steps),
    }
    # The default tolerance is also `CNF`'s, which `CNF` loosens for a low-precision field.
    chosen = config.tolerance != ModelConfig.tolerance
    tolerances: Any = {"rtol": config.tolerance, "atol": config.tolerance} if chosen else {}
    return ShapewiseCNF(
        hk_ode.ODEfunc(field),
        block,
        T=config.end_time,
        train_T=config.train_end_time,
        solver=solvers[config.solver],
        mxstep=config.max_steps,
        # Only ReLU fields have switches, and too many to locate. See `Config.has_biased_gradient`.
        switches="ignore",
        **tolerances,
    )


def _waves(x: jax.Array, frequencies: Sequence[float]) -> list[jax.Array]:
    return [wave(frequency * x) for wave in (jnp.sin, jnp.cos) for frequency in frequencies]
