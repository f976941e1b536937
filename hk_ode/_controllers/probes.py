"""Probes the field at the start of a solve, for the size of the first step."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Options
from .._jax.arrays import column
from .._jax.manual_axes import while_loop
from .._methods.base import Start, Traits

# A state is at rest while it would move by fewer than this many tolerances over the whole span.
AT_REST = 100.0
# The fraction by which the third probe shrinks the state, to measure the terms in its slopes.
_SHRINKAGE = 1 / 128


class Probe(NamedTuple):
    """What one evaluation of the field shows about the first step. Norms are in tolerances."""

    slope: jax.Array
    change: jax.Array  # The norm of the difference from the previous probe's slope, initially 0.
    h: jax.Array  # The Euler step to the next probe.


class _Probing(NamedTuple):
    number: Any
    y: jax.Array  # Where to evaluate next.
    older: Probe
    newer: Probe
    memory: Any  # The method's memory, from the first probe.
    # The slopes of the state and of any tangent at the first probe. The third probe replaces them
    # with their change when the state shrinks.
    slopes: jax.Array


@dataclass(frozen=True)
class Prober:
    options: Options
    method: Traits
    span: jax.Array
    scale: Callable[[jax.Array, jax.Array], jax.Array]  # The tolerance, from magnitudes and speeds.
    norms: Callable[..., tuple[jax.Array, ...]]

    @property
    def count(self) -> int:
        return 3 if self.options.atol_is_default else 2

    def probe(
        self, start: Callable[[jax.Array, jax.Array], Start], y0: jax.Array, blank: Any
    ) -> tuple[Probe, Probe, Any, jax.Array]:
        """Evaluates the field at the start, and again after a short Euler step.

        A state at rest would not move in that step, so it is displaced in a fixed direction. Under
        the default `atol`, a third evaluation at a slightly smaller state measures the size of the
        terms that cancel in each slope.

        Returns:
            The first two probes, the method's memory at the start, and the sizes of those terms for
            the state and any tangent.
        """
        y = lax.stop_gradient(y0)
        # Cosines of multiples of the golden angle make a direction that favours no pattern.
        pattern = jnp.cos(2.4 * jnp.arange(y.shape[1], dtype=self.options.dtype))[None]

        def evaluate(carry: _Probing) -> _Probing:
            memory, slope, tangent_slope = start(
                carry.y, jnp.where(carry.number == 1, carry.newer.h, 0)
            )
            assert slope is not None
            memory = jax.tree.map(partial(jnp.where, carry.number == 0), memory, carry.memory)
            first_slope = jnp.where(carry.number == 0, slope, carry.newer.slope)
            scale = self.scale(jnp.abs(y), jnp.abs(lax.stop_gradient(first_slope)))
            displacement = (AT_REST * scale * pattern).astype(y0.dtype)
            difference = lax.stop_gradient(slope - carry.newer.slope)
            size, change = self.norms(jnp.abs(y) / scale, jnp.abs(difference) / scale)
            h = jnp.minimum(0.01 * jnp.maximum(size, 1) / change, self.span)
            at_rest = change * self.span <= AT_REST
            h = jnp.where(at_rest | jnp.isnan(h), 0, h)
            move = jnp.where(at_rest[:, None], displacement, column(h, y) * slope)
            new = _Probing(
                carry.number + 1,
                y0 + move,
                carry.newer,
                Probe(slope, change, h),
                memory,
                carry.slopes,
            )
            if self.count == 2:
                return new
            shrunk = y * (1 - _SHRINKAGE * (1 + pattern / 2)).astype(y.dtype)
            slopes = lax.stop_gradient(jnp.stack(jax.tree.leaves((slope, tangent_slope))))
            last = carry._replace(number=new.number, slopes=slopes - carry.slopes)
            new = new._replace(
                y=jnp.where(carry.number == 1, shrunk, new.y),
                slopes=jnp.where(carry.number == 0, slopes, carry.slopes),
            )
            return jax.tree.map(partial(jnp.where, carry.number == 2), last, new)

        zero = jnp.zeros_like(self.span)
        none = Probe(jnp.zeros_like(y0), zero, zero)
        slopes = jnp.stack([none.slope] * (1 + self.method.has_tangent))
        first = _Probing(0, y0, none, none, blank, slopes)
        # Evaluating in a loop compiles the field only once.
        done = while_loop(lambda carry: carry.number < self.count, evaluate, first)
        terms = jnp.where(jnp.isfinite(done.slopes), jnp.abs(done.slopes) / _SHRINKAGE, 0)
        return done.older, done.newer, done.memory, terms
