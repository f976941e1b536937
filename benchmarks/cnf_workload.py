"""The CNF that the benchmark times: weights, inputs, and the field as a peer's user has it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import trange

import hk_ode
from hk_ode_pointflow.data.synthetic import synthetic_clouds

T = 0.5
CONTEXT = 128
SHAPES = 16  # That the weights are trained on.

dot = functools.partial(jnp.matmul, precision="highest")


@dataclass(frozen=True)
class Workload:
    name: str
    width: int
    lanes: int
    points: int | None  # Per lane. If None, a lane is one point, and all share a context.
    sampling: bool = False  # Noise to data, in place of loss and gradient.
    training_steps: int = 600


class Inputs(NamedTuple):
    x: jax.Array
    context: jax.Array
    keys: jax.Array  # One per lane, from which hk_ode draws its probes.
    probes: jax.Array  # The same probes, for the peers.


def make_cnf(width: int, compute_dtype: Any = None, library: Any = hk_ode, **options: Any) -> Any:
    net = library.ODEnet([width] * 3, precision="highest", compute_dtype=compute_dtype)
    return library.CNF(library.ODEfunc(net), T=T, **options)


def our_lane(workload: Workload, **options: Any) -> Callable[..., jax.Array]:
    """One lane's log-densities, or its samples."""

    @hk.transform
    def lane(x: jax.Array, context: jax.Array) -> jax.Array:
        cnf = make_cnf(workload.width, **options)
        return (
            cnf(x, context=context, reverse=True)
            if workload.sampling
            else cnf.log_prob(x, context=context, is_training=True)
        )

    return lambda params, inputs: lane.apply(params, inputs.keys, inputs.x, inputs.context)


def plain_field(params: Any, y: jax.Array, t: jax.Array, context: jax.Array) -> jax.Array:
    """Concatsquash layers, as the formula reads."""
    u = jnp.concatenate([jnp.reshape(t, 1).astype(y.dtype), context])
    for i, p in enumerate(params.values()):
        gate = jax.nn.sigmoid(dot(u, p["gate_w"]) + p["gate_b"])
        y = (dot(jnp.tanh(y) if i else y, p["w"]) + p["b"]) * gate + dot(u, p["shift_w"])
    return y


def project(params: Any, context: jax.Array) -> list[tuple]:
    """Each layer's weights, with the context projected before the solve as hk_ode does it."""
    return [
        (
            (p["w"], p["b"]),
            (p["gate_w"][0], dot(context, p["gate_w"][1:]) + p["gate_b"]),
            (p["shift_w"][0], dot(context, p["shift_w"][1:])),
        )
        for p in params.values()
    ]


def tuned_field(layers: list[tuple], y: jax.Array, t: jax.Array, _: None) -> jax.Array:
    """The same field on projected weights, with the gate folded in where rows share it."""
    for i, ((w, b), gates, shifts) in enumerate(layers):
        y, gate = jnp.tanh(y) if i else y, jax.nn.sigmoid(t * gates[0] + gates[1])
        y = dot(y, w * gate) if y.ndim > 1 else dot(y, w) * gate
        y += b * gate + t * shifts[0] + shifts[1]
    return y


def peer_lane(
    workload: Workload, integrate: Callable[..., Any], optimised: bool = False
) -> Callable[..., Any]:
    """The same lane on `integrate(f, y0, args)`. `optimised` evaluates the field as we do."""
    field: Any = tuned_field if optimised else plain_field

    def with_divergence(state: tuple, t: jax.Array, args: tuple) -> tuple:
        weights, context, probe = args
        if optimised:
            dy, product = jax.jvp(lambda y: field(weights, y, t, context), (state[0],), (probe,))
        else:
            dy, pull = jax.vjp(lambda y: field(weights, y, t, context), state[0])
            (product,) = pull(probe)
        return dy, -(product * probe).sum(-1)

    def backwards(y: jax.Array, t: jax.Array, args: tuple) -> jax.Array:
        return -field(args[0], y, T - t, args[1])

    def lane(params: Any, inputs: Inputs) -> jax.Array:
        args = (project(params, inputs.context), None) if optimised else (params, inputs.context)
        if workload.sampling:
            return integrate(backwards, inputs.x, args)
        state = inputs.x, jnp.zeros_like(inputs.x[..., 0])
        z, change = integrate(with_divergence, state, (*args, inputs.probes))
        return jax.scipy.stats.norm.logpdf(z).sum(-1) - change

    return lane


