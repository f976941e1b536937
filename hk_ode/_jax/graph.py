"""A traced function as a list of equations that can be cut into pieces."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import jax
from jax.extend import core

from .shapes import known_or_large

Var = core.Var

# A rule maps an equation to a function that replaces it, or to `None`.
Rule = Callable[[core.JaxprEqn], Callable[..., list[Any]] | None]

_CALLING = "closed_call cond custom_jvp_call jit scan while"

# Holds `None` for a body that a rule leaves as it is, since the body would keep itself alive.
_rewritten_bodies: WeakKeyDictionary[Any, dict[Rule, Any]] = WeakKeyDictionary()


def variables(atoms: Iterable[Any]) -> list[Var]:
    """The atoms that are not literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def type_of(atom: Any) -> Any:
    """The shape and dtype of an atom."""
    return atom.aval


def types(atoms: Iterable[Any]) -> list[Any]:
    """The shapes and dtypes of atoms."""
    return [atom.aval for atom in atoms]


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function from arrays to a list of arrays, with nothing captured."""

    inputs: Sequence[Var]
    outputs: Sequence[Any]
    eqns: Sequence[core.JaxprEqn]
    debug_info: core.DebugInfo

    @classmethod
    def trace(cls, fn: Callable[..., Any], *args: Any) -> tuple["Graph", list[Any]]:
        """Returns a graph and the values that `fn` captured, which come first among its inputs."""
        graph, consts, _ = cls.trace_tree(fn, *args)
        return graph, consts

    @classmethod
    def trace_tree(cls, fn: Callable[..., Any], *args: Any) -> tuple["Graph", list[Any], Any]:
        """Like `trace`, but also returns the pytree structure of the outputs."""
        # JAX caches traces by function object, which would keep the first captured values for ever.
        closed, shapes = jax.make_jaxpr(lambda *args: fn(*args), return_shape=True)(*args)
        return cls.of(closed.jaxpr), list(closed.consts), jax.tree.structure(shapes)

    @classmethod
    def of(cls, jaxpr: core.Jaxpr) -> "Graph":
        debug_info = jaxpr.debug_info._replace(arg_names=None, result_paths=None)
        return cls([*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns, debug_info)

    @cached_property
    def jaxpr(self) -> core.Jaxpr:
        effects = {effect for eqn in self.eqns for effect in eqn.effects}
        return core.Jaxpr((), self.inputs, self.outputs, self.eqns, effects, self.debug_info)

    def __call__(self, *args: Any) -> list[Any]:
        return jax.core.eval_jaxpr(self.jaxpr, (), *args)

    def as_one_call(self) -> "Graph":
        """Returns the graph as one `jit` equation, which JAX transforms and lowers only once."""
        with jax.disable_jit(False):
            return Graph.trace(jax.jit(self.__call__), *types(self.inputs))[0]

    def cut(self, inputs: Sequence[Var], outputs: Sequence[Any], effects: bool = False) -> "Graph":
        """Returns the subgraph from `inputs` to `outputs`, keeping side effects if `effects`."""
        given = set(inputs)
        needed = set(variables(outputs)) - given
        eqns = []
        for eqn in reversed(self.eqns):
            if needed.intersection(eqn.outvars) or (effects and eqn.effects):
                eqns.append(eqn)
                needed.update(set(variables(eqn.invars)) - given)
        return Graph(inputs, outputs, eqns[::-1], self.debug_info)

    def downstream(self, sources: Iterable[Var], effects: bool = False) -> set[Var]:
        """Returns `sources` and all that depends on them or, with `effects`, on a side effect."""
        reached = set(sources)
        for eqn in self.eqns:
            if reached.intersection(variables(eqn.invars)) or (effects and eqn.effects):
                reached.update(eqn.outvars)
        return reached

    def largest_array(self, sources: Iterable[Var]) -> int:
        """The size of the largest array among `sources` and all that is computed from them."""
        return max(known_or_large(aval.size) for aval in types(self.downstream(sources)))

    def split(self, late: Sequence[Var]) -> tuple["Graph", "Graph"]:
        """Splits off the work that does not depend on the inputs `late`.

        The first graph takes the other inputs. The second takes the first's outputs, then `late`.
        """
        dependent = self.downstream(late, effects=True)
        early: dict[Var, None] = {}  # An ordered set: the first graph's outputs.
        producers = {var: eqn for eqn in self.eqns for var in eqn.outvars}

        def pass_on(atoms: Iterable[Any]) -> None:
            for var in variables(atoms):
                if var in dependent:
                    continue
                eqn = producers.get(var)
                if eqn and eqn.primitive is core.primitives.broadcast_in_dim_p:
                    # XLA fuses a broadcast into its consumer for free; storing it takes memory.
                    pass_on(eqn.invars)
                else:
                    early[var] = None

        for eqn in self.eqns:
            if eqn.effects or dependent.intersection(eqn.outvars):
                pass_on(eqn.invars)
        pass_on(self.outputs)
        before = self.cut([var for var in self.inputs if var not in dependent], list(early))
        return before, self.cut([*early, *late], self.outputs, effects=True)

    def rewritten(self, rule: Rule) -> "Graph":
        return replace(self, eqns=[rewritten(rule, eqn) for eqn in self.eqns])

    def call_inlined(self, *args: Any, rewrite: Callable[..., Any] = lambda *_: None) -> list[Any]:
        """Calls the graph with the bodies of nested `jit`s inlined.

        If `rewrite(eqn, operands)` returns results, they replace the results of that equation.
        """
        values = dict(zip(self.inputs, args, strict=True))

        def read(atoms: Iterable[Any]) -> list[Any]:
            return [values[atom] if isinstance(atom, Var) else atom.val for atom in atoms]

        for eqn in self.eqns:
            operands = read(eqn.invars)
            if eqn.primitive is core.primitives.jit_p:
                body = eqn.params["jaxpr"]
                results = Graph.of(body.jaxpr).call_inlined(
                    *body.consts, *operands, rewrite=rewrite
                )
            elif (results := rewrite(eqn, operands)) is None:
                used = list(dict.fromkeys(variables(eqn.invars)))
                results = Graph(used, eqn.outvars, [eqn], self.debug_info)(*read(used))
            values.update(zip(eqn.outvars, results, strict=True))
        return read(self.outputs)


def equations(graph: Graph) -> Iterator[core.JaxprEqn]:
    """Yields all equations, including those in the bodies of calls and loops."""
    for eqn in graph.eqns:
        yield eqn
        for body in core.jaxprs_in_params(eqn.params):
            yield from equations(Graph.of(body))


def rewritten(rule: Rule, eqn: core.JaxprEqn) -> core.JaxprEqn:
    """Applies `rule` to `eqn`, or else to the equations in its bodies, which it does not inline."""
    if fn := rule(eqn):
        with jax.disable_jit(False):
            (call,) = jax.make_jaxpr(jax.jit(fn))(*types(eqn.invars)).eqns
        return call.replace(invars=eqn.invars, outvars=eqn.outvars)

    def within(param: Any) -> Any:
        if type(param) is tuple:  # The branches of a `cond`.
            return tuple(map(within, param))
        return _rewritten_body(rule, param) if isinstance(param, core.ClosedJaxpr) else param

    if eqn.primitive.name not in _CALLING.split():
        return eqn
    params = {name: within(param) for name, param in eqn.params.items()}
    return eqn if params == eqn.params else eqn.replace(params=params)


def _rewritten_body(rule: Rule, body: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """A body that several equations share stays shared, so that JAX lowers it only once."""
    known = _rewritten_bodies.setdefault(body, {})
    if rule not in known:
        eqns = [rewritten(rule, eqn) for eqn in body.eqns]
        same = all(map(operator.is_, eqns, body.eqns))
        known[rule] = None if same else core.ClosedJaxpr(body.jaxpr.replace(eqns=eqns), body.consts)
    return known[rule] or body


def scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in params:  # JAX 0.10
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)
