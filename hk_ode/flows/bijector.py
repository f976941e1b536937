"""A flow as a distrax bijector."""

from typing import Any

import jax
import jax.numpy as jnp

from .base import Flow
from .checks import read_rows, wide_dtype, with_placeholders


def as_distrax(flow: Flow, context: Any = None) -> Any:
    """Wraps `flow` as a `distrax.Bijector` from noise to data. Requires the `distrax` extra.

    Use the bijector inside the Haiku transform that built the flow. Its log-determinants are always
    exact, whichever divergence the flow has, because distrax assumes that they are. The batch axes
    of a context (all but its last axis) are aligned with the rows from the right, as in distrax. At
    `init`, call the flow before you read the shape or dtype of a `Transformed`, because distrax
    finds them by tracing the flow.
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
        # A flow aligns a context with the rows from the left, so the sample axes go last.
        samples = tuple(range(len(rows) - batch_ndims))
        last = tuple(axis + batch_ndims for axis in samples)
        x = jnp.moveaxis(x, samples, last)
        if not with_log_det:
            return jnp.moveaxis(flow(x, context=context, reverse=reverse), last, samples)
        zeros = jnp.zeros(x.shape[: len(rows)], wide_dtype(x))
        z, change = flow(x, zeros, context=context, reverse=reverse, divergence="exact")
        # Outside the support, a placeholder makes the density 0 instead of NaN.
        z = with_placeholders(z, change == jnp.inf)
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