def whole(
    workload: Workload, lane: Callable[..., Any], devices: int = 1, in_turn: bool = False
) -> Any:
    """The jitted workload: samples, or the loss in nats per dimension and its gradient."""
    shared = workload.points is None

    def lanes(params: Any, inputs: Inputs) -> jax.Array:
        if in_turn:
            return jax.lax.map(lambda one: lane(params, one), inputs)
        return jax.vmap(lane, (None, Inputs(0, None if shared else 0, 0, 0)))(params, inputs)  # type: ignore[arg-type]

    def loss_and_gradient(params: Any, inputs: Inputs) -> Any:
        result = jax.value_and_grad(lambda params: -lanes(params, inputs).mean() / 3)(params)
        return jax.lax.pmean(result, "lanes") if devices > 1 else result

    fn = lanes if workload.sampling else loss_and_gradient
    if devices > 1:
        mesh = jax.sharding.Mesh(jax.devices()[:devices], "lanes")
        split, copied = jax.P("lanes"), jax.P()
        specs = copied, Inputs(split, copied if shared else split, split, split)  # type: ignore[arg-type]
        out = split if workload.sampling else copied
        # The peers' loops do not pass the check of varying axes.
        fn = jax.shard_map(fn, mesh=mesh, in_specs=specs, out_specs=out, check_vma=False)
    return jax.jit(fn)


def _training_set() -> tuple[np.ndarray, np.ndarray]:
    clouds = synthetic_clouds("val")[:SHAPES]
    clouds = (clouds - clouds.mean((0, 1))) / clouds.std()
    codes = np.random.default_rng(0).normal(size=(SHAPES, CONTEXT))
    return clouds.astype(np.float32), codes.astype(np.float32)


def make_inputs(workload: Workload) -> Inputs:
    clouds, codes = _training_set()
    if workload.points is None:
        x, context = clouds[0, : workload.lanes], codes[0]
    else:
        shapes = np.arange(workload.lanes) % SHAPES
        x, context = clouds[shapes][:, np.arange(workload.points) % clouds.shape[1]], codes[shapes]
    if workload.sampling:
        x = np.random.default_rng(1).normal(size=x.shape).astype(np.float32)
    keys = jax.random.split(jax.random.PRNGKey(1), workload.lanes)
    draw = hk.transform(
        lambda: jax.random.rademacher(hk.next_rng_key(), (1, *x.shape[1:]), x.dtype)
    )
    probes = jax.vmap(lambda key: draw.apply({}, key)[0])(keys)
    return Inputs(jnp.asarray(x), jnp.asarray(context), keys, probes)


def trained_weights(workload: Workload, folder: Path) -> Any:
    """Weights fitted by likelihood to synthetic shapes, since a fresh field is too easy."""
    clouds, codes = _training_set()
    model = hk.transform(
        lambda x, c: (
            -make_cnf(workload.width, rtol=1e-3, atol=1e-3)
            .log_prob(x, context=c, is_training=True)
            .mean()
            / 3
        )
    )
    params = model.init(jax.random.key(0), clouds[:, :1], codes)
    path = folder / f"weights-{workload.width}-{workload.training_steps}.npz"
    if not workload.training_steps:
        return params
    if not path.exists():
        optimizer = optax.adam(optax.cosine_decay_schedule(4e-3, workload.training_steps, 0.1))

        @jax.jit
        def step(params: Any, moments: Any, key: jax.Array) -> tuple[Any, Any, jax.Array]:
            x = jax.random.choice(key, clouds, (16,), axis=1)
            loss, grads = jax.value_and_grad(model.apply)(params, key, x, codes)
            updates, moments = optimizer.update(grads, moments)
            return optax.apply_updates(params, updates), moments, loss

        moments = optimizer.init(params)
        for i in (bar := trange(workload.training_steps, desc=f"training width {workload.width}")):
            params, moments, loss = step(params, moments, jax.random.key(i))
            bar.set_postfix(loss=float(loss), refresh=False)
        np.savez(path, *jax.tree.leaves(params))
    return jax.tree.unflatten(jax.tree.structure(params), map(jnp.asarray, np.load(path).values()))
