"""A chain of CNFs and norms, in which each shape of a batch is a solve of its own."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp

import hk_ode

from ..config import ModelConfig
from .fields import make_cnf
from .shapewise import Shapes


class FlowResult(NamedTuple):
    """The outcome of a flow. Every array has a leading axis of shapes."""

    x: jax.Array
    log_prob: jax.Array | None  # of each input row, when a divergence was asked for
    penalties: tuple[jax.Array, ...]  # each row's integrals
    status: jax.Array  # the first hk_ode.Status of each shape that is not OK
    num_steps: jax.Array | None  # None where the solver cannot count
    path: jax.Array | None  # (shapes, frames, ...), in the units of `x`


class Flow:
    """`norm, CNF, norm, ...`, from data to noise. Each shape is solved with its own steps."""

    def __init__(
        self,
        config: ModelConfig,
        widths: Sequence[int],
        blocks: int,
        octaves: int,
        axis_name: str | None,
        name: str,
    ):
        with hk.name_scope(name):
            parts: list[hk_ode.Flow] = [make_cnf(config, widths, octaves, i) for i in range(blocks)]
            for i in range(blocks + 1 if config.flow_norm and blocks else 0):
                norm = hk_ode.MovingBatchNorm(
                    config.norm_decay, cross_replica_axis=axis_name, name=f"norm_{i}"
                )
                parts.insert(2 * i, norm)
            self._chain, self._is_identity = hk_ode.SequentialFlow(parts), not parts

    def __call__(
        self,
        x: jax.Array,
        context: jax.Array | None = None,
        *,
        reverse: bool = False,
        divergence: str | None = None,
        keys: jax.Array | None = None,
        penalties: Sequence[Callable[..., jax.Array]] = (),
        frames: int = 0,
        is_training: bool = False,
    ) -> FlowResult:
        """Moves `x` to noise, or with `reverse` from noise. A failed solve gives NaN and a status.

        Args:
          divergence: "exact" or "hutchinson" to get `log_prob`, going forward.
          keys: a random key for each shape, from which its Hutchinson probes are drawn.
          frames: how many evenly spaced states of each CNF to keep in `path`.
        """
        zeros = jnp.zeros(x.shape[:-1], x.dtype)
        if self._is_identity:
            status = jnp.full(len(x), hk_ode.Status.OK)
            return FlowResult(x, _log_normal(x), (zeros,) * len(penalties), status, None, None)
        z, change, integrals, solution = self._chain.solve(
            x,
            zeros if divergence else None,
            context=Shapes(context, keys),
            reverse=reverse,
            is_training=is_training,
            divergence=divergence,
            penalties=penalties,
            times=jnp.linspace(0, 1, frames, dtype=x.dtype) if frames else None,
        )
        log_prob = None if change is None else _log_normal(z) - change
        path = solution.ys[0].swapaxes(0, 1) if frames else None
        return FlowResult(z, log_prob, integrals, solution.status, solution.num_steps, path)

    def matching_loss(
        self, x: jax.Array, context: jax.Array | None, keys: jax.Array, time_power: float
    ) -> jax.Array:
        """The flow-matching loss of each row of `x`, `(shapes, times, ..., d)`, in training.

        The second axis is spread over stratified times.
        """
        count = x.shape[1]

        def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            for_noise, for_times = jax.random.split(key)
            offsets = jax.random.uniform(for_times, (count,), x.dtype)
            times = ((jnp.arange(count) + offsets) / count) ** time_power
            return jax.random.normal(for_noise, x.shape[1:], x.dtype), times

        noise, times = jax.vmap(draw)(keys)
        times = times.reshape(1, *times.shape, *[1] * (x.ndim - 3))
        return self._chain.matching_loss(
            x, context=Shapes(context), noise=noise, times=times, per_row=True, is_training=True
        )


def _log_normal(z: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.logpdf(z).sum(-1)
