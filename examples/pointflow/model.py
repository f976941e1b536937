"""The PointFlow networks: an encoder, a flow over codes, and a flow over points given a code.

Clouds are `(shapes, points, 3)` in normalised units and codes `(shapes, code_size)`. Everything
is computed in the dtype of the inputs and parameters.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

import hk_ode

from .config import ModelConfig
from .fields import RELU_GAIN, linear, make_cnf, with_octaves

Result = TypeVar("Result")


class Encoder(hk.Module):
    """PointNet: layers shared by all points, a maximum over points, and a head for each output."""

    def __init__(self, config: ModelConfig, axis_name: str | None):
        super().__init__(name="encoder")
        self.config, self.axis_name = config, axis_name

    def __call__(
        self, clouds: jax.Array, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array | None]:
        """The codes' mean and log-variance; the latter is None for a deterministic encoder."""
        return self.heads(self.pool(clouds, is_training), is_training)

    @hk.name_like("__call__")
    def pool(self, clouds: jax.Array, is_training: bool = False) -> jax.Array:
        features = self._features(clouds, is_training)
        points, width = features.shape[-2:]
        if self.config.encoder_norm or not is_training or points <= width:
            return features.max(axis=-2)
        # Only the point that sets a maximum has a gradient, so those few go through again.
        # On a CPU, two maxima are quicker than an argmax; the barrier gives both the same bits.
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
    def heads(
        self, pooled: jax.Array, is_training: bool = False
    ) -> tuple[jax.Array, jax.Array | None]:
        config = self.config
        if not config.encoder_norm:
            pooled = jax.nn.standardize(pooled)
        widths = (*config.head_widths, config.code_size)
        mean = self._stack("mean", pooled, widths, is_training)
        if config.deterministic:
            return mean, None
        return mean, self._stack("logvar", pooled, widths, is_training) + 2 * math.log(
            config.code_std
        )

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


class Flowed(NamedTuple):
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
    ) -> Flowed:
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

        return Flowed(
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


def fresh(config: ModelConfig, seed: int = 0) -> tuple[hk.Params, hk.State]:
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
            codes, _ = model.encode(clouds, is_training=True)
            model.latent_flow(codes)
            model.point_flow(clouds, codes)

    state = jax.jit(lambda: hk.transform_with_state(build).init(None)[1])()
    return params, jax.tree.map(np.array, state)


def apply(
    config: ModelConfig, params: hk.Params, state: hk.State, use: Callable[[PointFlow], Result]
) -> Result:
    """`use(model)` as a pure function of `params` and `state`, fit for `jax.jit` and `jax.grad`."""
    return hk.transform_with_state(lambda: use(PointFlow(config))).apply(params, state, None)[0]


def _each_shape(f: Callable[..., Result], keys: jax.Array | None, salt: int, *args: Any) -> Result:
    """Maps `f` over shapes. What a shape draws depends on its key alone, not on its neighbours."""

    def lane(key: jax.Array | None, *args: Any) -> Result:
        if key is None:
            return f(*args)
        with hk.with_rng(jax.random.fold_in(key, salt)):
            return f(*args)

    return hk.vmap(lane, split_rng=False)(keys, *args)
