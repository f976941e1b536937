"""PointFlow (Yang et al., 2019) in one file: a variational auto-encoder of 3-D point clouds."""

import argparse
import os
from pathlib import Path
from typing import Any

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

import hk_ode

CODE_SIZE = 6
BATCH_SIZE = 12  # Shapes in a training step.
POINTS = 64  # Points of each shape in a training step.
SHOWN = 6  # Shapes that are held out and drawn.


def make_shape(kind: int, rng: np.random.Generator) -> np.ndarray:
    """2048 points of a chair, a table or an airplane of random proportions, with y up."""
    # Each part is a box: its centre, then its half sides.
    legs = [[x, -1, z, 0.05, 1, 0.05] for x in (-1, 1) for z in (-1, 1)]
    chair = [[0, 0, 0, 1, 0.05, 1], [0, 1, -1, 1, 1, 0.05], *legs]
    table = np.multiply([[0, 0, 0, 1.1, 0.05, 1.1], *legs], [1.8, 1, 1.2] * 2)
    table[:, 1] += 0.7
    body, wings = [0, 0, 0, 0.2, 0.2, 2.4], [0, 0, 0.4, 2.4, 0.04, 0.4]
    airplane = [body, wings, [0, 0, -2.1, 0.9, 0.04, 0.25], [0, 0.6, -2.1, 0.04, 0.5, 0.25]]
    centres, halves = np.hsplit(np.array([chair, table, airplane][kind]), 2)
    areas = (halves * np.roll(halves, 1, axis=1)).sum(axis=1)
    part = rng.choice(len(areas), 2048, p=areas / areas.sum())
    points = centres[part] + halves[part] * rng.uniform(-1, 1, (2048, 3))
    return points * rng.uniform(0.7, 1.3, 3)


def load_shapes(folder: Path) -> list[np.ndarray]:
    clouds = []
    for file in sorted(folder.rglob("[!.]*.npy")):
        try:
            clouds.append(cloud := np.asarray_chkfinite(np.load(file), float))
            if cloud.shape[1:] != (3,) or len(cloud) < 2:
                raise ValueError(f"its shape is {cloud.shape}")
        except (ValueError, TypeError, EOFError) as error:
            raise SystemExit(f"{file} must hold finite numbers, (points, 3): {error}") from None
    if len(clouds) <= SHOWN:
        raise SystemExit(f"{folder} must hold more than {SHOWN} .npy files, one for each shape.")
    return clouds


def draw_points(clouds: list[np.ndarray], count: int, rng: np.random.Generator) -> np.ndarray:
    return np.stack([rng.choice(cloud, count, replace=len(cloud) < count) for cloud in clouds])


