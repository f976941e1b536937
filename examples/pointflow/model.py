"""The PointFlow networks: an encoder, a flow over codes, and a flow over points given a code.

Clouds are `(shapes, points, 3)` in normalised units and codes `(shapes, code_size)`. Everything
is computed in the dtype of the inputs and parameters.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import haiku as hk
import jax
import jax.numpy as jnp

import hk_ode

from .config import ModelConfig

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
        config = self.config

        def stack(name: str, x: jax.Array, widths: Sequence[int], norm_last: bool) -> jax.Array:
            for i, width in enumerate(widths):
                bound = x.shape[-1] ** -0.5
                init = hk.initializers.RandomUniform(-bound, bound)
                x = hk.Linear(width, w_init=init, b_init=init, name=f"{name}_{i}")(x)
                last = i == len(widths) - 1
                if config.encoder_norm and (norm_last or not last):
                    x = hk.BatchNorm(
                        True, True, 0.9, cross_replica_axis=self.axis_name, name=f"{name}_norm_{i}"
                    )(x, is_training)
                x = x if last else jax.nn.relu(x)
            return x

        pooled = stack("point", clouds, config.encoder_widths, True).max(axis=-2)
        head = (*config.head_widths, config.code_size)
        mean = stack("mean", pooled, head, False)
        return mean, None if config.deterministic else stack("logvar", pooled, head, False)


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
        axis_name: str | None,
        name: str,
    ):
        with hk.name_scope(name):
            self.cnfs = [_cnf(config, widths, i) for i in range(blocks)]
            self.norms = [
                hk_ode.MovingBatchNorm(cross_replica_axis=axis_name, name=f"norm_{i}")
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
        steps, path = [], []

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


class PointFlow:
    """The three parts. Build it inside a Haiku transform, or use `apply`.

    `axis_name` names the mapped axis across which batch statistics are taken. Without a latent
    flow, `latent_flow` is the identity, so the prior is the standard normal.
    """

    def __init__(self, config: ModelConfig, axis_name: str | None = None):
        self.encode = Encoder(config, axis_name)
        blocks = config.latent_blocks if config.latent_flow else 0
        self.latent_flow = Flow(config, config.latent_widths, blocks, axis_name, "latent_flow")
        self.point_flow = Flow(
            config, config.point_widths, config.point_blocks, axis_name, "point_flow"
        )


def init(config: ModelConfig, key: jax.Array) -> tuple[hk.Params, hk.State]:
    """Fresh float32 parameters and state."""

    def build() -> None:
        model, clouds = PointFlow(config), jnp.zeros((2, 2, 3), jnp.float32)
        codes, _ = model.encode(clouds, is_training=True)
        model.latent_flow(codes)
        model.point_flow(clouds, codes)

    return jax.jit(hk.transform_with_state(build).init)(key)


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


def _cnf(config: ModelConfig, widths: Sequence[int], block: int) -> "hk_ode.CNF":
    half = config.precision == "bfloat16"
    field = hk_ode.ODEnet(
        widths,
        layer=config.layer,
        activation=getattr(jax.nn, config.activation),
        precision=None if half else config.precision,
        compute_dtype=jnp.bfloat16 if half else None,
        name=f"field_{block}",
    )
    solvers = {
        "jax": hk_ode.JaxDopri5(),
        "dopri5": hk_ode.Dopri5(),
        "tsit5": hk_ode.Tsit5(),
        "bosh3": hk_ode.Bosh3(),
        "rk4": hk_ode.RK4(config.fixed_steps),
        "midpoint": hk_ode.Midpoint(config.fixed_steps),
        "euler": hk_ode.Euler(config.fixed_steps),
    }
    return hk_ode.CNF(
        hk_ode.ODEfunc(field),
        T=config.end_time,
        train_T=config.train_end_time,
        solver=solvers[config.solver],
        rtol=config.tolerance,
        atol=config.tolerance,
        mxstep=config.max_steps,
        name=f"cnf_{block}",
    )
