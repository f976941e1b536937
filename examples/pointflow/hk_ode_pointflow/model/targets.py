"""Flow-matching targets with less noise (Xu, Tong and Jaakkola 2023, "Stable Target Field").

A point `x` and its noise `z` meet at `y = x + t (z - x)`, where the field should give `z - x`. But
other points of the shape reach that `y` too, each from its own noise, and the best field gives the
mean of their targets. In three dimensions that mean is cheap to take over a thousand points. If
`x` is one of them, the loss has the same expected gradient, with a small part of its variance.
"""

import jax
import jax.numpy as jnp

_EARLIEST = 1e-3  # Before this time no other point is near enough to count, and rounding would.


def mean_pairs(
    x: jax.Array, noise: jax.Array, times: jax.Array, cloud: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean point and mean noise of all pairs that meet where each given pair does.

    Args:
      x, noise: `(rows, 3)`.
      times: `(rows,)`, from 0 at the data to 1 at the noise.
      cloud: `(points, 3)`, drawn as `x` is, and with `x` among them.
      scale: `(3,)`, by which the norms around the CNF multiply each axis, all together.
    """
    lever = (1 - times) / jnp.maximum(times, _EARLIEST)
    # To meet at the same place, a point c needs the noise `origin - lever * scale * c`.
    origin = noise + lever[:, None] * scale * x
    # The barrier has XLA transpose these once, and not for each pair.
    origin, lever, scaled = jax.lax.optimization_barrier((origin.T, lever, (scale * cloud).T))
    squares = sum(
        (o[:, None] - lever[:, None] * c) ** 2 for o, c in zip(origin, scaled, strict=True)
    )
    weights = jnp.exp(-jnp.minimum(squares, 120) / 2)  # a CPU is slow on subnormal numbers
    sums = jnp.matmul(weights, jnp.insert(cloud, 3, 1, axis=1), precision="highest")
    mean = jnp.where(times[:, None] > _EARLIEST, sums[:, :3] / sums[:, 3:], x)
    return mean, noise + lever[:, None] * scale * (x - mean)
