"""Fits a density on the sphere to latitudes and longitudes, and draws it on a map."""

import argparse
import csv
import itertools
from functools import partial
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.figure import Figure
from scipy.spatial import KDTree

import hk_ode

BATCH, MOST_ANCHORS, MOST_SCORED = 256, 8192, 1500
# Each anchor has a narrow and a wide kernel. Each pair is a kernel's width, in units of the local
# spacing of the anchors, and its weight.
KERNELS = (0.4, 0.75), (2.0, 0.25)
# The variance, per axis, of the displacement to a uniformly random point.
SPREAD = (np.pi**2 - 4) / 4
BLUR = 0.002  # In radians. It keeps a place that is listed twice from becoming a spike.
COLUMN_NAMES = ("lat", "latitude"), ("lon", "lng", "long", "longitude")


def read_places(path: Path) -> np.ndarray:
    """Reads latitudes and longitudes in degrees. With a header, other columns are allowed too."""
    lines = [line for line in path.read_text("utf-8-sig").splitlines() if line.strip(",;\t ")]
    lines = list(itertools.dropwhile(lambda line: line.startswith("#"), lines))
    delimiter = csv.Sniffer().sniff("".join(lines[:1]), ",;\t").delimiter
    rows = list(csv.reader(lines, delimiter=delimiter))
    names = [cell.strip().lower() for cell in rows[0]]
    columns = [[i for i, name in enumerate(names) if name in known] for known in COLUMN_NAMES]
    if all(len(found) == 1 for found in columns):
        rows = [[row[i] for (i,) in columns] for row in rows[1:]]
    places = np.array(rows, float)
    if places.shape[1:] != (2,) or len(places) < 100:
        raise ValueError(f"it holds a table of shape {places.shape}")
    if len(bad := places[~(abs(places) <= [90, 360]).all(1)]):
        raise ValueError(f"{bad[0]} is no latitude and longitude")
    return places


def made_up_places(rng: np.random.Generator) -> np.ndarray:
    """Returns synthetic places in a belt that winds around the globe."""
    longitude = rng.uniform(-180, 180, 1500)
    return np.stack([rng.normal(45 * np.sin(np.radians(3 * longitude)), 4), longitude], 1)


def unit_vectors(places: np.ndarray) -> np.ndarray:
    lat, lon = np.radians(np.moveaxis(places, -1, 0), dtype=np.float32)
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], -1)


def network(outputs: int, *inputs: jax.Array) -> jax.Array:
    hidden = hk.nets.MLP([64, 64], activation=jax.nn.silu, activate_final=True)
    return hk.Linear(outputs, w_init=jnp.zeros)(hidden(jnp.concatenate(inputs, -1)))


def field(anchors: np.ndarray, y: jax.Array, t: jax.Array, left_out: Any = -1) -> jax.Array:
    """The velocity that diffuses a kernel density estimate on `anchors`, corrected by networks."""
    t = jnp.broadcast_to(t, y[..., :1].shape)
    squares = sum((y[..., i, None] - anchors[:, i]) ** 2 for i in range(3))
    spacing = KDTree(anchors).query(anchors, 3)[0][:, -1].astype(np.float32)
    densities, pulls = [], []
    for width, weight in KERNELS:
        precision = 1 / ((width * spacing) ** 2 + BLUR**2 + SPREAD * t**2)
        kernels = weight / len(anchors) * precision * jnp.exp(-precision * squares / 2)
        kernels *= jnp.arange(len(anchors)) != left_out
        densities.append(kernels.sum(-1, keepdims=True))
        pulls.append(SPREAD * t * ((kernels * precision) @ anchors))
    density = sum(densities) + 0.01
    narrow, wide = ((y * (pull * y).sum(-1, keepdims=True) - pull) / density for pull in pulls)
    speed = ((narrow + wide) ** 2).sum(-1, keepdims=True)
    logs = jnp.log(t + BLUR) / 3, jnp.log(density) / 3
    gains = 1 + network(2, t, *logs, densities[0] / density, speed / 3)
    shift = network(3, t, y, jnp.sin(3 * y), jnp.cos(3 * y), t * (narrow + wide))
    return gains[..., :1] * narrow + gains[..., 1:] * wide + t * shift


