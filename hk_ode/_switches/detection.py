"""Finds the switches of a traced field, and says why if one of them cannot be located."""

import dataclasses
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend import source_info_util

from .._jax.graph import Graph, Var, equations, type_of, variables
from .._tracing.inspection import NO_FORWARD_MODE, is_inexact
from .continuity import is_kink, operand_axes
from .entries import reached, zeros
from .inlining import (
    COMPARISONS,
    ROUNDINGS,
    Eqn,
    FlatGraph,
    bodies,
    identity,
    is_opaque_search,
    is_real,
    is_zero,
)

# Each crossing costs a step, and each level an entry of the state.
MAX_SEARCHED, MAX_TIMED = 1024, 16384

_MAY_HIDE_A_JUMP = ("abs", "atan2", "eq", "ne", "rem", "bitcast_convert_type")
_BY_RANK = ("argmax", "argmin", "top_k", "approx_top_k", "sort")
_POOLING_DERIVATIVES = ("select_and_gather_add", "select_and_scatter_add")
_LINEAR = {
    *("add", "add_any", "sub", "neg", "reduce_sum", "cumsum", "real", "imag", "copy", "pvary"),
    *("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "convert_element_type"),
    *("slice", "dynamic_slice", "gather", "split", "unstack", "concatenate", "stack", "select_n"),
}


@dataclasses.dataclass(eq=False)
class Switch:
    """Equations that jump together, at the same values of one argument.

    Attributes:
        kind: "sign" for comparisons, whose argument is the difference of their operands; otherwise
            "floor", "ceil", "round" or "trunc".
        members: maps the result of each equation to 1, or to -1 if its operands are swapped.
        shape: the shape of the levels. It is `()` if all entries of the argument are copies of one
            value.
        is_linear: whether the argument is linear in the state and the time while the levels are
            fixed.
        is_timed: whether the argument is linear and depends only on the time. Its crossings are
            then known in advance.
        is_kink: whether the field is continuous across the switch. A kink never causes a derivative
            to be rejected.
        is_nested: whether the argument depends on the level of another switch.
    """

    kind: str
    first: Eqn
    members: dict[Var, int]
    shape: tuple[int, ...] = ()
    is_linear: bool = False
    is_timed: bool = False
    is_kink: bool = False
    is_nested: bool = False

    @property
    def size(self) -> int:
        return type_of(self.first.outvars[0]).size if self.shape else 1


class Findings(NamedTuple):
    graph: Graph  # (*consts, y, time) -> dy, with every switch as a top-level equation.
    consts: list[Any]
    switches: list[Switch]  # The switches that can be located, in the order of the graph.
    may_slide: bool  # Whether a level can affect the rate of change of a searched argument.
    has_forward_mode: bool  # Whether the whole field has a forward-mode derivative.
    obstacle: str | None  # The source line of a switch that cannot be located, and the reason.


def place_of(eqn: Eqn) -> str:
    return source_info_util.summarize(eqn.source_info) or "a line that JAX did not record"


def find_switches(graph: Graph, consts: Sequence[Any]) -> Findings | None:
    """Analyses the switches in `graph(*consts, y, time)`. Returns `None` if it has none."""
    y, time = graph.inputs[-2:]
    if not (_may_jump(graph) or any(time in variables(eqn.invars) for eqn in graph.eqns)):
        return None
    flatten = partial(FlatGraph, graph, [y, time], time, _hides_switch)
    flat = flatten()
    if flat.reads_angle():
        flatten = partial(flatten, angles=True)
        flat = flatten()
    found = _find(flat, graph, consts)
    if found and found.obstacle:
        return found
    switches = found.switches if found else []
    if found and not all(s.is_kink or s.is_timed for s in switches):
        # A kink can start moving a state that rests on a switch. The time of that crossing has a
        # derivative only if a step starts at the kink, so kinks are located too. But a state may
        # slide along a kink that depends on the state, and such a kink cannot be located.
        flat = flatten(kinks="timed" if found.may_slide else "all")
    elif flat.may_ramp():
        # Steps can pass over a steep ramp, and the gradient with respect to its time would be 0.
        flat = flatten(kinks="timed")
    else:
        return found
    more = _find(flat, graph, consts)
    has_more = more and not more.obstacle and len(more.switches) > len(switches)
    return more if has_more else found


def _find(flat: FlatGraph, graph: Graph, consts: Sequence[Any]) -> Findings | None:
    y, time = graph.inputs[-2:]
    switches, obstacles = _classify(flat)
    if not switches and not obstacles:
        return None
    whole = Graph([*flat.consts, *graph.inputs], flat.outputs, flat.eqns, graph.debug_info)
    whole = whole.cut(whole.inputs, whole.outputs, effects=True)
    consts = [*flat.consts.values(), *consts]
    if not all(isinstance(type_of(var).size, int) for eqn in whole.eqns for var in eqn.outvars):
        jumps = [switch.first for switch in switches if not switch.is_kink]
        obstacles += [f"at {place_of(eqn)}, in a state of symbolic size" for eqn in jumps]
        return Findings(whole, consts, [], False, False, obstacles[0]) if obstacles else None
    # A discrete mode stored in the state has derivative 0, and changes only through updates.
    moving = reached(whole, {y: ~zeros(whole), time: True})
    switches = [s for s in switches if not moving.keys().isdisjoint(variables(s.first.invars))]
    reverse_only = [eqn for eqn in whole.eqns if _lacks_forward_mode(flat, eqn)]
    located = _locatable(whole, switches, reverse_only, obstacles)
    if not located and not obstacles:
        return None
    obstacle = obstacles[0] if obstacles else None
    return Findings(whole, consts, located, _may_slide(whole, located), not reverse_only, obstacle)


def _may_slide(graph: Graph, switches: list[Switch]) -> bool:
    searched = [switch for switch in switches if not (switch.is_timed or switch.is_kink)]
    switched = reached(graph, {var: True for switch in searched for var in switch.members})
    (slope,) = graph.outputs
    if not isinstance(slope, Var) or slope not in switched:
        return False
    driven = reached(graph, {graph.inputs[-2]: switched[slope]})
    return any(var in driven for switch in searched for var in variables(switch.first.invars))


def _kind(eqn: Eqn) -> str | None:
    """Returns the kind of switch that `eqn` would be if its operands vary and its jump matters."""
    name = eqn.primitive.name
    if not (eqn.invars and is_real(eqn.invars[0])):
        return None
    if name == "convert_element_type":
        return "trunc" if jnp.issubdtype(eqn.params["new_dtype"], jnp.integer) else None
    return "sign" if name in (*COMPARISONS, "sign") else name if name in ROUNDINGS else None


def _may_jump(graph: Graph) -> bool:
    """A cheap, conservative test that lets most fields skip the full analysis."""
    names = (*_MAY_HIDE_A_JUMP, *_BY_RANK, *_POOLING_DERIVATIVES)
    return any(
        _kind(eqn)
        or is_opaque_search(eqn)
        or eqn.primitive.name in names
        or any(map(_may_jump, bodies(eqn)))
        for eqn in graph.eqns
    )


def _hides_switch(body: Graph, sources: list[Var]) -> bool:
    if not _may_jump(body):
        return False
    flat = FlatGraph(body, sources, None, _hides_switch)
    return flat.reads_angle() or any(_classify(flat))


def _classify(flat: FlatGraph) -> tuple[list[Switch], list[str]]:
    """Returns the switches, and a description of each discontinuity that has no levels."""
    # Skip values that reach the result only through `stop_gradient`, as the user intended.
    used, eqns = set(variables(flat.outputs)), []
    for eqn in reversed(flat.eqns):
        if used.intersection(eqn.outvars) and eqn.primitive.name != "stop_gradient":
            used.update(variables(eqn.invars))
            eqns.append(eqn)
    eqns.reverse()

    groups: dict[Hashable, Switch] = {}
    jumping, obstacles = set(), []
    for i, eqn in enumerate(eqns):
        if not any(map(flat.moves, eqn.invars)):
            continue
        if kind := _kind(eqn):
            key, orientation = _operands(flat, eqn), 1
            if kind != "sign":
                key = eqn.primitive, *eqn.params.items(), key
            elif key[::-1] in groups:
                key, orientation = key[::-1], -1
            switch = groups.setdefault(key, Switch(kind, eqn, {}))
            switch.members[eqn.outvars[0]] = orientation
            if kind != "sign" or switch in jumping or not is_kink(flat, eqn, eqns[i + 1 :]):
                jumping.add(switch)
        elif _picks_by_rank(flat, eqn, used):
            obstacles.append(f"at {place_of(eqn)}, where it picks entries by their rank")
        elif any(eqn is closed for closed in flat.closed):
            obstacles.append(f"inside the {eqn.primitive.name} at {place_of(eqn)}")
    for switch in groups.values():
        switch.is_kink = switch not in jumping
    return [s for s in groups.values() if not s.is_kink or flat.locates_kink(s.first)], obstacles


def _operands(flat: FlatGraph, eqn: Eqn) -> tuple[Hashable, ...]:
    """Returns a key for the operands, equal for `sign(a - b)`, `a - b > 0` and `a > b`."""
    a, *others = eqn.invars
    if all(map(is_zero, others)):
        difference = flat.producer(a, "sub") if _kind(eqn) == "sign" else None
        return tuple(map(identity, difference.invars)) if difference else (identity(a), 0)
    return tuple(map(identity, eqn.invars))


def _picks_by_rank(flat: FlatGraph, eqn: Eqn, used: set[Var]) -> bool:
    name = eqn.primitive.name
    if name in _BY_RANK:  # The sorted values themselves are continuous.
        return any(var in used and (i or not is_inexact(var)) for i, var in enumerate(eqn.outvars))
    if name == "eq" and all(map(flat.moves, eqn.invars)):  # As in the derivative of `x.max()`.
        for atom in eqn.invars:
            while spread := flat.producer(atom, "broadcast_in_dim", "reshape"):
                atom = spread.invars[0]
            if flat.producer(atom, "reduce_max", "reduce_min"):
                return True
    return name in _POOLING_DERIVATIVES


def _lacks_forward_mode(flat: FlatGraph, eqn: Eqn) -> bool:
    inner = equations(Graph([], [], [eqn], None))  # type: ignore[arg-type]
    return any(map(flat.moves, eqn.invars)) and any(
        e.primitive.name in NO_FORWARD_MODE for e in inner
    )


def _locatable(
    graph: Graph, switches: Iterable[Switch], reverse_only: list[Eqn], obstacles: list[str]
) -> list[Switch]:
    """Returns the `switches` that can be located, with attributes set. Others go to `obstacles`."""
    y, time = graph.inputs[-2:]
    of_result = {var: switch for switch in switches for var in switch.members}
    # With the levels fixed, track each value's polynomial degree (2 stands for anything nonlinear)
    # and what it depends on.
    degrees: dict[Var, int] = {y: 1, time: 1}
    of_state, of_levels, of_reverse_only, varied = {y}, set[Var](), set[Var](), set[Var]()
    varied.update(var for var in graph.inputs if type_of(var).size > 1)
    located: list[Switch] = []
    room = {False: MAX_SEARCHED, True: MAX_TIMED}
    for eqn in graph.eqns:
        operands = variables(eqn.invars)
        own = [degrees.get(atom, 0) if isinstance(atom, Var) else 0 for atom in eqn.invars]
        if not varied.isdisjoint(operands) or operand_axes(eqn) is None:
            varied.update(var for var in eqn.outvars if type_of(var).size > 1)
        switch = of_result.get(eqn.outvars[0]) if eqn.outvars else None
        if switch and eqn.outvars[0] is switch.first.outvars[0]:
            switch.shape = type_of(eqn.outvars[0]).shape if eqn.outvars[0] in varied else ()
            switch.is_linear, switch.is_nested = max(own) <= 1, not of_levels.isdisjoint(operands)
            switch.is_timed = switch.is_linear and of_state.isdisjoint(operands)
            causes = [] if switch.is_kink else obstacles
            if not of_reverse_only.isdisjoint(operands):
                causes.append(f"at {place_of(eqn)}, on a value with no forward-mode derivative")
            elif switch.size > room[switch.is_timed]:
                limit = MAX_TIMED if switch.is_timed else MAX_SEARCHED
                causes.append(f"in more than {limit} entries, some at {place_of(eqn)}")
            elif switch.size:
                room[switch.is_timed] -= switch.size
                located.append(switch)
        if switch in located:
            of_levels.update(eqn.outvars)
            continue
        degrees.update(dict.fromkeys(eqn.outvars, _degree(eqn, own)))
        for found in of_state, of_levels, of_reverse_only:
            if not found.isdisjoint(operands):
                found.update(eqn.outvars)
        if any(eqn.outvars == other.outvars for other in reverse_only):
            of_reverse_only.update(eqn.outvars)
    return located


def _degree(eqn: Eqn, operands: list[int]) -> int:
    name = eqn.primitive.name
    if not any(operands):
        return 0
    if not all(map(is_inexact, eqn.outvars)):
        return 2
    if name in ("mul", "dot_general"):
        return min(sum(operands), 2)
    return max(operands) if name in _LINEAR or (name == "div" and not operands[1]) else 2
