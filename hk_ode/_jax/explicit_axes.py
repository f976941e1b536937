"""Support for explicit mesh axes, for which the sharding of an array is part of its type."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

T = TypeVar("T")


def layout(x: Any) -> NamedSharding | None:
    """Returns the sharding of `x` over explicit axes, or `None` if it is not sharded over any."""
    sharding = jax.typeof(x).sharding
    return sharding if any(sharding.spec) else None


def lay_out(x: jax.Array, layout: NamedSharding | None) -> jax.Array:
    """Shards the trailing axes of `x` according to `layout`."""
    if layout is None:
        return x
    leading = [None] * (x.ndim - len(layout.spec))
    return jax.sharding.reshard(x, layout.update(spec=P(*leading, *layout.spec)))


def gather(x: jax.Array) -> jax.Array:
    """Replicates `x` along all explicit axes."""
    split = layout(x)
    return x if split is None else jax.sharding.reshard(x, split.update(spec=P()))


def vmap_gathered(fn: Callable[..., T], args: Sequence[Any], dims: Sequence[int | None]) -> T:
    """`vmap` with all lanes on every device, for loops that cannot shard over explicit axes."""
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


def call_with_gathered_lanes(fn: Callable[..., T], *args: Any) -> T:
    """Calls `fn`, so that a `vmap` over an explicit axis first gathers all lanes on every device.

    Use it for code that cannot be mapped over such an axis, such as JAX's own ODE solver.
    """
    leaves, structure = jax.tree.flatten(args)

    def flat(*leaves: Any) -> T:
        return fn(*jax.tree.unflatten(structure, leaves))

    with on_mesh_of(args):
        if not jax.sharding.get_abstract_mesh().explicit_axes:
            return fn(*args)
        return with_vmap(flat, partial(vmap_gathered, flat))(*leaves)


def with_vmap(fn: Callable[..., T], mapped: Callable[..., T]) -> Callable[..., T]:
    """Wraps `fn`, a function of arrays, so that `vmap` calls `mapped(args, dims)` instead."""

    def rule(_: int, flags: list[bool], *args: Any) -> tuple[T, Any]:
        results = mapped(args, tuple(0 if flag else None for flag in flags))
        return results, jax.tree.map(lambda _: True, results)

    mappable = jax.custom_batching.custom_vmap(fn)
    mappable.def_vmap(rule)
    return mappable


def on_mesh_of(tree: Any) -> contextlib.AbstractContextManager:
    """Creates new arrays on the mesh of the arrays in `tree`, unless the caller has set a mesh."""
    meshes = [jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree)]
    explicit = [mesh for mesh in meshes if mesh.explicit_axes]
    if explicit and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(explicit[0])
    return contextlib.nullcontext()
