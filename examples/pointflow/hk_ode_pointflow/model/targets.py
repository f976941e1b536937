"""Low-variance flow-matching targets (Xu, Tong and Jaakkola 2023, "Stable Target Field").

A point `x` and its noise `z` interpolate to `y = x + t (z - x)`, where the target is `z - x`. Other
points of the shape reach the same `y`, each from its own noise, and the optimal field is the mean
of their targets. In three dimensions that mean is cheap to compute over a thousand points. If `x`
is one of those points, the expected gradient is unchanged and its variance is much lower.
"""

import jax
import jax.numpy as jnp

# Before this time no other point is near enough to matter, but rounding errors are.
_EARLIEST = 1e-3


def mean_pairs(
    x: jax.Array, noise: jax.Array, times: jax.Array, cloud: jax.Array, scale: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The mean point and mean noise of all pairs that reach the same `y` as each given pair.

    Args:
      x, noise: `(rows, 3)`.
      times: `(rows,)`, from 0 at the data to 1 at the noise.
      cloud: `(points, 3)`, drawn as `x` is, and with `x` among them.
      scale: `(3,)`, the combined factor by which the norms around the CNF scale each axis.
    """
    lever = (1 - times) / jnp.maximum(times, _EARLIEST)
    # To reach the same `y`, a point c needs the noise `origin - lever * scale * c`.
    origin = noise + lever[:, None] * scale * x
    # The barrier makes XLA transpose these once, rather than for each pair.
    origin, lever, scaled = jax.lax.optimization_barrier((origin.T, lever, (scale * cloud).T))
    squares = sum(
        (o[:, None] - lever[:, None] * c) ** 2 for o, c in zip(origin, scaled, strict=True)
    )
    weights = jnp.exp(-jnp.minimum(squares, 120) / 2)  # a CPU is slow on subnormal numbers
    sums = jnp.matmul(weights, jnp.insert(cloud, 3, 1, axis=1), precision="highest")
    mean = jnp.where(times[:, None] > _EARLIEST, sums[:, :3] / sums[:, 3:], x)
    return mean, noise + lever[:, None] * scale * (x - mean)