def encode(clouds: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The mean and the log-variance of q(z | X). The maximum ignores the order of the points."""
    features = hk.nets.MLP([64, 128], name="encoder")(clouds).max(axis=1)
    features = hk.LayerNorm(-1, True, True, name="norm")(features)
    mean, log_variance = jnp.split(hk.nets.MLP([128, 2 * CODE_SIZE], name="head")(features), 2, -1)
    return mean, log_variance - 6  # With little noise at first, the decoder learns to use codes.


def cnf(name: str, widths: list[int]) -> hk_ode.CNF:
    field = hk_ode.ODEnet(widths, name=f"{name}_field")
    func = hk_ode.ODEfunc(field, divergence="hutchinson")
    # A batch's gradient is noisy anyway, so loose control of the mean error is enough.
    solver = hk_ode.Dopri5(norm="rms", control_gradient=False)
    return hk_ode.CNF(
        func, train_T=True, solver=solver, rtol=1e-3, atol=1e-3, isolate_rows=False, name=name
    )


def flows() -> tuple[hk_ode.CNF, hk_ode.CNF]:
    """The prior p(z) over codes, and the density p(x | z) of a shape's points."""
    return cnf("prior", [64, 64]), cnf("decoder", [64, 64, 64])


@hk.transform
def loss(clouds: jax.Array) -> jax.Array:
    """The negative evidence lower bound of `(shapes, points, 3)`, in nats per point."""
    prior, decoder = flows()
    mean, log_variance = encode(clouds)
    codes = mean + jnp.exp(log_variance / 2) * jax.random.normal(hk.next_rng_key(), mean.shape)
    entropy = (log_variance + jnp.log(2 * jnp.pi * jnp.e)).sum(axis=1) / 2

    def log_joint(cloud: jax.Array, code: jax.Array) -> jax.Array:
        return prior.log_prob(code) + decoder.log_prob(cloud, context=code[None]).sum()

    # Each shape gets its own solves, with their own step sizes and Hutchinson probes.
    log_joints = hk.vmap(log_joint, split_rng=not hk.running_init())(clouds, codes)
    return -(log_joints + entropy).mean() / clouds.shape[1]


@hk.transform
def generate(clouds: jax.Array) -> list[jax.Array]:
    """Reconstructions of the clouds, and as many new shapes. Both flows now run from the noise."""
    prior, decoder = flows()
    encoded, _ = encode(clouds)
    codes = jnp.concatenate([encoded, prior.sample(encoded.shape)])
    decode = hk.vmap(lambda code: decoder.sample((2048, 3), context=code[None]), split_rng=True)
    return jnp.split(decode(codes), 2)


def train(clouds: list[np.ndarray], steps: int, rng: np.random.Generator) -> hk.Params:
    # As in the paper, the rate is constant for the first half, and then falls linearly to zero.
    rate = optax.linear_schedule(1e-2, 0, steps - steps // 2, transition_begin=steps // 2)
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.contrib.muon(rate))

    @jax.jit
    def update(params: hk.Params, moments: Any, key: jax.Array, batch: jax.Array) -> Any:
        value, gradient = jax.value_and_grad(loss.apply)(params, key, batch)
        changes, moments = optimizer.update(gradient, moments, params)
        return optax.apply_updates(params, changes), moments, value

    params = jax.jit(loss.init)(jax.random.key(0), draw_points(clouds[:1], POINTS, rng))
    moments = optimizer.init(params)
    for step in range(steps):
        batch = draw_points([clouds[i] for i in rng.choice(len(clouds), BATCH_SIZE)], POINTS, rng)
        params, moments, value = update(params, moments, jax.random.key(step), batch)
        if not np.isfinite(value):
            raise SystemExit(f"A solve failed in step {step}. Lower the learning rate.")
        if step % 500 == 0:
            print(f"step {step}: loss {value:.3f}", flush=True)
    return params


def plot(rows: dict[str, Any], out: Path) -> None:
    figure = Figure(figsize=(2 * SHOWN, 2.1 * len(rows)), layout="constrained")
    grid = figure.add_gridspec(len(rows))
    for i, (title, clouds) in enumerate(rows.items()):
        row = figure.add_subfigure(grid[i])
        row.suptitle(title)
        axes = row.subplots(1, SHOWN, subplot_kw={"projection": "3d"})
        for ax, (x, y, z) in zip(axes, np.swapaxes(clouds, 1, 2), strict=True):
            ax.scatter(z, x, y, c=y, s=1, vmin=-2, vmax=2.5, clip_on=False)
            ax.set(xlim=(-2, 2), ylim=(-2, 2), zlim=(-2, 2), box_aspect=(1, 1, 1))
            ax.view_init(elev=25, azim=35)
            ax.set_axis_off()
            ax.patch.set_visible(False)  # It would hide the wings of a neighbour.
    figure.savefig(out)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder with one .npy file for each shape")
    parser.add_argument("--steps", type=int, default=2000, help="training steps")
    parser.add_argument("--out", type=Path, default="minimal.png", help="the picture to write")
    args = parser.parse_args(argv)
    if args.steps < 1 or not args.out.parent.is_dir():
        parser.error("--steps must be at least 1, and --out in a folder that exists")
    if args.out.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        parser.error("--out must have the ending of a picture, such as .png, .pdf or .svg")
    place = args.out if args.out.exists() else args.out.parent
    if args.out.is_dir() or not os.access(place, os.W_OK):
        parser.error(f"cannot write to {args.out}: choose another --out")

    rng = np.random.default_rng(0)
    clouds = load_shapes(args.data) if args.data else [make_shape(i % 3, rng) for i in range(600)]
    points = np.concatenate(clouds[SHOWN:])
    mean, deviation = points.mean(axis=0), np.sqrt(points.var(axis=0).mean())
    clouds = [((cloud - mean) / deviation).astype(np.float32) for cloud in clouds]
    params = train(clouds[SHOWN:], args.steps, rng)

    held_out = draw_points(clouds[:SHOWN], 2048, rng)
    decoded, new = jax.jit(generate.apply)(params, jax.random.key(0), held_out[:, :POINTS])
    squares = np.square(held_out[:, :, None] - np.asarray(decoded)[:, None]).sum(axis=-1)
    print(f"held-out Chamfer distance: {squares.min(1).mean() + squares.min(2).mean():.3f}")
    plot({"held-out shapes": held_out, "reconstructions": decoded, "new shapes": new}, args.out)
    print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
