"""Choices that suit only a CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend import core
from jax.interpreters import batching, mlir

from .._graph import Graph

# Lanes with arrays this large run one after another: each then stays in the cache, and takes only
# its own steps. Accelerators get all lanes at once.
LARGE_LANE = 2**14

_PLAIN_DTYPES = ("bool", "int32", "int64", "float32", "float64")
_PLAIN = frozenset(
    """abs add add_any broadcast_in_dim concatenate convert_element_type cos div eq exp
    expm1 ge gt integer_pow le log log1p logistic lt max min mul ne neg pow reduce_sum reshape rsqrt
    select_n sin slice split sqrt square squeeze stack stop_gradient sub tanh transpose
    unstack""".split()  # noqa: SIM905
)


def with_plain_matmuls(fn: Callable[[], Any]) -> Any:
    """Calls `fn`, transposing an operand of each `a.T @ b` beforehand.

    That is the form of a weight's gradient, and XLA's fast CPU kernels do not take it.
    """
    structures = []

    def flat() -> list[Any]:
        leaves, structure = jax.tree.flatten(fn())
        structures.append(structure)
        return leaves

    graph, consts = Graph.trace(flat)
    return structures[0].unflatten(graph.call_inlined(*consts, rewrite=_plain_matmul))


def _plain_matmul(eqn: core.JaxprEqn, operands: list[Any]) -> list[Any] | None:
    if eqn.primitive is not core.primitives.dot_general_p:
        return None
    (a, b), params = operands, eqn.params
    axes = [tuple(side) for pair in params["dimension_numbers"] for side in pair]
    if (a.ndim, b.ndim, axes) != (2, 2, [(0,), (0,), (), ()]) or params["out_sharding"]:
        return None

    def product(a: jax.Array, b: jax.Array) -> jax.Array:
        options = {name: params[name] for name in ("precision", "preferred_element_type")}
        return lax.dot(lax.optimization_barrier(a.T), b, **options)

    return [product(a, b) if a.size < b.size else product(b, a).T]


def is_tiny(graph: Graph) -> bool:
    """Whether a graph holds only plain arithmetic on small arrays, which XLA can make one kernel of."""

    def plain(eqn: core.JaxprEqn) -> bool:
        if eqn.primitive.name in ("jit", "custom_jvp_call"):
            return all(is_tiny(Graph.of(body)) for body in core.jaxprs_in_params(eqn.params))
        if eqn.primitive.name == "dot_general":  # XLA hands two matrices to a library.
            return min(var.aval.ndim for var in eqn.invars) == 1
        return eqn.primitive.name in _PLAIN

    avals = [var.aval for eqn in graph.eqns for var in (*eqn.invars, *eqn.outvars)]
    small = all(aval.size <= 1024 and str(aval.dtype) in _PLAIN_DTYPES for aval in avals)
    return small and all(map(plain, graph.eqns))


def as_one_kernel(fn: Callable[..., jax.Array], *args: Any) -> jax.Array:
    """Calls `fn`, whose loops are tiny, as a single kernel if it runs unmapped on one CPU device.

    Otherwise XLA schedules each operation of such a loop by itself, which costs more than the
    arithmetic. It cannot be differentiated.
    """
    graph, consts = Graph.trace(fn, *args)
    return _kernel_p.bind(*consts, *args, graph=graph)


def _call(*args: Any, graph: Graph) -> jax.Array:
    return graph(*args)[0]


def _lower_for_cpu(ctx: Any, *operands: Any, graph: Graph) -> Any:
    def marked(*args: Any) -> jax.Array:
        result = jax.jit(partial(_call, graph=graph))(*args)
        if getattr(ctx.module_context.axis_context, "num_devices", None) != 1:
            return result
        # The mark that XLA itself gives to loops that are smaller still.
        return set_xla_metadata(result, xla_cpu_small_call="true", inlineable="false")

    return mlir.lower_fun(marked, multiple_results=False)(ctx, *operands)


_kernel_p = core.Primitive("hk_ode_kernel")
_kernel_p.def_impl(_call)
_kernel_p.def_abstract_eval(lambda *_, graph: graph.outputs[0].aval)
mlir.register_lowering(_kernel_p, mlir.lower_fun(_call, multiple_results=False))
mlir.register_lowering(_kernel_p, _lower_for_cpu, platform="cpu")
batching.primitive_batchers[_kernel_p] = lambda args, dims, graph: (
    jax.vmap(partial(_call, graph=graph), tuple(dims))(*args),
    0,
)
