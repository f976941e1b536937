"""The flow that models the scaled rows, and its compiled functions."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import haiku as hk
import jax
import numpy as np

from ..flows import CNF, ODEfunc, ResidualField
from .blocks import in_blocks

_TOLERANCE = 3e-3
_TIME_OFFSET = 0.25


class Network(NamedTuple):
    """The size of the `ResidualField`."""

    width: int
    depth: int

    def for_matching(self) -> CNF:
        return CNF(ODEfunc(self._field()))

    def for_solving(self) -> CNF:
        """Returns the same flow with time reparametrised, which saves a third of the steps.

        The field changes fastest near the data, so time advances slowly there. The field is smooth,
        so the solver need not look for switches.
        """
        field, a = self._field(), _TIME_OFFSET

        def slowed(y: jax.Array, s: jax.Array, context: jax.Array) -> jax.Array:
            total = (1 + a) ** 3 - a**3
            return 3 * (s + a) ** 2 / total * field(y, ((s + a) ** 3 - a**3) / total, context)

        func = ODEfunc(slowed, divergence="exact")
        return CNF(func, rtol=_TOLERANCE, atol=_TOLERANCE, switches="ignore")

    def _field(self) -> Callable[..., jax.Array]:
        learned = ResidualField(self.width, self.depth, name="field")

        def field(y: jax.Array, t: jax.Array, context: jax.Array) -> jax.Array:
            # This term is the field that flow matching would learn from standard normal data, and
            # its flow is the identity. The model therefore starts at the best normal fit, and the
            # network learns only the correction.
            normal = (2 * t - 1) / (t**2 + (1 - t) ** 2) * y
            return normal + learned(y, t, context if context.size else None)

        return field


def log_prob(network: Network, params: hk.Params, z: np.ndarray, context: np.ndarray) -> np.ndarray:
    """Returns the log-density of scaled rows. With no parameters, the flow is the identity."""
    if not params:
        return -np.sum(z**2 + np.log(2 * np.pi), 1) / 2
    return _solve(partial(_log_prob, network, jax.device_put(params)), z, context)


def from_noise(network: Network, params: hk.Params, z: np.ndarray, context: np.ndarray) -> Any:
    if not params:
        return z
    return _solve(partial(_from_noise, network, jax.device_put(params)), z, context)


def _solve(fn: Any, z: np.ndarray, context: np.ndarray) -> np.ndarray:
    # Few enough rows that their Jacobians stay in a CPU's cache.
    rows = int(np.clip(512 // z.shape[1], 8, 128))
    return in_blocks(fn, rows, z.astype(np.float32), context.astype(np.float32)).astype(float)


@partial(jax.jit, static_argnums=0)
def _log_prob(network: Network, params: hk.Params, z: jax.Array, context: jax.Array) -> jax.Array:
    score = hk.transform(lambda: network.for_solving().log_prob(z, context=context))
    return score.apply(params, None)


@partial(jax.jit, static_argnums=0)
def _from_noise(network: Network, params: hk.Params, z: jax.Array, context: jax.Array) -> jax.Array:
    carry = hk.transform(lambda: network.for_solving()(z, context=context, reverse=True))
    return carry.apply(params, None)
