"""A flow as a distrax bijector."""

from typing import Any

import jax
import jax.numpy as jnp

from .base import Flow
from .checks import read_rows, wide_dtype


def as_distrax(flow: Flow, context: Any = None) -> Any:
    """`flow` as a `distrax.Bijector` from noise to data. It needs the `distrax` extra.

    Use it inside the Haiku transform that built the flow. Its log-determinants are exact, whatever
    divergence the flow has, since distrax takes them to be.
    """
    try:
        import distrax
    except ImportError as error:
        raise ImportError('as_distrax needs distrax: pip install "hk_ode[distrax]"') from error
    if not isinstance(flow, Flow):
        raise TypeError(f"as_distrax takes a flow, such as a CNF, not {flow!r}.")

    def with_log_det(x: Any, reverse: bool) -> tuple[jax.Array, jax.Array]:
        x, _, rows = read_rows(x, None, flow._ndims)
        zeros = jnp.zeros(rows, wide_dtype(x))
        z, change = flow(x, zeros, context=context, reverse=reverse, divergence="exact")
        return z, -change

    class FlowBijector(distrax.Bijector):
        def forward(self, x: Any) -> jax.Array:
            return flow(x, context=context, reverse=True)

        def inverse(self, y: Any) -> jax.Array:
            return flow(y, context=context)

        def forward_and_log_det(self, x: Any) -> tuple[jax.Array, jax.Array]:
            return with_log_det(x, reverse=True)

        def inverse_and_log_det(self, y: Any) -> tuple[jax.Array, jax.Array]:
            return with_log_det(y, reverse=False)

    return FlowBijector(event_ndims_in=flow._ndims)
