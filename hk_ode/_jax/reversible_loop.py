"""A while loop that reverse mode can differentiate, and that costs no more until it does."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax
from jax.custom_derivatives import SymbolicZero

from .graph import Graph
from .manual_axes import vary, varying_axes
from .trees import merge, only

T = TypeVar("T")


def reversible_while_loop(
    cond: Callable[[T], jax.Array], body: Callable[[T], T], carry: T, bound: int
) -> T:
    """`lax.while_loop`, but under differentiation a scan that ends after `bound` rounds at most.

    `cond` must not capture a traced value.
    """
    axes = varying_axes(carry)
    carry = vary(carry, axes)
    graph, consts, structure = Graph.trace_tree(lambda carry: vary(body(carry), axes), carry)

    def step(consts: list[Any], carry: T) -> T:
        return structure.unflatten(graph(*consts, *jax.tree.leaves(carry)))

    def bounded(consts: list[Any], carry: T) -> T:
        def round_(carry: T, _: None) -> tuple[T, None]:
            return lax.cond(cond(carry), partial(step, consts), lambda same: same, carry), None

        return lax.scan(round_, carry, length=bound)[0]

    @jax.custom_jvp
    def loop(consts: list[Any], carry: T) -> T:
        return lax.while_loop(cond, partial(step, consts), carry)

    @partial(loop.defjvp, symbolic_zeros=True)
    def differentiated(primals: Any, tangents: Any) -> tuple[T, T]:
        perturbed = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents)
        chosen = [only(perturbed, primals)], [only(perturbed, tangents)]
        return jax.jvp(lambda chosen: bounded(*merge(chosen, primals)), *chosen)

    return loop(consts, carry)
