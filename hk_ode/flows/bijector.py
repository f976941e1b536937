"""A flow as a distrax bijector."""

from typing import Any

import jax
import jax.numpy as jnp

from .base import Flow
from .checks import read_rows, wide_dtype, with_stand_ins


def as_distrax(flow: Flow, context: Any = None) -> Any:
    """`flow` as a `distrax.Bijector` from noise to data. It needs the `distrax` extra.

    Use it inside the Haiku transform that built the flow. Its log-determinants are exact, whatever
    divergence the flow has, since distrax takes them to be. The batch axes of a context, all but
    its last, match the rows from the right, as in distrax. At `init`, call the flow before reading
    a `Transformed`'s shape or dtype, which distrax finds by tracing it.
    """
    try:
        import distrax
    except ImportError as error:
        raise ImportError('as_distrax needs distrax: pip install "hk_ode[distrax]"') from error
    if not isinstance(flow, Flow):
        raise TypeError(f"as_distrax takes a flow, such as a CNF, not {flow!r}.")
    batch_ndims = max([1, *map(jnp.ndim, jax.tree.leaves(context))]) - 1

    def call(x: Any, reverse: bool, with_log_det: bool) -> Any:
        x, _, rows = read_rows(x, None, flow._ndims)
        if batch_ndims and len(rows) > 1 and flow._ndims > 1:
            raise ValueError(
                f"With events of several axes, it is unclear which of the rows {rows} the context "
                "belongs to. Use hk.vmap, so that each call has one context or one axis of rows."
            )
        # A flow matches a context from the left, so the axes of the samples go last.
        samples = tuple(range(len(rows) - batch_ndims))
        last = tuple(axis + batch_ndims for axis in samples)
        x = jnp.moveaxis(x, samples, last)
        if not with_log_det:
            return jnp.moveaxis(flow(x, context=context, reverse=reverse), last, samples)
        zeros = jnp.zeros(x.shape[: len(rows)], wide_dtype(x))
        z, change = flow(x, zeros, context=context, reverse=reverse, divergence="exact")
        z = with_stand_ins(z, change == jnp.inf)  # The density there is then 0, and not NaN.
        return jnp.moveaxis(z, last, samples), jnp.moveaxis(-change, last, samples)

    class FlowBijector(distrax.Bijector):
        def forward(self, x: Any) -> jax.Array:
            return call(x, reverse=True, with_log_det=False)

        def inverse(self, y: Any) -> jax.Array:
            return call(y, reverse=False, with_log_det=False)

        def forward_and_log_det(self, x: Any) -> tuple[jax.Array, jax.Array]:
            return call(x, reverse=True, with_log_det=True)

        def inverse_and_log_det(self, y: Any) -> tuple[jax.Array, jax.Array]:
            return call(y, reverse=False, with_log_det=True)

    return FlowBijector(event_ndims_in=flow._ndims)
