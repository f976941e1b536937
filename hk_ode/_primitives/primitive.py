"""A JAX primitive with named operands, whose body is traced only once its lanes are all known."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import jax
from jax.extend import core, source_info_util
from jax.interpreters import ad, mlir

from .._jax import cpu
from .._jax.graph import Graph
from .._jax.hooks import Hooks, raising
from .._jax.precision import full_precision
from .._jax.single_kernel import call_with_single_kernels
from .._jax.trees import merge, only
from .._loop.problem import Arguments, Problem
from .._tracing.effects import effects_of

_NO_REVERSE = Hooks(
    on_reverse_mode=raising(
        ValueError,
        "This solver supports reverse-mode derivatives up to the second order, as in grad of grad. "
        "Take higher derivatives in forward mode, with jax.jvp or jax.jacfwd.",
    )
)


class Direction(NamedTuple):
    """The direction along which a first derivative is differentiated."""

    args: Any  # Has `None` for arguments that are held fixed.
    outputs: Any  # The direction for `outputs_bar`.


class Operands(NamedTuple):
    args: Arguments
    record: Any = None  # From the adjoint's forward pass.
    tangents: Arguments | None = None  # With `None` for arguments that are not perturbed.
    outputs_bar: Any = None
    direction: Any = None


@dataclass(frozen=True, eq=False, repr=False)
class Params:
    """The static part of one call. JAX passes it to every rule, with a flat list of operands."""

    problem: Problem
    structure: Any  # Turns that list back into `Operands`.
    in_axes: tuple[tuple[int | None, ...], ...] = ()  # For each enclosing `vmap`, outermost first.
    traces: dict[Any, core.ClosedJaxpr] = field(default_factory=dict, init=False)

    @cached_property
    def without_loops(self) -> "Params":
        return replace(self, problem=replace(self.problem, types_only=True))


class Primitive:
    """A primitive that by default is evaluated, compiled and differentiated like its `body`.

    Args:
        name: the name that appears in a jaxpr.
        body: computes the results from the problem and the operands.
        results: takes the problem, and returns a pytree with the structure of the results.
        is_forward: whether the body only solves forwards, so that the types of its results are
            known without tracing its loops.
    """

    def __init__(
        self,
        name: str,
        body: Callable[[Problem, Operands], Any],
        results: Callable[[Problem], Any],
        is_forward: bool = False,
    ):
        self._body, self._results, self._is_forward = body, results, is_forward
        self.flat = core.Primitive(name)
        self.flat.multiple_results = True
        self.flat.def_impl(self.inline)
        self.flat.def_effectful_abstract_eval(self._abstract_eval)
        mlir.register_lowering(self.flat, partial(self._lower, on_cpu=False))
        mlir.register_lowering(self.flat, partial(self._lower, on_cpu=True), platform="cpu")
        ad.primitive_jvps[self.flat] = self._jvp

    def __call__(self, problem: Problem, operands: Operands) -> Any:
        leaves, structure = jax.tree.flatten(operands)
        results = self.flat.bind(*leaves, params=Params(problem, structure))
        return self.structure(problem).unflatten(results)

    def structure(self, problem: Problem) -> Any:
        """Returns the pytree structure of the results."""
        return jax.tree.structure(self._results(problem))

    def inline(self, *leaves: Any, params: Params) -> list[Any]:
        """Runs the body in place of the primitive."""

        def body(*leaves: Any) -> list[Any]:
            operands = params.structure.unflatten(leaves)
            return jax.tree.leaves(self._body(params.problem, operands))

        with full_precision():  # For custom derivative rules, which are traced only now.
            return reduce(jax.vmap, params.in_axes[::-1], body)(*leaves)

    def _trace(self, avals: Sequence[Any], params: Params, on_cpu: bool) -> core.ClosedJaxpr:
        """Traces the body, with a cache: tracing is slow, and both typing and lowering need it."""
        key = tuple(avals), on_cpu
        if key not in params.traces:
            # The solver's equations share one traceback, which is quicker to lower and compile.
            traceback = source_info_util.user_context(source_info_util.current().traceback)
            with cpu.target(on_cpu), jax.enable_x64(params.problem.x64), traceback:
                params.traces[key] = jax.make_jaxpr(partial(self.inline, params=params))(*avals)
        return params.traces[key]

    def _abstract_eval(self, *avals: Any, params: Params) -> tuple[Any, Any]:
        """Transformations ask for the types many times, but only the final call is lowered."""
        if self._is_forward and not effects_of(params.problem.functions):
            params = params.without_loops
        closed = self._trace(avals, params, cpu.is_target())
        return closed.out_avals, closed.effects

    def _lower(self, ctx: Any, *leaves: Any, params: Params, on_cpu: bool) -> Any:
        closed = self._trace(ctx.avals_in, params, on_cpu)
        fn = partial(jax.core.eval_jaxpr, closed.jaxpr, closed.consts)
        module = ctx.module_context
        # An exported program may later be sharded across devices, or run on another version of XLA.
        is_final = not module.lowering_parameters.for_export
        if on_cpu and is_final and getattr(module.axis_context, "num_devices", None) == 1:
            fn = partial(call_with_single_kernels, Graph.of(closed.jaxpr), *closed.consts)
        return mlir.lower_fun(fn, multiple_results=True)(ctx, *leaves)

    def _jvp(self, primals: Any, tangents: Any, *, params: Params) -> tuple[Any, Any]:
        primals, perturbed = list(primals), [not isinstance(x, ad.Zero) for x in tangents]
        results, dots = jax.jvp(
            lambda chosen: self.inline(*merge(chosen, primals), params=params),
            [only(perturbed, primals)],
            [only(perturbed, list(tangents))],
        )
        pairs = zip(results, dots, strict=True)
        return results, [
            zero_tangent(x) if dot.dtype == jax.float0 else _NO_REVERSE.attach(dot, is_tangent=True)
            for x, dot in pairs
        ]


def zero_tangent(x: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(x).to_tangent_aval())
