"""The CNF that the benchmark times: weights, inputs, and the field as a peer's user has it."""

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


@dataclass(frozen=True)
class Work:
    name: str
    width: int
    lanes: int
    points: int | None  # In a lane. None: a lane is one point, and all share a context.
    sampling: bool = False  # Noise to data, in place of loss and gradient.
    training_steps: int = 600


class Inputs(NamedTuple):
    x: jax.Array
    context: jax.Array
    keys: jax.Array  # One a lane, from which hk_ode draws its probes.
    probes: jax.Array  # The same probes, for the peers.


def make_cnf(width: int, compute_dtype: Any = None, **options: Any) -> hk_ode.CNF:
    net = hk_ode.ODEnet([width] * 3, precision="highest", compute_dtype=compute_dtype)
    return hk_ode.CNF(hk_ode.ODEfunc(net), T=T, **options)


def our_lane(work: Work, **options: Any) -> Callable[..., jax.Array]:
    """One lane's log-densities, or its samples."""

    @hk.transform
    def lane(x: jax.Array, context: jax.Array) -> jax.Array:
        cnf = make_cnf(work.width, **options)
        return (
            cnf(x, context=context, reverse=True)
            if work.sampling
            else cnf.log_prob(x, context=context)
        )

    return lambda params, inputs: lane.apply(params, inputs.keys, inputs.x, inputs.context)


def plain_field(
    params: Any, y: jax.Array, t: jax.Array, context: jax.Array, fold: bool
) -> jax.Array:
    """Concatsquash layers as the formula reads, or with hk_ode's gate folded into the weights."""
    dot = lambda a, b: jnp.matmul(a, b, precision="highest")  # noqa: E731
    u = jnp.concatenate([jnp.reshape(t, 1).astype(y.dtype), context])
    for i, p in enumerate(params.values()):
        y = jnp.tanh(y) if i else y
        gate, shift = jax.nn.sigmoid(dot(u, p["gate_w"]) + p["gate_b"]), dot(u, p["shift_w"])
        if fold:
            y = dot(y, p["w"] * gate) + (p["b"] * gate + shift)
        else:
            y = (dot(y, p["w"]) + p["b"]) * gate + shift
    return y


def peer_lane(
    work: Work, integrate: Callable[..., Any], tricks: bool = False
) -> Callable[..., Any]:
    """The same lane on `integrate(f, y0, t0, t1, args)`. `tricks` borrows those of our layers."""

    def with_divergence(state: tuple, t: jax.Array, args: tuple) -> tuple:
        params, context, probe = args

        def field(y: jax.Array) -> jax.Array:
            return plain_field(params, y, t, context, fold=tricks and work.points is not None)

        if tricks:
            dy, product = jax.jvp(field, (state[0],), (probe,))
        else:
            dy, pull = jax.vjp(field, state[0])
            (product,) = pull(probe)
        return dy, -(product * probe).sum(-1)

    def backwards(y: jax.Array, t: jax.Array, args: tuple) -> jax.Array:
        return -plain_field(args[0], y, T - t, args[1], fold=tricks)

    def lane(params: Any, inputs: Inputs) -> jax.Array:
        if work.sampling:
            return integrate(backwards, inputs.x, (params, inputs.context))
        state = inputs.x, jnp.zeros_like(inputs.x[..., 0])
        z, change = integrate(with_divergence, state, (params, inputs.context, inputs.probes))
        return jax.scipy.stats.norm.logpdf(z).sum(-1) - change

    return lane


def whole(work: Work, lane: Callable[..., Any], devices: int = 1, in_turn: bool = False) -> Any:
    """The jitted work: samples, or the loss in nats a dimension and its gradient."""
    shared = work.points is None

    def lanes(params: Any, inputs: Inputs) -> jax.Array:
        if in_turn:
            return jax.lax.map(lambda one: lane(params, one), inputs)
        return jax.vmap(lane, (None, Inputs(0, None if shared else 0, 0, 0)))(params, inputs)  # type: ignore[arg-type]

    mapped = lanes
    if devices > 1:
        mesh = jax.sharding.Mesh(jax.devices()[:devices], "lanes")
        split = jax.P("lanes")
        specs = jax.P(), Inputs(split, jax.P() if shared else split, split, split)  # type: ignore[arg-type]
        # The peers' loops do not pass the check of varying axes.
        mapped = jax.shard_map(lanes, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)
    if work.sampling:
        return jax.jit(mapped)
    return jax.jit(jax.value_and_grad(lambda *args: -mapped(*args).mean() / 3))


def _training_set() -> tuple[np.ndarray, np.ndarray]:
    clouds = synthetic_clouds("val")[:SHAPES]
    clouds = (clouds - clouds.mean((0, 1))) / clouds.std()
    codes = np.random.default_rng(0).normal(size=(SHAPES, CONTEXT))
    return clouds.astype(np.float32), codes.astype(np.float32)


def make_inputs(work: Work) -> Inputs:
    clouds, codes = _training_set()
    if work.points is None:
        x, context = clouds[0, : work.lanes], codes[0]
    else:
        shapes = np.arange(work.lanes) % SHAPES
        x, context = clouds[shapes][:, np.arange(work.points) % clouds.shape[1]], codes[shapes]
    if work.sampling:
        x = np.random.default_rng(1).normal(size=x.shape).astype(np.float32)
    keys = jax.random.split(jax.random.PRNGKey(1), work.lanes)
    draw = hk.transform(
        lambda: jax.random.rademacher(hk.next_rng_key(), (1, *x.shape[1:]), x.dtype)
    )
    probes = jax.vmap(lambda key: draw.apply({}, key)[0])(keys)
    return Inputs(jnp.asarray(x), jnp.asarray(context), keys, probes)


def trained_weights(work: Work, folder: Path) -> Any:
    """Weights fitted by likelihood to synthetic shapes, since a fresh field is too easy."""
    clouds, codes = _training_set()
    model = hk.transform(
        lambda x, c: -make_cnf(work.width, rtol=1e-3, atol=1e-3).log_prob(x, context=c).mean() / 3
    )
    params = model.init(jax.random.key(0), clouds[:, :1], codes)
    path = folder / f"weights-{work.width}-{work.training_steps}.npz"
    if not work.training_steps:
        return params
    if not path.exists():
        optimizer = optax.adam(optax.cosine_decay_schedule(4e-3, work.training_steps, 0.1))

        @jax.jit
        def step(params: Any, moments: Any, key: jax.Array) -> tuple[Any, Any, jax.Array]:
            x = jax.random.choice(key, clouds, (16,), axis=1)
            loss, grads = jax.value_and_grad(model.apply)(params, key, x, codes)
            updates, moments = optimizer.update(grads, moments)
            return optax.apply_updates(params, updates), moments, loss

        moments = optimizer.init(params)
        for i in (bar := trange(work.training_steps, desc=f"training width {work.width}")):
            params, moments, loss = step(params, moments, jax.random.key(i))
            bar.set_postfix(loss=float(loss), refresh=False)
        np.savez(path, *jax.tree.leaves(params))
    return jax.tree.unflatten(jax.tree.structure(params), map(jnp.asarray, np.load(path).values()))
