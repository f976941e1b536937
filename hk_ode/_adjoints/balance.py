"""Checks that the continuous adjoint has not stepped over a steep part of the field.

Along an exact solution, the product of the cotangent `a` and the slope `f` changes only through the
field's dependence on the time: `d(a f)/dt = a df/dt`. If a step passes over the transition of
`tanh(v / 1e-6)`, then `f` jumps but `a` does not, and the imbalance is the missing term.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.options import Options
from .._methods.base import Field
from .._switches.steepness import max_jump

# The integral of `a df/dt` is carried at this fraction of its typical size, which keeps it out of
# error control. It may be singular, as for `sqrt(t)`, where the gradient is not.
_WEIGHT = 2.0**-24
_ROUNDINGS = 64.0  # The error of the state that the slope may reflect, in rounding errors.


class Balance(NamedTuple):
    """The balance of one backward solve."""

    options: Options
    sizes: jax.Array  # The typical slope of each entry: its magnitude divided by the span.
    unit: jax.Array  # The value of `a f` for which the integral is 1.

    @classmethod
    def of(cls, options: Options, y_bar: jax.Array, peaks: jax.Array, span: jax.Array) -> "Balance":
        sizes = lax.stop_gradient(peaks / span.astype(peaks.dtype))
        typical = lax.stop_gradient(jnp.abs(y_bar) * sizes).sum()
        return cls(options, sizes, jnp.where(typical > 0, typical, 1) / _WEIGHT)

    def integrand(self, t_bar: jax.Array) -> jax.Array:
        rate = lax.stop_gradient(t_bar).astype(self.unit.dtype) / self.unit
        return jnp.where(jnp.isfinite(rate), rate, 0)

    def holds(self, field: Field, ends: tuple[jax.Array, ...], integral: Any) -> jax.Array:
        """Whether it holds over a piece. `ends` are `y`, `y_bar` and `t` at its start and end."""

        def measure(at: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            y, y_bar, t = at
            slope, vjp = jax.vjp(lambda y: field(y, t), y)
            rounding = _ROUNDINGS * self.options.field_eps * jnp.abs(vjp(y_bar)[0] * y)
            size = jnp.abs(y_bar) * (jnp.abs(slope) + self.sizes)
            return (y_bar * slope).real.sum(), size.sum(), rounding.sum()

        (start, end), sizes, roundings = lax.map(measure, ends)
        # The limit is that of the native solvers. It also covers the error of the integral.
        # A stiff field magnifies rounding at both ends. A steep part at one end is no excuse.
        allowed = 2 * max_jump(self.options) * sizes.sum() + roundings.min()
        explained = 0 if integral is None else self.unit * integral.real
        return ~(jnp.abs(end - start - explained) > allowed)
