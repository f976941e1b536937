"""The encoder, from a cloud to a normal distribution over latent codes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

from ..config import ModelConfig
from .fields import RELU_GAIN, linear, with_octaves


class Posterior(NamedTuple):
    """The distribution of each shape's code. Both arrays are `(shapes, code_size)`."""

    mean: jax.Array
    logvar: jax.Array | None  # None for a deterministic encoder


@jax.custom_jvp
def _max_over_points(features: jax.Array) -> jax.Array:
    return features.max(axis=-2)


@_max_over_points.defjvp
def _max_over_points_jvp(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """Selects by index, whereas JAX's own rule compares the features with their maximum.

    XLA may compute normalised features twice with different rounding. That comparison then matches
    no point, and the gradient is NaN.
    """
    index = primals[0].argmax(axis=-2, keepdims=True)
    value, tangent = (jnp.take_along_axis(x, index, -2)[..., 0, :] for (x,) in (primals, tangents))
    return value, tangent


class Encoder(hk.Module):
    """PointNet: layers shared by all points, max pooling, and a head for each output."""

    def __init__(self, config: ModelConfig, axis_name: str | None, name: str):
        super().__init__(name=name)
        self.config, self.axis_name = config, axis_name

    def __call__(self, clouds: jax.Array, is_training: bool = False) -> Posterior:
        return self.heads(self.pool(clouds, is_training), is_training)

    @hk.name_like("__call__")
    def pool(self, clouds: jax.Array, is_training: bool = False) -> jax.Array:
        features = self._features(clouds, is_training)
        points, width = features.shape[-2:]
        if self.config.encoder_norm or not is_training or points <= width:
            return _max_over_points(features)
        # Only the point that sets a feature's maximum has a gradient. So the pass over all points
        # is not differentiated, and those few points go through the layers a second time.
        # On a CPU, finding them by two maxima is quicker than an argmax. The barrier keeps XLA from
        # computing the features twice with different rounding, which would break the comparison.
        features = jax.lax.optimization_barrier(jax.lax.stop_gradient(features))
        highest = features == features.max(axis=-2, keepdims=True)
        index = jnp.where(highest, jnp.arange(points)[:, None], 0).max(axis=-2)
        chosen = jnp.take_along_axis(clouds, index[..., None], axis=-2)
        return (self._features(chosen, is_training) * jnp.eye(width, dtype=features.dtype)).sum(-2)

    @hk.name_like("__call__")
    def _features(self, clouds: jax.Array, is_training: bool) -> jax.Array:
        x = with_octaves(clouds, self.config.encoder_octaves)
        return self._stack("point", x, self.config.encoder_widths, is_training)

    @hk.name_like("__call__")
    def heads(self, pooled: jax.Array, is_training: bool = False) -> Posterior:
        config = self.config
        if not config.encoder_norm:
            pooled = jax.nn.standardize(pooled)
        widths = (*config.head_widths, config.code_size)
        mean = self._stack("mean", pooled, widths, is_training)
        if config.deterministic:
            return Posterior(mean, None)
        logvar = self._stack("logvar", pooled, widths, is_training)
        return Posterior(mean, logvar + 2 * math.log(config.code_std))

    @hk.transparent
    def _stack(
        self, name: str, x: jax.Array, widths: Sequence[int], is_training: bool
    ) -> jax.Array:
        for i, width in enumerate(widths):
            last = i == len(widths) - 1
            hidden = name == "point" or not last
            gain = RELU_GAIN if hidden and not self.config.encoder_norm else 1.0
            x = linear(x, width, f"{name}_{i}", gain)
            if hidden and self.config.encoder_norm:
                x = hk.BatchNorm(
                    True, True, 0.9, cross_replica_axis=self.axis_name, name=f"{name}_norm_{i}"
                )(x, is_training)
            x = x if last else jax.nn.relu(x)
        return x
