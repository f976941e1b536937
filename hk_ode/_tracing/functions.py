"""The pure functions of a solve: the vector field, and any others that its loop calls.

The values that a function captured, Haiku parameters among them, are its constants. Work that
depends on constants alone, such as drawing noise or projecting a context, is done once before the
loop. Its results are the function's invariants.
"""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._jax.graph import Graph, Var, types, variables
from .._jax.precision import widest
from .._jax.trees import Mask, merge, only, present

Arrays = tuple[Any, ...]


class Function(NamedTuple):
    graph: Graph  # (*consts, *args) -> results
    before_loop: Graph  # consts -> invariants
    in_loop: Graph  # (*invariants, *args) -> results

    @property
    def args(self) -> Sequence[Var]:
        return self.graph.inputs[len(self.before_loop.inputs) :]


class Functions(Mapping[str, Function]):
    """Named functions, which share one tuple of constants and one tuple of invariants.

    This lets `vmap`, gradients and the cache treat every function as they treat "field".
    """

    def __init__(self, functions: Mapping[str, Function]):
        self._functions = dict(functions)

    @classmethod
    def of(cls, **traced: tuple[Graph, Sequence[Any]]) -> tuple["Functions", Arrays]:
        """Builds functions from graphs and captured values, and returns the used values too."""
        functions, consts = {}, []
        for name, (graph, captured) in traced.items():
            graph = graph.cut(graph.inputs, graph.outputs, effects=True)
            read = {var for eqn in graph.eqns for var in variables(eqn.invars)}
            read.update(variables(graph.outputs))
            used = [var in read for var in graph.inputs[: len(captured)]]
            args = graph.inputs[len(captured) :]
            graph = graph.cut([*compress(graph.inputs, used), *args], graph.outputs, effects=True)
            functions[name] = Function(graph, *graph.split(args))
            consts += list(compress(captured, used))
        return cls(functions), tuple(consts)

    def __getitem__(self, name: str) -> Function:
        return self._functions[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._functions)

    def __len__(self) -> int:
        return len(self._functions)

    __eq__, __hash__ = object.__eq__, object.__hash__  # JAX hashes static arguments.

    def renamed(self, names: Mapping[str, str], consts: Arrays) -> tuple["Functions", Arrays]:
        """Selects functions and their `consts`. `names` maps each new name to an existing name."""
        own = dict(zip(self, (part for _, part in self._split_consts(consts)), strict=True))
        chosen = Functions({new: self[old] for new, old in names.items()})
        return chosen, tuple(x for old in names.values() for x in own[old])

    def precompute(self, consts: Arrays) -> Arrays:
        """The invariants of all functions."""
        return tuple(x for graph, own in self._split_consts(consts) for x in graph(*own))

    def call(self, name: str, invariants: Arrays, *args: jax.Array) -> jax.Array:
        """Calls the function `name` and returns its single result."""
        (result,) = self[name].in_loop(*self.own_invariants(name, invariants), *args)
        return result

    def own_invariants(self, name: str, invariants: Arrays) -> Arrays:
        remaining = iter(invariants)
        own = {n: tuple(islice(remaining, len(f.before_loop.outputs))) for n, f in self.items()}
        return own[name]

    def field(self, invariants: Arrays, y: jax.Array, t: jax.Array) -> jax.Array:
        return self.call("field", invariants, y, t)

    def depending_on(self, consts: Mask) -> Mask:
        """Which invariants depend on the chosen constants."""
        flags: list[bool] = []
        for graph, chosen in self._split_consts(consts):
            reached = graph.downstream(compress(graph.inputs, chosen))
            flags += [var in reached for var in graph.outputs]
        return tuple(flags)

    def perturbed_by(self, consts: Mask) -> Mask:
        """Which invariants have a derivative with respect to the chosen constants."""
        avals = [aval for f in self.values() for aval in types(f.before_loop.outputs)]
        return tuple(
            depends and jnp.issubdtype(aval.dtype, jnp.inexact)
            for depends, aval in zip(self.depending_on(consts), avals, strict=True)
        )

    def reads_time(self, name: str) -> bool:
        graph, (_y, t) = self[name].in_loop, self[name].args
        return not graph.downstream([t]).isdisjoint(variables(graph.outputs))

    @property
    def largest_array(self) -> int:
        """The size of the largest array that the field computes from the state."""
        graph, (y, _t) = self["field"].in_loop, self["field"].args
        return graph.largest_array([y])

    def _split_consts(self, consts: Arrays) -> Iterator[tuple[Graph, Arrays]]:
        """Yields each function's `before_loop` graph with its own part of `consts`."""
        remaining = iter(consts)
        for function in self.values():
            yield function.before_loop, tuple(islice(remaining, len(function.before_loop.inputs)))


class DifferentiatedInvariants:
    """The invariants of a solve, with the VJP that maps their cotangents to those of constants.

    Attributes:
        values: all invariants.
        perturbed: the invariants, with `None` for each that depends on no perturbed constant.
    """

    def __init__(
        self,
        functions: Functions,
        precompute: Callable[[Arrays], Arrays],
        consts: Arrays,
        perturbed: Mask,
    ):
        def run(chosen: Arrays) -> tuple[Arrays, Arrays]:
            values = precompute(merge(chosen, consts))
            return only(functions.perturbed_by(perturbed), values), values

        self.perturbed, self._vjp, self.values = jax.vjp(run, only(perturbed, consts), has_aux=True)

    def at(self, values: Arrays) -> "DifferentiatedInvariants":
        """Returns a copy with the `values` of other lanes. Do not call `pull_back` on the copy."""
        other = copy.copy(self)
        other.values, other.perturbed = values, only(present(self.perturbed, values), values)
        return other

    def zero_cotangents(self) -> Arrays:
        """Accumulators like `perturbed`, in float32 or better, since they sum many small terms."""
        return jax.tree.map(lambda x: jnp.zeros_like(x, widest(x.dtype)), self.perturbed)

    def pull_back(self, cotangents: Arrays) -> Arrays:
        """The cotangent of each constant, or `None` for one that is not perturbed."""
        rounded = jax.tree.map(lambda bar, x: bar.astype(x.dtype), cotangents, self.perturbed)
        (consts_bar,) = self._vjp(rounded)
        return consts_bar
