"""A chain of CNFs and norms, in which each shape of a batch is a solve of its own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp

import hk_ode

from ..config import ModelConfig
from .fields import make_cnf

Result = TypeVar("Result")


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
            self.cnfs = [make_cnf(config, widths, octaves, i) for i in range(blocks)]
            self.norms = [
                hk_ode.MovingBatchNorm(
                    config.norm_decay, cross_replica_axis=axis_name, name=f"norm_{i}"
                )
                if config.flow_norm and blocks
                else hk_ode.SequentialFlow([])
                for i in range(blocks + 1)
            ]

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
        order = -1 if reverse else 1
        norms, cnfs = self.norms[::order], self.cnfs[::order]
        times = jnp.linspace(0, 1, frames, dtype=x.dtype) if frames else None
        delta = jnp.zeros(x.shape[:-1], x.dtype) if divergence else None
        totals = tuple(jnp.zeros(x.shape[:-1], x.dtype) for _ in penalties)
        status = jnp.full(len(x), hk_ode.Status.OK)
        steps: list[jax.Array] = []
        path: list[jax.Array] = []

        def normalise(norm: Any, x: jax.Array, delta: jax.Array | None) -> tuple[jax.Array, Any]:
            out = norm(x, delta, reverse=reverse, is_training=is_training)
            return (out, None) if delta is None else out

        x, delta = normalise(norms[0], x, delta)
        for block, (cnf, norm) in enumerate(zip(cnfs, norms[1:], strict=True)):

            def solve(x: jax.Array, delta: Any, context: Any, cnf: Any = cnf) -> Any:
                return cnf.solve(
                    x,
                    delta,
                    context=context,
                    reverse=reverse,
                    divergence=divergence,
                    penalties=tuple(penalties),
                    times=times,
                )

            x, delta, integrals, solution = _each_shape(solve, keys, block, x, delta, context)
            totals = tuple(a + b for a, b in zip(totals, integrals, strict=True))
            status = jnp.where(status == hk_ode.Status.OK, solution.status, status)
            if solution.num_steps is not None:
                steps.append(solution.num_steps)
            if frames:
                path = [norm(part, reverse=reverse) for part in (*path, solution.ys[0])]
            x, delta = normalise(norm, x, delta)

        return FlowResult(
            x=x,
            log_prob=None if delta is None else jax.scipy.stats.norm.logpdf(x).sum(-1) - delta,
            penalties=totals,
            status=status,
            num_steps=jnp.stack(steps).sum(0) if steps else None,
            path=jnp.concatenate(path, axis=1) if path else None,
        )

    def matching_loss(
        self, x: jax.Array, context: jax.Array | None, keys: jax.Array, time_power: float
    ) -> jax.Array:
        """The flow-matching loss of each row of `x`, `(shapes, times, ..., d)`, in training.

        The second axis is spread over stratified times. The norms only follow the statistics of
        `x`: with a gradient, their scales would lower this loss by shrinking data and noise.
        """
        (cnf,), (first, last) = self.cnfs, self.norms
        count = x.shape[1]

        def draw(key: jax.Array) -> tuple[jax.Array, jax.Array]:
            for_noise, for_times = jax.random.split(key)
            offsets = jax.random.uniform(for_times, (count,), x.dtype)
            times = ((jnp.arange(count) + offsets) / count) ** time_power
            return jax.random.normal(for_noise, x.shape[1:], x.dtype), times

        def at_time(x: jax.Array, noise: jax.Array, time: jax.Array, context: Any) -> jax.Array:
            return cnf.matching_loss(x, context=context, noise=noise, times=time[None])

        noise, times = jax.vmap(draw)(keys)
        ends = jax.lax.stop_gradient((first(x, is_training=True), last(noise, reverse=True)))
        each_time = hk.vmap(at_time, (0, 0, 0, None), split_rng=False)
        return hk.vmap(each_time, split_rng=False)(*ends, times, context)


def _each_shape(f: Callable[..., Result], keys: jax.Array | None, block: int, *args: Any) -> Result:
    """Maps `f` over shapes. What a shape draws depends on its key alone, not on its neighbours."""

    def lane(key: jax.Array | None, *args: Any) -> Result:
        if key is None:
            return f(*args)
        with hk.with_rng(jax.random.fold_in(key, block)):
            return f(*args)

    return hk.vmap(lane, split_rng=False)(keys, *args)
