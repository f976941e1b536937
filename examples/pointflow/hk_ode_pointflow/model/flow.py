"""A chain of CNFs and batch norms, in which each shape of a batch is solved separately."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

import hk_ode

from ..config import ModelConfig
from .fields import make_cnf
from .shapewise import Shapes
from .targets import mean_pairs

_GRID_POWER = 1.5  # Fixed steps get shorter towards the data, where a shape's detail forms.


class FlowResult(NamedTuple):
    """The outcome of a flow. Every array has a leading axis of shapes."""

    x: jax.Array
    log_prob: jax.Array | None  # per input row, if a divergence was requested
    penalties: tuple[jax.Array, ...]  # each row's integrals
    status: jax.Array  # the first hk_ode.Status of each shape that is not OK
    num_steps: jax.Array | None  # None where the solver cannot count
    path: jax.Array | None  # (shapes, frames, ...), in the units of `x`


class _Rotation(hk_ode.Flow):
    """Rotates to the basis `axes`, an orthogonal matrix in the Haiku state."""

    def transform(
        self, x: jax.Array, *, context: Any = None, reverse: bool = False, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array]:
        axes = hk.get_state("axes", x.shape[-1:] * 2, x.dtype, hk.initializers.Identity())
        return jnp.dot(x, axes.T if reverse else axes, precision="highest"), jnp.zeros((), x.dtype)


class Flow:
    """`norm, CNF, norm, ...`, from data to noise. Each shape is solved with its own steps.

    If `rotated`, the data is first rotated to another basis.
    """

    def __init__(
        self,
        config: ModelConfig,
        make_field: Callable[..., hk.Module],
        blocks: int,
        axis_name: str | None,
        name: str,
        *,
        rotated: bool = False,
    ):
        with hk.name_scope(name):
            fields = (make_field(name=f"field_{i}") for i in range(blocks))
            parts: list[hk_ode.Flow] = [make_cnf(config, f, i) for i, f in enumerate(fields)]
            for i in range(blocks + 1 if config.flow_norm and blocks else 0):
                norm = hk_ode.MovingBatchNorm(
                    config.norm_decay, cross_replica_axis=axis_name, name=f"norm_{i}"
                )
                parts.insert(2 * i, norm)
            first = [_Rotation(name="rotation")] if rotated else []
            self._chain, self._is_identity = hk_ode.SequentialFlow([*first, *parts]), not parts
            self._norms, self._blocks = parts[::2] if config.flow_norm else [], blocks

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
        steps: int = 0,
        is_training: bool = False,
    ) -> FlowResult:
        """Maps `x` to noise, or with `reverse` from noise. A failed solve gives NaN and a status.

        Args:
          divergence: "exact" or "hutchinson" to get `log_prob`, going forward.
          keys: a random key for each shape, from which its Hutchinson probes are drawn.
          frames: how many evenly spaced states of each CNF to keep in `path`.
          steps: in reverse, the total number of Euler steps to use instead of the model's solver.
        """
        fractions: Any = jnp.linspace(0, 1, frames, dtype=x.dtype) if frames else None
        if steps:
            fractions = 1 - np.linspace(1, 0, steps // self._blocks + 1) ** _GRID_POWER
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
            times=fractions,
            solver=hk_ode.Euler(1) if steps else None,
        )
        log_prob = None if change is None else _log_normal(z) - change
        path = solution.ys[0].swapaxes(0, 1) if frames else None
        return FlowResult(z, log_prob, integrals, solution.status, solution.num_steps, path)

    def matching_loss(
        self,
        x: jax.Array,
        context: jax.Array | None,
        keys: jax.Array,
        time_power: float,
        *,
        among: jax.Array | None = None,
        is_training: bool = True,
    ) -> jax.Array:
        """The flow-matching loss of each row of `x`, `(shapes, times, ..., d)`.

        The second axis is spread over stratified times. `among` is `(shapes, points, 3)`, and
        includes `x`: each target is then averaged over those points.
        """
        count = x.shape[1]

        def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            for_noise, for_times = jax.random.split(key)
            offsets = jax.random.uniform(for_times, (count,), x.dtype)
            times = ((jnp.arange(count) + offsets) / count) ** time_power
            return jax.random.normal(for_noise, x.shape[1:], x.dtype), times

        noise, times = jax.vmap(draw)(keys)
        times = times.reshape(1, *times.shape, *[1] * (x.ndim - 3))
        pairs = (x, noise) if among is None else self._mean_pairs(x, noise, times[0], among)
        losses = self._chain.matching_loss(
            pairs[0],
            context=Shapes(context),
            noise=pairs[1],
            times=times,
            per_row=True,
            is_training=False,
        )
        if is_training and self._norms:  # on `x`, since means have less variance than the data
            self._norms[0](x, is_training=True)
        return losses

    def _mean_pairs(
        self, x: jax.Array, noise: jax.Array, times: jax.Array, among: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        ends = jnp.stack([jnp.zeros(3, x.dtype), jnp.ones(3, x.dtype)])
        for norm in self._norms:
            ends = norm(ends)
        scale = jax.lax.stop_gradient(ends[1] - ends[0])
        rows, times = (len(x), -1, 3), jnp.broadcast_to(times, x.shape[:-1]).reshape(len(x), -1)
        each_shape = jax.vmap(mean_pairs, (0, 0, 0, 0, None))
        points, noises = each_shape(x.reshape(rows), noise.reshape(rows), times, among, scale)
        return points.reshape(x.shape), noises.reshape(x.shape)


def _log_normal(z: jax.Array) -> jax.Array:
    return jax.scipy.stats.norm.logpdf(z).sum(-1)
