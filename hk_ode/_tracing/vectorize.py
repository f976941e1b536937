"""Merges the equations that a function repeats for many leaves of the state.

`tree.map` over a thousand leaves traces a thousand copies of one computation, and XLA takes minutes
to compile them. Equations are *alike* if they apply the same operation to results of equations that
are alike. None of them can then depend on another, so they run as one `vmap` over stacked operands.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .._jax.graph import Graph, Var, equations, type_of, types, variables
from .cache import describe_operation, has_users_rule
from .inspection import is_inexact

MANY_LEAVES = 32
_MIN_GROUP_SIZE = 8
_MIN_SHARED_USES = 16  # A value that is used so often, as shared weights are, is never stacked.

# These can have an infinite or undefined derivative where their value is finite.
_SINGULAR = "pow", "sqrt", "cbrt", "log", "log1p", "atan2", "asin", "acos", "acosh"

_P = core.primitives
# JAX's own operations, except those whose behaviour `vmap` changes: it runs every branch of control
# flow, and generates different random bits.
_NOT_MAPPED = "cond", "while", "rng_", "random_"
_MAPPED = {
    p
    for p in (*vars(_P).values(), *vars(lax).values())
    if isinstance(p, core.Primitive) and not p.name.startswith(_NOT_MAPPED)
}


def vectorized(
    graph: Graph, captured: list[Any], may_widen: bool = True
) -> tuple[Graph, list[Any]]:
    """Returns an equivalent graph and its captured values, with each large group as one `vmap`.

    Merging can enlarge the graph's largest array, which limits how many lanes can take implicit
    steps. In that case the graph stays unmerged, unless `may_widen` is set.
    """
    if any(eqn.effects for eqn in graph.eqns):  # Side effects must keep their order.
        return graph, captured
    args = graph.inputs[len(captured) :]
    graph = _without_duplicates(graph.cut(graph.inputs, graph.outputs))
    groups = _groups(graph, args)

    def run(*given: Any) -> list[Any]:
        values = _Values(dict(zip(graph.inputs, (*captured, *given), strict=True)))
        for group in groups:
            if len(group) < _MIN_GROUP_SIZE:
                for eqn in group:
                    values.run(eqn, graph)
            else:
                values.run_together(group, graph)
        return list(map(values.read, graph.outputs))

    merged, consts = Graph.trace(run, *types(args))
    if may_widen or merged.largest_array(merged.inputs[len(consts) :]) <= graph.largest_array(args):
        return merged, consts
    return graph, captured


def _without_duplicates(graph: Graph) -> Graph:
    """Computes only once what the graph repeats on the same operands, such as a cast of weights."""
    firsts: dict[Hashable, core.JaxprEqn] = {}
    same: dict[Var, Var] = {}

    def read(atoms: Sequence[Any]) -> list[Any]:
        return [same.get(atom, atom) if isinstance(atom, Var) else atom for atom in atoms]

    for eqn in graph.eqns:
        eqn = eqn.replace(invars=read(eqn.invars))
        key = _operation(eqn, graph), *map(_identity, eqn.invars)
        same.update(zip(eqn.outvars, firsts.setdefault(key, eqn).outvars, strict=True))
    return Graph(graph.inputs, read(graph.outputs), list(firsts.values()), graph.debug_info)


def _groups(graph: Graph, args: Sequence[Var]) -> list[list[core.JaxprEqn]]:
    """Groups the equations that are alike, and returns the groups in topological order.

    A row without a derivative would get one of 0 from its group, and 0 times an infinite slope is
    NaN. So work on constants alone is not merged, and results that are differentiated stay apart
    from those that are not. Nor are the constants of a singular operation stacked, since only some
    of them may be differentiated.
    """
    groups: dict[Hashable, list[core.JaxprEqn]] = defaultdict(list)
    constant: list[list[core.JaxprEqn]] = []
    numbers: dict[Hashable, int] = {}
    origins: dict[Var, Hashable] = {var: var for var in args}  # All constants are alike.
    uses = Counter(var for eqn in graph.eqns for var in variables(eqn.invars))
    moving, differentiated = graph.downstream(args), _differentiated(graph)

    def origin(atom: Any) -> Hashable:
        if not isinstance(atom, Var):
            return None
        return atom if uses[atom] >= _MIN_SHARED_USES else origins.get(atom)

    for eqn in graph.eqns:
        if moving.isdisjoint(eqn.outvars):
            constant.append([eqn])
            continue
        if _is_leaf(eqn):
            key: Any = eqn.invars[0], type_of(eqn.outvars[0])
        else:
            operands: list[Any] = [(origin(atom), atom.aval) for atom in eqn.invars]
            if any(inner.primitive.name in _SINGULAR for inner in equations(_alone(eqn, graph))):
                operands += [var for var in variables(eqn.invars) if var not in moving]
            key = _operation(eqn, graph), differentiated.isdisjoint(eqn.outvars), *operands
        groups[key].append(eqn)
        number = numbers.setdefault(key, len(numbers))
        origins.update({var: (number, i) for i, var in enumerate(eqn.outvars)})
    return [*constant, *groups.values()]


def _alone(eqn: core.JaxprEqn, graph: Graph) -> Graph:
    return Graph(variables(eqn.invars), eqn.outvars, [eqn], graph.debug_info)


def _operation(eqn: core.JaxprEqn, graph: Graph) -> Hashable:
    """A key for what `eqn` does, which equals no other if the equation must stay by itself."""
    single = _alone(eqn, graph)
    is_mapped = all(inner.primitive in _MAPPED for inner in equations(single))
    return describe_operation(eqn) if is_mapped and not has_users_rule(single) else object()


def _differentiated(graph: Graph) -> set[Var]:
    """Returns the variables that the derivative of the outputs passes through."""
    reached = set(variables(graph.outputs))
    for eqn in reversed(graph.eqns):
        is_used = any(var in reached and is_inexact(var) for var in eqn.outvars)
        if is_used and eqn.primitive.name != "stop_gradient":
            reached.update(variables(eqn.invars))
    return reached


def _is_leaf(eqn: core.JaxprEqn) -> bool:
    """Whether `eqn` takes consecutive entries from a vector, as unpacking the state does."""
    if eqn.primitive is not _P.slice_p or eqn.params["strides"] not in (None, (1,)):
        return False
    (vector,) = eqn.invars
    return isinstance(vector, Var) and _is_vector(vector)


def _is_vector(var: Var) -> bool:
    return type_of(var).ndim == 1 and not jax.export.is_symbolic_dim(type_of(var).size)


class _Row(NamedTuple):
    stack: jax.Array
    number: int


class _Values:
    """The value of each variable, which may be a row of a group's result."""

    def __init__(self, inputs: dict[Var, Any]):
        self._arrays, self._rows = inputs, dict[Var, _Row]()
        self._unstacked: dict[int, Sequence[jax.Array]] = {}

    def read(self, atom: Any) -> Any:
        if not isinstance(atom, Var):
            return atom.val
        if atom in self._arrays:
            return self._arrays[atom]
        stack, number = self._rows[atom]
        if id(stack) not in self._unstacked:
            self._unstacked[id(stack)] = jnp.unstack(stack)
        return self._unstacked[id(stack)][number]

    def run(self, eqn: core.JaxprEqn, graph: Graph) -> None:
        is_join = eqn.primitive is _P.concatenate_p and _is_vector(eqn.outvars[0])
        if is_join and any(var in self._rows for var in variables(eqn.invars)):
            results = [self._joined(eqn.invars)]
        else:
            results = _apply(eqn, graph, *map(self.read, eqn.invars))
        self._arrays.update(zip(eqn.outvars, results, strict=True))

    def run_together(self, group: list[core.JaxprEqn], graph: Graph) -> None:
        first = group[0]
        if _is_leaf(first):
            starts = np.array([eqn.params["start_indices"] for eqn in group])
            entries = starts + np.arange(type_of(first.outvars[0]).size)
            stacks = [_take(self.read(first.invars[0]), entries.ravel()).reshape(entries.shape)]
        else:
            columns = list(zip(*(eqn.invars for eqn in group), strict=True))
            axes = [0 if len(set(map(_identity, atoms))) > 1 else None for atoms in columns]
            operands = [
                self.read(atoms[0]) if axis is None else self._stacked(atoms)
                for atoms, axis in zip(columns, axes, strict=True)
            ]
            stacks = jax.vmap(lambda *operands: _apply(first, graph, *operands), axes)(*operands)
        for number, eqn in enumerate(group):
            pairs = zip(eqn.outvars, stacks, strict=True)
            self._rows.update({var: _Row(stack, number) for var, stack in pairs})

    def _stacked(self, atoms: Sequence[Any]) -> Any:
        """Stacks one operand across a group. If any is a row, all are rows of the same stack."""
        if not variables(atoms):
            return np.array([atom.val for atom in atoms], type_of(atoms[0]).dtype)
        if variables(atoms)[0] not in self._rows:
            return jnp.stack(list(map(self.read, atoms)))
        rows = [self._rows[atom] for atom in atoms]
        return _take(rows[0].stack, np.array([row.number for row in rows]))

    def _joined(self, atoms: Sequence[Any]) -> jax.Array:
        """Concatenates vectors by indexing into the concatenation of the stacks that hold them."""
        sources, offsets, entries, end = [], {}, [], 0
        for atom in atoms:
            is_row = isinstance(atom, Var) and atom in self._rows
            source, number = self._rows[atom] if is_row else (self.read(atom), 0)
            if id(source) not in offsets:
                offsets[id(source)], end = end, end + source.size
                sources.append(source)
            size = type_of(atom).size
            entries.append(offsets[id(source)] + number * size + np.arange(size))
        return _take(jnp.concatenate([x.ravel() for x in sources]), np.concatenate(entries))


def _apply(eqn: core.JaxprEqn, graph: Graph, *operands: Any) -> list[Any]:
    inputs: list[Any] = [Var(aval) for aval in types(eqn.invars)]
    return Graph(inputs, eqn.outvars, [eqn.replace(invars=inputs)], graph.debug_info)(*operands)


def _identity(atom: Any) -> Hashable:
    return atom if isinstance(atom, Var) else (atom.aval, np.asarray(atom.val).tobytes())


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    """Returns `x[rows]`, as a slice if the rows are consecutive."""
    if len(rows) and (np.diff(rows) == 1).all():
        return x[int(rows[0]) : int(rows[-1]) + 1]
    return jnp.asarray(x).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
