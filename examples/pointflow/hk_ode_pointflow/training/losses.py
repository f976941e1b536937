"""PointFlow's two objectives, as a loss for each shape of a batch."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import hk_ode

from ..config import Config, TrainingConfig
from ..model import Flow, PointFlow
from .batches import Batch


class Term(NamedTuple):
    """One flow's part of the loss. Every array is `(shapes,)`."""

    loss: jax.Array
    penalty: jax.Array
    status: jax.Array
    num_steps: jax.Array | None = None


class Loss(NamedTuple):
    """Every array is `(shapes,)`."""

    total: jax.Array  # divided by the number of coordinates in a shape's points
    figures: dict[str, jax.Array]  # metrics for the log
    status: jax.Array  # an hk_ode.Status


def loss(model: PointFlow, config: Config, batch: Batch) -> Loss:
    options, matching = config.training, config.objective == "matching"
    keys = jax.random.wrap_key_data(batch.keys, impl="threefry2x32")
    split = jax.vmap(lambda key: jax.random.split(key, 4))
    code_keys, point_keys, prior_keys, stretch_keys = split(keys).T
    clouds, unchanged = batch.clouds, jnp.array(True)
    if matching and options.stretch:
        clouds, unchanged = jax.vmap(_stretch, (0, 0, None))(clouds, stretch_keys, options.stretch)
    points = clouds[:, -options.points :]
    coordinates, code_size = points[0].size, config.model.code_size

    mean, logvar = model.encode(clouds[:, : options.encoder_points], is_training=True)
    codes = mean
    if logvar is not None:
        noise = jax.vmap(lambda key: jax.random.normal(key, (code_size,), mean.dtype))(code_keys)
        codes = mean + jnp.exp(logvar / 2) * noise

    if matching:
        groups = points.reshape(len(points), options.times, -1, 3)
        among = clouds[:, -max(options.points, options.target_points) :]
        recon = _matching(
            model.point_flow.matching_loss(
                groups,
                codes,
                point_keys,
                options.time_power,
                among=among if options.target_points else None,
            ),
            3,
        )
    else:
        recon = _likelihood(model.point_flow, points, codes, point_keys, options)
    total = options.recon_weight * recon.loss + recon.penalty
    figures = {"recon": recon.loss / coordinates, "point_solver_steps": recon.num_steps}
    status = recon.status

    # The prior's loss would fall if the encoder shrank all codes to a point. The entropy term
    # balances that, but only where the encoder has a variance and the loss is a likelihood.
    # In every other case the latent flow learns the codes, but sends no gradient to the encoder.
    variational = logvar is not None and not matching
    if variational or config.model.latent_flow:
        if matching:
            copies = jnp.repeat(codes[:, None], options.times, axis=1)
            prior = _matching(
                model.latent_flow.matching_loss(copies, None, prior_keys, 1), code_size
            )
            prior = prior._replace(loss=prior.loss / options.times)
        else:
            given = codes if variational else jax.lax.stop_gradient(codes)
            prior = _likelihood(model.latent_flow, given, None, prior_keys, options)
        total += options.prior_weight * unchanged * prior.loss + prior.penalty
        figures |= {"prior": prior.loss / code_size, "latent_solver_steps": prior.num_steps}
        status = jnp.where(status == hk_ode.Status.OK, prior.status, status)

    if logvar is not None:
        entropy = (logvar + jnp.log(2 * jnp.pi) + 1).sum(-1) / 2
        figures["entropy"] = entropy / code_size
        if matching:
            total += options.kl_weight * (mean**2 + jnp.exp(logvar) - logvar - 1).sum(-1) / 2
        else:
            total -= options.entropy_weight * entropy

    total /= coordinates
    known = {name: value for name, value in figures.items() if value is not None}
    return Loss(total, {"loss": total} | known, status)


def stretched(cloud: Any, scale: Any, shift: Any, spread: float) -> Any:
    """Stretches a NumPy or JAX cloud. `scale` and `shift` are standard normal draws per axis."""
    return cloud * scale.__array_namespace__().exp(spread * scale) + spread / 3 * shift


def _stretch(cloud: jax.Array, key: jax.Array, spread: float) -> tuple[jax.Array, jax.Array]:
    """With probability 1/2, scales and shifts each axis at random. Also returns `unchanged`.

    Augmented shapes train the encoder and the point flow, but the prior must not learn them.
    """
    coin, scale, shift = jax.random.normal(key, (3, 3), cloud.dtype)
    unchanged = coin[0] > 0
    return jnp.where(unchanged, cloud, stretched(cloud, scale, shift, spread)), unchanged


def _likelihood(
    flow: Flow, x: jax.Array, context: jax.Array | None, keys: jax.Array, options: TrainingConfig
) -> Term:
    weights = {
        hk_ode.kinetic_energy: options.kinetic_weight,
        hk_ode.jacobian_norm: options.jacobian_weight,
    }
    used = [penalty for penalty, weight in weights.items() if weight]
    out = flow(x, context, divergence="hutchinson", keys=keys, penalties=used, is_training=True)
    assert out.log_prob is not None
    penalty = jnp.zeros_like(out.log_prob)
    for name, integral in zip(used, out.penalties, strict=True):
        penalty += weights[name] * integral
    return Term(_per_shape(-out.log_prob), _per_shape(penalty), out.status, out.num_steps)


def _matching(rows: jax.Array, row_size: int) -> Term:
    total = _per_shape(rows) * row_size
    return Term(total, jnp.zeros_like(total), jnp.full(len(rows), hk_ode.Status.OK))


def _per_shape(rows: jax.Array) -> jax.Array:
    return rows.reshape(len(rows), -1).sum(1)
