"""Support for `jax.shard_map`, which tracks the mesh axes that each value varies over."""

from collections.abc import Callable
from itertools import compress
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .explicit_axes import with_vmap
from .graph import Graph, types
from .private import without_varying_check

T = TypeVar("T")
Axes = frozenset[Any]


def varying_axes(tree: Any) -> Axes:
    """The mesh axes over which any leaf differs from device to device."""
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    avals = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(aval.manual_axis_type.varying for aval in avals))


def may_vary_further(axes: Axes) -> bool:
    """Whether a value that a function captures could vary over more than `axes`."""
    manual = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    return bool(manual) and axes != varying_axes(vary(0.0, manual))


def vary(tree: T, axes: Axes) -> T:
    """Marks every leaf as varying over `axes`. No value changes."""

    def cast(x: Any) -> Any:
        missing = tuple(axes - varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree


def while_loop(cond: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    """`lax.while_loop`, with the whole carry varying over every axis that any leaf varies over."""
    axes = varying_axes(carry)
    return lax.while_loop(cond, lambda carry: vary(body(carry), axes), vary(carry, axes))


def repeat(rounds: int, body: Callable[[Any, T], T], carry: T) -> T:
    """Runs `body(i, carry)` `rounds` times. A fixed count needs no host synchronisation."""
    axes = varying_axes(carry)
    first, last = np.int32(0), np.int32(rounds)
    return lax.fori_loop(first, last, lambda i, now: vary(body(i, now), axes), vary(carry, axes))


def when(flag: jax.Array, fn: Callable[[T], T], value: T) -> T:
    """Returns `fn(value)` if `flag` is set, and otherwise `value`.

    It uses a loop because a loop updates `value` in place, whereas a `cond` copies it.
    """
    return while_loop(lambda carry: carry[0], lambda c: (~c[0], fn(c[1])), (flag, value))[1]


def only_when(flag: jax.Array, fn: Callable[[Any, T], T], operands: Any, value: T) -> T:
    """Like `when`, for an `fn(operands, value)` whose work depends mostly on `operands`.

    XLA would hoist that work out of the loop and run it unconditionally. To prevent this, the
    operands are made to depend on the flag.
    """

    def body(carry: tuple[jax.Array, T]) -> tuple[jax.Array, T]:
        own = jax.tree.map(lambda x: jnp.where(carry[0], x, jnp.zeros_like(x)), operands)
        return ~carry[0], fn(own, carry[1])

    return while_loop(lambda carry: carry[0], body, (flag, value))[1]


def unchecked(fn: Callable[..., T], *args: Any) -> T:
    """Calls `fn`, whose loops do not track varying axes. `fn` must not use collectives."""
    axes = varying_axes(args)
    if not axes:
        return fn(*args)

    # `jit` keeps `fn` from being retraced later, when the check is on again. Only `vmap` would look
    # inside the call, so it gets a custom rule below.
    @jax.jit
    def untyped(*args: Any) -> T:
        return fn(*jax.tree.map(lambda x: x[None][0], args))  # Any operation drops the axes.

    def call(*args: Any) -> T:
        with without_varying_check():
            result = untyped(*args)
        return vary(result, axes)

    return with_vmap(call, lambda args, dims: unchecked(jax.vmap(fn, dims), *args))(*args)


def hoist_casts(graph: Graph, consts: list[Any], axes: Axes) -> tuple[Graph, list[Any]]:
    """Moves the casts of replicated constants to varying out of a function of `(*consts, *args)`.

    The transpose of such a cast is a sum over devices. Inside a solver's loop it would deadlock,
    because devices leave the loop at different times.
    """
    if all(varying_axes(const) == axes for const in consts):
        return graph, consts
    graph, captured = Graph.trace(graph.call_inlined, *types(graph.inputs))
    values = dict(zip(graph.inputs, [*captured, *consts], strict=False))
    varied = [aval.manual_axis_type.varying == axes for aval in types(graph.inputs)]
    late = list(compress(graph.inputs, varied))
    before, after = graph.split(late)
    early = before(*(values[var] for var in before.inputs))
    return after, [*early, *(values[var] for var in late if var in values)]


def require_varying(consts: Any, y0: jax.Array) -> None:
    """Rejects a derivative with respect to a constant whose cast `hoist_casts` could not move."""
    axes = varying_axes(y0)
    if any(varying_axes(const) != axes for const in jax.tree.leaves(consts)):
        raise ValueError(
            "Inside shard_map, the ODE function uses a replicated value within its own control "
            "flow, so the gradient would need communication at every step. Cast the value before "
            f'the solve: value = jax.lax.pcast(value, {tuple(axes)}, to="varying").'
        )