def flow(anchors: np.ndarray) -> hk_ode.CNF:
    func = hk_ode.ODEfunc(partial(field, anchors), divergence="exact")
    return hk_ode.CNF(func, manifold=hk_ode.Sphere(), rtol=3e-4, atol=3e-5)


def train(anchors: np.ndarray, points: np.ndarray, steps: int, key: jax.Array) -> hk.Params:
    @hk.transform
    def loss() -> jax.Array:
        rows = jax.random.randint(hk.next_rng_key(), (BATCH,), 0, len(points))
        x = jnp.asarray(points)[rows] + BLUR * jax.random.normal(hk.next_rng_key(), (BATCH, 3))
        x /= jnp.linalg.norm(x, axis=1, keepdims=True)
        times = jax.random.uniform(hk.next_rng_key(), (1, BATCH)) ** 3  # Detail forms near 0.
        # Each row's own kernel is left out, so that the networks generalise to new places.
        return (
            flow(anchors).matching_loss(x, context=rows[:, None], times=times, per_row=True).mean()
        )

    optimizer = optax.adam(optax.linear_schedule(3e-3, 0, steps))

    @jax.jit
    def update(params: hk.Params, moments: Any, step: int) -> Any:
        value, gradient = jax.value_and_grad(loss.apply)(params, jax.random.fold_in(key, step))
        changes, moments = optimizer.update(gradient, moments)
        return optax.apply_updates(params, changes), moments, value

    params = jax.jit(loss.init)(key)
    moments = optimizer.init(params)
    for step in range(steps):
        params, moments, value = update(params, moments, step)
        if step % 200 == 0:
            print(f"step {step}: loss {value:.3f}", flush=True)
    return params


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--csv", type=Path, help="latitudes and longitudes; made up unless given")
    parser.add_argument("--steps", type=int, default=1000, help="training steps")
    parser.add_argument("--seed", type=int, default=0, help="chooses the held-out fifth")
    parser.add_argument("--out", type=Path, default="earth.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")
    rng = np.random.default_rng(args.seed)
    try:
        places = rng.permutation(read_places(args.csv) if args.csv else made_up_places(rng))
    except (OSError, ValueError, IndexError, csv.Error) as error:
        parser.error(
            f"cannot read {args.csv}: {error}. It must be a UTF-8 file of 100 rows or more, with "
            "latitude and longitude in degrees, and a point for decimals."
        )

    fifth = len(places) // 5
    held_out, points = np.split(unit_vectors(places), [fifth])
    anchors = points[:MOST_ANCHORS]
    params = train(anchors, points, args.steps, jax.random.key(args.seed))

    @hk.transform
    def log_density(x: jax.Array, start: jax.Array) -> jax.Array:
        """Equals `log_prob` at `start=0`. A later start blurs it by about `start` radians."""
        end = flow(anchors).solve(x, jnp.zeros(len(x)), times=jnp.stack([start, 1]))
        return -np.log(4 * np.pi) - end.logp

    def in_batches(x: np.ndarray, start: float) -> np.ndarray:
        batches = np.resize(x, (-(-len(x) // 64), 64, 3))
        return np.concatenate([compiled(params, None, rows, start) for rows in batches])[: len(x)]

    compiled = jax.jit(log_density.apply)
    print(f"held-out negative log-density: {-in_batches(held_out[:MOST_SCORED], 0.0).mean():.3f}")

    grid = np.stack(np.meshgrid(np.arange(-88, 90, 4), np.arange(-178, 180, 4)), -1)
    logp = in_batches(unit_vectors(grid).reshape(-1, 3), 0.04).reshape(grid.shape[:2])
    figure = Figure(figsize=(9, 5), layout="constrained")
    ax = figure.add_subplot(
        projection="mollweide", title="learned density, blurred, and held-out places"
    )
    image = ax.pcolormesh(*np.radians(grid).T[::-1], logp.T, vmin=-6, shading="gouraud")
    lat, lon = places[:fifth].T
    ax.scatter(np.radians((lon + 180) % 360 - 180), np.radians(lat), s=2, c="red", linewidths=0)
    figure.colorbar(image, label="log-density", shrink=0.6)
    figure.savefig(args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
