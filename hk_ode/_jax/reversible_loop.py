"""A while loop that supports reverse mode, at no extra cost unless it is differentiated."""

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
    """`lax.while_loop`, which becomes a scan of at most `bound` iterations when differentiated.

    `cond` must not capture a traced value.
    """
    axes = varying_axes(carry)
    carry = vary(carry, axes)
    graph, consts, structure = Graph.trace_tree(lambda carry: vary(body(carry), axes), carry)

    def step(consts: list[Any], carry: T) -> T:
        return structure.unflatten(graph(*consts, *jax.tree.leaves(carry)))

    def bounded(consts: list[Any], carry: T) -> T:
        def iteration(carry: T, _: None) -> tuple[T, None]:
            return lax.cond(cond(carry), partial(step, consts), lambda same: same, carry), None

        return lax.scan(iteration, carry, length=bound)[0]

    @jax.custom_jvp
    def loop(consts: list[Any], carry: T) -> T:
        return lax.while_loop(cond, partial(step, consts), carry)

    @partial(loop.defjvp, symbolic_zeros=True)
    def differentiated(primals: Any, tangents: Any) -> tuple[T, T]:
        perturbed = jax.tree.map(lambda x: not isinstance(x, SymbolicZero), tangents)
        chosen = [only(perturbed, primals)], [only(perturbed, tangents)]
        return jax.jvp(lambda chosen: bounded(*merge(chosen, primals)), *chosen)

    return loop(consts, carry)
