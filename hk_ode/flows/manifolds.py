"""The spaces that a flow can live on. Each has its own base, tangent fields and shortest paths."""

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
        """The user's points, exactly on the manifold. Those that are far from it become NaN."""
        return x

    def project(self, y: jax.Array) -> jax.Array:
        """The usual coordinates of a solver's state."""
        return y

    def sample(self, key: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        """Draws from the base."""
        return jax.random.normal(key, shape, dtype)

    def log_density(self, z: jax.Array) -> jax.Array:
        """An array like `z`, whose sum over an event is the log-density of the base."""
        return -0.5 * (z**2 + math.log(2 * math.pi))

    def path(self, x: jax.Array, z: jax.Array, s: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The point at the fraction `s` of the shortest path from `x` to `z`, and its velocity."""
        return x + s * (z - x), z - x

    def tangent(self, field: Field, y: jax.Array) -> jax.Array:
        """`field`, made tangent. The trace of its Jacobian is the divergence on the manifold."""
        return field(y)


@dataclasses.dataclass(frozen=True)
class Sphere(Manifold):
    """The unit vectors along the last axis, for `CNF(func, manifold=Sphere())`.

    The base is uniform, and a density is per unit of area, so that the uniform one in three
    coordinates is 1 / (4π). The field gets unit vectors, and its normal component is dropped.
    """

    def read(self, x: jax.Array) -> jax.Array:
        if x.shape[-1] < 2:
            raise ValueError(
                f"A point on a sphere has at least 2 coordinates, but x has shape {x.shape}. "
                "For angles, take hk_ode.Torus()."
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
        known = jnp.isfinite(y).all(-1, keepdims=True)  # A lost row must not spoil a gradient.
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

    The base is uniform, and a density is per radian of each angle. For `d` angles the field gets
    `2 * d` entries, the cosines and then the sines, which makes any field periodic. It returns as
    many, and the component along each circle is that angle's rate.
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
