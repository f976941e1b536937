"""Choices that make a program faster on a CPU and would not on an accelerator."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core

from .graph import Graph, types
from .shapes import known_or_large

# Lanes of a `vmap` whose arrays have this many elements run one after another: each then stays in
# the cache, and takes only its own steps. Accelerators get all lanes at once.
LARGE_LANE = 2**14

_SMALL_BYTES = 512  # XLA runs a loop three times as fast if none of its arrays is larger.

_platform_is_cpu: ContextVar[bool] = ContextVar("platform_is_cpu")


def is_target() -> bool:
    """Whether the program being traced is for a CPU. Until lowering, the default back end says."""
    return _platform_is_cpu.get(jax.default_backend() == "cpu")


@contextlib.contextmanager
def target(is_cpu: bool) -> Iterator[None]:
    """Sets what `is_target` returns."""
    token = _platform_is_cpu.set(is_cpu)
    try:
        yield
    finally:
        _platform_is_cpu.reset(token)


def computed_once(x: jax.Array) -> jax.Array:
    """`x`, in an array of its own. Integers must be small enough for float32.

    XLA repeats cheap operations in each kernel that needs their result, however long their chain.
    It never repeats a division, so this divides by a 1 that it cannot see; and so the cotangent.
    The benchmarks `balls` and `compile` gain by it.
    """
    if not is_target() or jnp.iscomplexobj(x):
        return x
    real = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
    return (real / lax.optimization_barrier(jnp.ones_like(real))).astype(x.dtype)


def any_entry(flags: jax.Array) -> jax.Array:
    """`flags.any(-1)`, as one slow kernel and not four fast ones: for use outside loops.

    XLA turns a long reduction into a chain of kernels, unless it has several results in use. One
    kernel compiles sooner, as the benchmark `compile` shows.
    """
    if not is_target():
        return flags.any(-1)
    some, none = lax.reduce(
        (flags, ~flags), (False, True), lambda a, b: (a[0] | b[0], a[1] & b[1]), [flags.ndim - 1]
    )
    return some & ~none


def with_plain_matmuls(fn: Callable[[], Any]) -> Any:
    """Calls `fn`, with each `a.T @ b` pinned to the order that suits a CPU: the narrower one first.

    That is the form of a weight's gradient. Left alone, XLA turns it into a slower one.
    """
    if not is_target():
        return fn()
    graph, consts, structure = Graph.trace_tree(fn)
    return structure.unflatten(graph.call_inlined(*consts, rewrite=_plain_matmul))


def _plain_matmul(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
    if eqn.primitive is not core.primitives.dot_general_p:
        return None
    (a, b), params = operands, eqn.params
    axes = [tuple(side) for pair in params["dimension_numbers"] for side in pair]
    if (a.ndim, b.ndim, axes) != (2, 2, [(0,), (0,), (), ()]) or params["out_sharding"]:
        return None

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        options = {name: params[name] for name in ("precision", "preferred_element_type")}
        return lax.optimization_barrier(lax.dot(lax.optimization_barrier(a.T), b, **options))

    return [product(a, b) if known_or_large(a.size) < known_or_large(b.size) else product(b, a).T]


def room_in_small_loop(graph: Graph, y: jax.Array) -> int:
    """How many entries `y` can gain and keep all arrays of a Dormand-Prince loop small.

    That loop calls `graph`, and holds 7 stages like `y` in one array. It is 0 if any is too large.
    """
    arrays = types(var for eqn in graph.eqns for var in (*eqn.invars, *eqn.outvars))
    sizes = [known_or_large(x.size) for x in (y, *arrays)]
    if not is_target() or any(size * y.itemsize > _SMALL_BYTES for size in sizes):
        return 0
    return max(_SMALL_BYTES // (7 * y.itemsize) - len(y), 0)
