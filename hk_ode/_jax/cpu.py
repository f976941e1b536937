"""Optimisations that speed up a program on a CPU but not on an accelerator."""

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

# On a CPU, the lanes of a `vmap` run sequentially if their arrays have this many elements. Each
# lane then stays in the cache and takes only its own steps. Accelerators run all lanes at once.
LARGE_LANE = 2**14

_SMALL_BYTES = 512  # XLA runs a loop three times as fast if none of its arrays is larger.
_LARGEST_SLOW_REDUCTION = 2**15

_platform_is_cpu: ContextVar[bool] = ContextVar("platform_is_cpu")


def is_target() -> bool:
    """Whether the traced program targets a CPU. Before lowering, the default back end decides."""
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
    """Forces XLA to materialise `x`. Integers must be exactly representable in float32.

    XLA recomputes a chain of cheap operations, however long, in every kernel that needs the result.
    It never duplicates a division, so this function divides by a 1 that is hidden from the
    compiler, which has the same effect on the cotangent. It speeds up the benchmarks `balls` and
    `compile`.
    """
    if not is_target() or jnp.iscomplexobj(x):
        return x
    real = x if jnp.issubdtype(x.dtype, jnp.floating) else x.astype(jnp.float32)
    # The 1 depends on `x`, so that a solve does not take it for a constant of the field.
    _, one = lax.optimization_barrier((lax.stop_gradient(real), jnp.ones_like(real)))
    return (real / one).astype(x.dtype)


def any_entry(flags: jax.Array) -> jax.Array:
    """Computes `flags.any(-1)` in one slow kernel instead of four fast ones. Use it outside loops.

    XLA splits a long reduction into a chain of kernels unless the reduction has several results in
    use. A single kernel compiles faster, as the benchmark `compile` shows. But XLA would take
    seconds to fold it for a large constant, such as the cotangent of a sum.
    """
    if not is_target() or known_or_large(flags.size) > _LARGEST_SLOW_REDUCTION:
        return flags.any(-1)
    some, none = lax.reduce(
        (flags, ~flags), (False, True), lambda a, b: (a[0] | b[0], a[1] & b[1]), [flags.ndim - 1]
    )
    return some & ~none


def with_plain_matmuls(fn: Callable[[], Any]) -> Any:
    """Calls `fn`, with the smaller operand first in each `a.T @ b`, which is faster on a CPU.

    The gradient of a weight matrix has this form. XLA would otherwise choose a slower layout.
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
    """Returns how many entries `y` can gain while all arrays of a Dormand-Prince loop stay small.

    The loop calls `graph` and stores 7 stages like `y` in one array. The result is 0 if any array
    is already too large.
    """
    arrays = types(var for eqn in graph.eqns for var in (*eqn.invars, *eqn.outvars))
    sizes = [known_or_large(x.size) for x in (y, *arrays)]
    if not is_target() or any(size * y.itemsize > _SMALL_BYTES for size in sizes):
        return 0
    return max(_SMALL_BYTES // (7 * y.itemsize) - len(y), 0)
