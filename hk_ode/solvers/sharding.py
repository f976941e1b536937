"""Support for meshes whose axes show in the types of values.

`jax.shard_map` tracks the axes that each value varies over. Explicit axes say how it is split.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from .._graph import Graph

T = TypeVar("T")
Axes = frozenset[Any]


def layout(x: Any) -> NamedSharding | None:
    """How `x` is split over explicit axes, if it is."""
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


def lay_out(x: jax.Array, layout: NamedSharding | None) -> jax.Array:
    """Splits the trailing axes of `x` as `layout` says."""
    if layout is None:
        return x
    leading = [None] * (x.ndim - len(layout.spec))
    return jax.sharding.reshard(x, layout.update(spec=P(*leading, *layout.spec)))


def gather(x: jax.Array) -> jax.Array:
    """`x`, whole on every device along explicit axes."""
    split = layout(x)
    return x if split is None else jax.sharding.reshard(x, split.update(spec=P()))


def vmap_gathered(fn: Callable[..., T], args: Sequence[Any], dims: Sequence[int | None]) -> T:
    """`vmap` with all lanes on every device, for loops that cannot split over explicit axes."""
    lanes = None

    def whole(x: jax.Array, dim: int | None) -> jax.Array:
        nonlocal lanes
        if dim is None or (split := layout(x)) is None:
            return x
        spec = list(split.spec)
        lanes, spec[dim] = split.update(spec=P(spec[dim])), None
        return lay_out(x, split.update(spec=P(*spec)))

    def spread(x: jax.Array) -> jax.Array:
        rest = jax.typeof(x).sharding.spec[1:]
        return x if lanes is None else lay_out(x, lanes.update(spec=P(*lanes.spec, *rest)))

    return jax.tree.map(spread, jax.vmap(fn, tuple(dims))(*map(whole, args, dims)))


def gathering_lanes(fn: Callable[..., T], *args: Any) -> T:
    """Calls code that `vmap` cannot map over an explicit axis, such as JAX's own solver."""
    leaves, structure = jax.tree.flatten(args)

    def flat(*leaves: Any) -> T:
        return fn(*structure.unflatten(leaves))

    with on_mesh_of(args):
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return fn(*args)
        return _with_vmap(flat, partial(vmap_gathered, flat))(*leaves)


def _with_vmap(fn: Callable[..., T], mapped: Callable[..., T]) -> Callable[..., T]:
    """`fn` of arrays, for which `vmap` calls `mapped(args, dims)`."""

    def rule(_: int, flags: list[bool], *args: Any) -> tuple[T, Any]:
        results = mapped(args, tuple(0 if flag else None for flag in flags))
        return results, jax.tree.map(lambda _: True, results)

    mappable = jax.custom_batching.custom_vmap(fn)
    mappable.def_vmap(rule)
    return mappable


def on_mesh_of(tree: Any) -> contextlib.AbstractContextManager:
    """Puts new arrays on the mesh of those in `tree`, if the caller has not set one."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    explicit = [mesh for mesh in meshes if mesh.explicit_axes]
    if explicit and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(explicit[0])
    return contextlib.nullcontext()


def varying_axes(tree: Any) -> Axes:
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return frozenset()
    types = map(jax.typeof, jax.tree.leaves(tree))
    return frozenset().union(*(aval.manual_axis_type.varying for aval in types))


def may_vary_further(axes: Axes) -> bool:
    """Whether a value that a function captures could vary over more than `axes`."""
    manual = frozenset(jax.sharding.get_abstract_mesh().manual_axes)
    return bool(manual) and axes != varying_axes(vary(0.0, manual))


def vary(tree: T, axes: Axes) -> T:
    def cast(x: Any) -> Any:
        missing = tuple(axes - varying_axes(x))
        return lax.pcast(x, missing, to="varying") if missing else x

    return jax.tree.map(cast, tree) if axes else tree


def while_loop(cond: Callable[[T], Any], body: Callable[[T], T], carry: T) -> T:
    """`lax.while_loop` for a carry that varies wherever any part of it does."""
    axes = varying_axes(carry)
    return lax.while_loop(cond, lambda carry: vary(body(carry), axes), vary(carry, axes))


def unchecked(fn: Callable[..., T], *args: Any) -> T:
    """Calls code whose loops do not keep track of varying axes. It must not communicate."""
    axes = varying_axes(args)
    if not axes:
        return fn(*args)
    from jax._src.config import _check_vma  # JAX has no public switch inside a shard_map.

    @jax.jit  # So that only vmap traces it again.
    def untyped(*args: Any) -> T:
        return fn(*(lax.expand_dims(x, [0])[0] for x in args))  # Any operation drops the axes.

    def call(*args: Any) -> T:
        with _check_vma(False):
            result = untyped(*args)
        return vary(result, axes)

    return _with_vmap(call, lambda args, dims: unchecked(jax.vmap(fn, dims), *args))(*args)


def lift_casts(graph: Graph, consts: list[Any], axes: Axes) -> tuple[Graph, list[Any]]:
    """Takes the casts of replicated constants out of the graph of a field.

    The transpose of such a cast is a sum over devices. In a solver's loop, which devices leave at
    different times, it would wait for ever.
    """
    if all(varying_axes(const) == axes for const in consts):
        return graph, consts
    graph, captured = Graph.trace(graph.call_inlined, *(var.aval for var in graph.inputs))
    values = dict(zip(graph.inputs, [*captured, *consts], strict=False))
    late = [var for var in graph.inputs if var.aval.manual_axis_type.varying == axes]
    before, after = graph.split(late)
    early = before(*(values[var] for var in before.inputs))
    return after, [*early, *(values[var] for var in late[:-2])]


def require_varying(consts: Sequence[Any], y0: jax.Array) -> None:
    """Refuses to differentiate by a constant whose cast `lift_casts` could not reach."""
    axes = varying_axes(y0)
    if any(varying_axes(const) != axes for const in consts):
        raise ValueError(
            "Inside shard_map, the ODE function uses a replicated value within its own control "
            "flow, so the gradient would need communication at every step. Cast the value before "
            f'the solve: value = jax.lax.pcast(value, {tuple(axes)}, to="varying").'
        )
