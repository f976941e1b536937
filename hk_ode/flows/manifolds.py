"""Manifolds for flows. Each defines a base distribution, a tangent projection and geodesics."""

import dataclasses
import math
from collections.abc import Callable

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np

_UNIT_LENGTH = 1e-2  # How far a point's length may be from 1, as after rounding to a few digits.

Field = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Manifold:
    """Flat space, with a standard normal base. A subclass acts along the last axis."""

    def read(self, x: jax.Array) -> jax.Array:
        """Projects input points onto the manifold. Points that are far from it become NaN."""
        return x

    def project(self, y: jax.Array) -> jax.Array:
        """Converts a solver's state to the manifold's canonical coordinates."""
        return y

    def sample(self, key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        """Samples from the base distribution."""
        return jax.random.normal(key, shape, dtype)

    def log_density(self, z: jax.Array) -> jax.Array:
        """Returns an array like `z`, whose sum over an event is the base's log-density."""
        return -0.5 * (z**2 + math.log(2 * math.pi))

    def path(self, x: jax.Array, z: jax.Array, s: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the point and velocity at fraction `s` of the geodesic from `x` to `z`."""
        return x + s * (z - x), z - x

    def tangent(self, field: Field, y: jax.Array) -> jax.Array:
        """Evaluates `field` at `y`, projected onto the tangent space.

        The trace of the Jacobian of this function is the divergence on the manifold.
        """
        return field(y)


@dataclasses.dataclass(frozen=True)
class Sphere(Manifold):
    """The sphere of unit vectors along the last axis, for `CNF(func, manifold=Sphere())`.

    The base distribution is uniform. Densities are per unit area, so the uniform density in three
    coordinates is 1 / (4π). The field receives unit vectors, and the normal component of its output
    is dropped.
    """

    def read(self, x: jax.Array) -> jax.Array:
        if x.shape[-1] < 2:
            raise ValueError(
                f"A point on a sphere has at least 2 coordinates, but x has shape {x.shape}. "
                "For angles, use hk_ode.Torus()."
            )
        length = _length(x)
        is_off = jnp.abs(length - 1) > _UNIT_LENGTH
        is_known = not (isinstance(is_off, jax.core.Tracer) or hk.running_init())
        if is_known and is_off.size and is_off.all():
            raise ValueError(
                f"Points on a sphere are unit vectors, but the first row of x has the length "
                f"{length.ravel()[0]:.4g}. Divide by the length, or convert latitudes and "
                "longitudes to (cos lat cos lon, cos lat sin lon, sin lat)."
            )
        return jnp.where(is_off, jnp.nan, self.project(jnp.where(is_off, 1, x)))

    def project(self, y: jax.Array) -> jax.Array:
        known = jnp.isfinite(y).all(-1, keepdims=True)  # Keeps NaN rows out of the gradient.
        safe = jnp.where(known, y, 1)
        return jnp.where(known, safe / _length(safe), y)

    def sample(self, key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        return self.project(super().sample(key, shape, dtype))

    def log_density(self, z: jax.Array) -> jax.Array:
        n = z.shape[-1]
        log_area = math.log(2) + n / 2 * math.log(math.pi) - math.lgamma(n / 2)
        return jnp.full_like(z, -log_area / n)

    def path(self, x: jax.Array, z: jax.Array, s: jax.Array) -> tuple[jax.Array, jax.Array]:
        cosine = _dot(x, z)
        across = z - cosine * x
        sine = jnp.sqrt(_dot(across, across) + jnp.finfo(across.dtype).tiny)
        angle, direction = jnp.arctan2(sine, cosine), across / sine
        cos, sin = jnp.cos(s * angle), jnp.sin(s * angle)
        return cos * x + sin * direction, angle * (cos * direction - sin * x)

    def tangent(self, field: Field, y: jax.Array) -> jax.Array:
        # The field is the same rotation at every radius, so the radial direction adds nothing to
        # the trace, even where the solver's error has taken `y` off the sphere.
        length = _length(y)
        unit = y / length
        dy = field(unit)
        return length * (dy - _dot(unit, dy) * unit)


@dataclasses.dataclass(frozen=True)
class Torus(Manifold):
    """Angles in radians, for `CNF(func, manifold=Torus())`. Results lie between -π and π.

    The base distribution is uniform, and densities are per radian of each angle. For `d` angles the
    field receives `2 * d` entries, the cosines followed by the sines, which makes any field
    periodic. It must also return `2 * d` entries. The component tangent to each circle is the
    angular velocity.
    """

    def read(self, x: jax.Array) -> jax.Array:
        return self.project(x)

    def project(self, y: jax.Array) -> jax.Array:
        return y - 2 * math.pi * jnp.round(y / (2 * math.pi))

    def sample(self, key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -math.pi, math.pi)

    def log_density(self, z: jax.Array) -> jax.Array:
        return jnp.full_like(z, -math.log(2 * math.pi))

    def path(self, x: jax.Array, z: jax.Array, s: jax.Array) -> tuple[jax.Array, jax.Array]:
        turn = self.project(z - x)
        return x + s * turn, turn

    def tangent(self, field: Field, y: jax.Array) -> jax.Array:
        cos, sin = jnp.cos(y), jnp.sin(y)
        d_cos, d_sin = jnp.split(field(jnp.concatenate([cos, sin], -1)), 2, -1)
        return cos * d_sin - sin * d_cos


FLAT = Manifold()


def check_base(manifold: Manifold, base: object) -> None:
    if manifold != FLAT and base is not None:
        raise ValueError(f"The base of a flow on {manifold} is uniform. Leave out base=.")


def _dot(a: jax.Array, b: jax.Array) -> jax.Array:
    return (a * b).sum(-1, keepdims=True)


def _length(x: jax.Array) -> jax.Array:
    return jnp.sqrt(_dot(x, x))
