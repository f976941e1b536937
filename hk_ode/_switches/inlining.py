"""Flattens a field into one list of equations, in which each value is computed once.

Calls are inlined, as are branches and short loops that contain a switch. Duplicate equations are
removed, so that both `y[0]` in `where(y[0] > 0, y[0], 0)` become the same variable.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .._jax.graph import Graph, Var, equations, scan_counts, types, variables
from .._tracing.inspection import LAYERS, is_in_jax, is_inexact

Eqn = core.JaxprEqn

COMPARISONS = ("lt", "le", "gt", "ge", "lt_to", "le_to")
ROUNDINGS = ("floor", "ceil", "round")

_CALLS = {"jit": "jaxpr", "remat2": "jaxpr", "closed_call": "call_jaxpr"}
_RULES = ("custom_jvp_call", "custom_vjp_call", "custom_linear_solve")
_MAX_UNROLLED = 2048  # The maximum number of equations that one loop may be unrolled into.

# JAX builds these from several operations that jump together. These forms have only one.
_SIMPLER_FORMS: dict[str, Callable[..., Any]] = {
    "remainder": lambda x, p: x - p * jnp.floor(x / p),
    "floor_divide": lambda x, p: jnp.floor(x / p),
    "divmod": lambda x, p: (jnp.floor(x / p), x - p * jnp.floor(x / p)),
    "signbit": lambda x: x < 0,
}


# A kink with a flat side can hide a pulse in its forcing from error control. These forms expose the
# kink as a comparison, which can be located.
_AS_COMPARISON: dict[str, Callable[..., Any]] = {
    "max": lambda a, b: jnp.where((a > b) | (a != a), a, b),
    "min": lambda a, b: jnp.where((a < b) | (a != a), a, b),
    "clamp": lambda low, x, high: jnp.minimum(jnp.maximum(x, low), high),
    "relu": lambda x: jnp.where(x <= 0, 0, x),
    "relu6": lambda x: jnp.where(x <= 0, 0, jnp.where(x >= 6, 6, x)),
}
_NOT_MONOTONIC = ("sin", "cos", "abs", "square", "integer_pow", "jit")  # "jit" is for `interp`.
_KEEP_TURNS = ("add", "sub", "neg", "broadcast_in_dim", "reshape", "squeeze", "slice", "transpose")


def is_real(atom: Any) -> bool:
    return jnp.issubdtype(atom.aval.dtype, jnp.floating)


def is_zero(atom: Any) -> bool:
    return not isinstance(atom, Var) and not np.any(atom.val)


def identity(atom: Any) -> Hashable:
    """Returns a key that is equal only for atoms that are certain to have the same value."""
    if isinstance(atom, Var):
        return atom
    return atom.aval.dtype, atom.aval.shape, np.asarray(atom.val).tobytes()


def bodies(eqn: Eqn) -> list[Graph]:
    """Returns the graphs that `eqn` calls and that may contain a switch.

    There are none if `eqn` has its own derivative rule, which is trusted to handle them.
    """
    if eqn.primitive.name in _RULES or _is_continuous_in_jax(eqn):
        return []
    # Skip the condition: a convergence test affects only the accuracy.
    if eqn.primitive.name == "while":
        return [Graph.of(eqn.params["body_jaxpr"].jaxpr)]
    return list(map(Graph.of, core.jaxprs_in_params(eqn.params)))


def is_opaque_search(eqn: Eqn) -> bool:
    """Newer versions of JAX trace `searchsorted` as one equation, which hides its comparisons."""
    return type(eqn.params.get("_prim")).__name__ == "SearchSorted"


def _file_in_jax(eqn: Eqn) -> Path | None:
    """Returns the file that defines the function that `eqn` calls, if it is part of JAX."""
    if eqn.primitive.name != "jit":
        return None
    body = eqn.params["jaxpr"].jaxpr
    return Path(body.debug_info.func_filename) if is_in_jax(body) else None


def _rule_in_jax(eqn: Eqn) -> str | None:
    """Returns the name of JAX's function that `eqn` is, unless a user's rule wraps it."""
    body = eqn.params["call_jaxpr"].jaxpr
    names = [inner.primitive.name for inner in equations(Graph.of(body))]
    return body.debug_info.func_name if is_in_jax(body) and "custom_jvp_call" not in names else None


def _is_continuous_in_jax(eqn: Eqn) -> bool:
    """Whether `eqn` calls a JAX function that compares but is continuous.

    Examples are linear algebra, the special functions and `interp`.
    """
    file = _file_in_jax(eqn)
    if file is None:
        return False
    plain_interp = eqn.params["name"] == "_interp" and len(eqn.invars) + len(eqn.outvars) == 4
    is_norm = "norm" in eqn.params["name"]  # The derivative of some norms is discontinuous.
    # It clips a variance only to guard against rounding.
    is_guard = eqn.params["name"] == "standardize"
    return plain_interp or is_guard or (file.name in ("linalg.py", "special.py") and not is_norm)


class FlatGraph:
    """`graph` with its calls inlined.

    Args:
        sources: the inputs that change during a solve.
        time: the source that is the time, if known.
        hides_switch: returns whether a body contains a switch, given the body's inputs that change.
        kinks: the kinks to locate besides forced ones: "timed" for those that depend only on the
            time, or "all".
        angles: whether to expose the discontinuity of `arctan2` as a switch.

    Attributes:
        consts: the values that the inlined bodies captured.
        moving: the values that change continuously with `sources`.
        definitions: maps the result of a function with a custom derivative rule to the same value
            as computed by its inlined body. Nothing else reads those equations.
        closed: the equations that contain a switch but could not be inlined.
    """

    def __init__(
        self,
        graph: Graph,
        sources: Iterable[Var],
        time: Var | None,
        hides_switch: Callable[[Graph, list[Var]], bool],
        kinks: Literal["forced", "timed", "all"] = "forced",
        angles: bool = False,
    ):
        self.eqns: list[Eqn] = []
        self.consts: dict[Var, Any] = {}
        self.producers: dict[Var, Eqn] = {}
        self.definitions: dict[Var, Any] = {}
        self.closed: list[Eqn] = []
        self.moving, self._hides_switch = set(sources), hides_switch
        self._dependent = set(self.moving)  # Also includes piecewise-constant values.
        self._of_state, self._of_layer = self.moving - {time}, set[Var]()
        self._forced: set[Var] = set()
        self._kinks, self._angles = kinks, angles
        self._extrema: dict[Hashable, Eqn] = {}  # The `max` or `min` that computes each value.
        self._computed: dict[Hashable, Sequence[Var]] = {}
        self.outputs = self._splice(graph, [], graph.inputs, None)

    def moves(self, atom: Any) -> bool:
        return isinstance(atom, Var) and atom in self.moving

    def reads_state(self, eqn: Eqn) -> bool:
        return not self._of_state.isdisjoint(variables(eqn.invars))

    def locates_kink(self, eqn: Eqn) -> bool:
        """Whether to locate a kink at `eqn`. A kink after a neural network layer is never located.

        Otherwise a *forced* kink, which reads a non-monotonic function of the time, is always
        located.
        """
        operands = variables(eqn.invars)
        is_timed = self._kinks == "timed" and not self.reads_state(eqn)
        is_wanted = is_timed or self._kinks == "all" or not self._forced.isdisjoint(operands)
        return is_wanted and self._of_layer.isdisjoint(operands)

    def may_ramp(self) -> bool:
        """Whether two kinks depend on the time alone, so that a ramp may lie between them."""
        others = self._of_state | self._of_layer
        kinks = [
            eqn
            for eqn in self.eqns
            if eqn.primitive.name in (*_AS_COMPARISON, *COMPARISONS)
            and any(map(self.moves, eqn.invars))
            and others.isdisjoint(variables(eqn.invars))
        ]
        return len(kinks) > 1 or any(eqn.primitive.name == "clamp" for eqn in kinks)

    def reads_angle(self) -> bool:
        """Whether the jump of an `arctan2` by 2π can affect the results."""
        turning: set[Var] = set()
        for eqn in self.eqns:
            name = eqn.primitive.name
            literals = [atom.val for atom in eqn.invars if not isinstance(atom, Var)]
            if not turning.isdisjoint(variables(eqn.invars)) and name not in ("sin", "cos"):
                is_multiple = (
                    name == "mul" and literals and np.all(literals[0] == np.round(literals[0]))
                )
                if not (is_multiple or name in _KEEP_TURNS):
                    return True
                turning.update(eqn.outvars)
            elif name == "atan2" and any(map(self.moves, eqn.invars)):
                x = eqn.invars[1]
                never_negative = self.producer(x, "sqrt", "abs", "exp") or (
                    not isinstance(x, Var) and np.all(x.val >= 0)
                )
                turning.update(() if never_negative else eqn.outvars)
        return not turning.isdisjoint(variables(self.outputs))

    def producer(self, atom: Any, *names: str) -> Eqn | None:
        """The equation that computes `atom`, if its primitive has one of these names."""
        eqn = self.producers.get(atom) if isinstance(atom, Var) else None
        return eqn if eqn and eqn.primitive.name in names else None

    def _splice(self, graph: Graph, consts: Sequence[Any], args: Sequence[Any], place: Any) -> list:
        """Inlines the equations of `graph`, with `place`, if given, as their source location."""
        captured = [Var(var.aval) for var in graph.inputs[: len(consts)]]
        self.consts.update(zip(captured, consts, strict=True))
        atoms = dict(zip(graph.inputs, [*captured, *args], strict=True))

        def read(operands: Iterable[Any]) -> list[Any]:
            return [atoms[atom] if isinstance(atom, Var) else atom for atom in operands]

        for eqn in graph.eqns:
            own = eqn.replace(invars=read(eqn.invars), source_info=place or eqn.source_info)
            results = self._add(own, place)
            if eqn.primitive.name in ("max", "min"):
                self._extrema[identity(results[0])] = own
            atoms.update(zip(eqn.outvars, results, strict=True))
        return read(graph.outputs)

    def _add(self, eqn: Eqn, place: Any) -> Sequence[Any]:
        name, operands = eqn.primitive.name, eqn.invars
        if self._dependent.isdisjoint(variables(operands)):
            return self._append(eqn)
        if simpler := self._simpler_form(eqn):
            fn, own = simpler
            return self._splice(*Graph.trace(fn, *types(own)), own, eqn.source_info)
        if name in _CALLS and bodies(eqn):
            body = eqn.params[_CALLS[name]]
            # JAX caches the traces of its functions, so their source locations name an earlier
            # caller.
            place = eqn.source_info if _file_in_jax(eqn) else place
            return self._splice(bodies(eqn)[0], getattr(body, "consts", ()), operands, place)

        hides = any(self._hides_switch(body, self._moving_in(eqn, body)) for body in bodies(eqn))
        if flattened := self._without_control_flow(eqn, hides):
            return self._splice(
                *Graph.trace(flattened, *types(operands)), operands, eqn.source_info
            )
        results = self._append(eqn)
        if hides:
            self.closed.append(self.producers[results[0]] if results else eqn)
        if name == "custom_jvp_call" and not eqn.effects:
            body = eqn.params["call_jaxpr"]
            values = self._splice(Graph.of(body.jaxpr), body.consts, operands, place)
            self.definitions.update(zip(results, values, strict=True))
        return results

    def _append(self, eqn: Eqn) -> Sequence[Var]:
        results = [Var(var.aval) for var in eqn.outvars]
        if not eqn.effects:
            with contextlib.suppress(TypeError):  # Some parameters cannot be hashed.
                key = eqn.primitive, *eqn.params.items(), *map(identity, eqn.invars)
                if (known := self._computed.setdefault(key, results)) is not results:
                    return known
        eqn = eqn.replace(outvars=results)
        self.eqns.append(eqn)
        self.producers.update(dict.fromkeys(results, eqn))
        if not self._dependent.isdisjoint(variables(eqn.invars)):
            self._dependent.update(results)
        name = eqn.primitive.name
        stops = name in (*ROUNDINGS, "stop_gradient") or (name == "sign" and is_real(results[0]))
        if any(map(self.moves, eqn.invars)) and not stops:
            self.moving.update(filter(is_inexact, results))
        self._follow_forcing(eqn)
        return results

    def _follow_forcing(self, eqn: Eqn) -> None:
        name, moving = eqn.primitive.name, list(filter(self.moves, eqn.invars))
        for found in self._of_state, self._of_layer, self._forced:
            if not found.isdisjoint(moving):
                found.update(eqn.outvars)
        turns = name in _NOT_MONOTONIC or (name == "mul" and len(moving) == 2)
        if moving and turns and self._of_state.isdisjoint(moving):
            self._forced.update(eqn.outvars)
        if moving and name in LAYERS:
            self._of_layer.update(eqn.outvars)

    def _simpler_form(self, eqn: Eqn) -> tuple[Callable[..., Any], Sequence[Any]] | None:
        """Returns a function and operands that are equivalent to `eqn` and expose its switch."""
        name, operands = eqn.primitive.name, eqn.invars
        if not any(self.moves(atom) and is_real(atom) for atom in operands):
            return None
        if name == "custom_jvp_call" and (rule := _rule_in_jax(eqn)) in ("relu", "relu6"):
            name = str(rule)
        if name in _AS_COMPARISON and self.locates_kink(eqn):
            return partial(_promoting, _AS_COMPARISON[name]), operands
        if name == "atan2" and self._angles:
            return partial(_promoting, _unwrapped_angle), [*self._append(eqn), operands[0]]
        if is_opaque_search(eqn):
            return eqn.params["_prim"].expand, operands
        if name == "rem":
            return lambda x, p: x - p * (x / p).astype(jnp.int32).astype(x.dtype), operands
        if _file_in_jax(eqn) and (fn := _SIMPLER_FORMS.get(eqn.params["name"])):
            # A derivative of the function has the same name, but more operands or results.
            with jax.numpy_dtype_promotion("standard"), contextlib.suppress(TypeError):
                if len(jax.tree.leaves(jax.eval_shape(fn, *types(operands)))) == len(eqn.outvars):
                    return partial(_promoting, fn), operands
        if name in ("eq", "ne"):
            # `clip(x) == x` tests whether each bound is inactive, as the derivative of `max` does.
            for x, clipped in operands, operands[::-1]:
                if bounds := self._bounds(x, clipped):
                    tests, limits = zip(*bounds, strict=True)
                    return partial(_within, tests, name == "eq"), [x, *limits]
        if name == "div":
            for x, size in operands, operands[::-1]:
                if (absolute := self.producer(size, "abs")) and absolute.invars[0] is x:
                    return lax.sign, [x]
        if name in ("lt_to", "le_to"):
            # A sorted search first gives all zeros one sign, and all NaNs one payload.
            plain = [self._before_equality_tests(atom) for atom in operands]
            if any(a is not b for a, b in zip(plain, operands, strict=True)):
                return eqn.primitive.bind, plain
        return None

    def _bounds(self, x: Any, clipped: Any) -> list[tuple[Callable[..., Any], Any]] | None:
        """If `clipped` is `x` after `max` and `min`, returns the tests for it to equal `x`."""
        if identity(x) == identity(clipped):
            return []
        if extremum := self._extrema.get(identity(clipped)):
            compare = lax.ge if extremum.primitive.name == "max" else lax.le
            for inner, limit in extremum.invars, extremum.invars[::-1]:
                if (earlier := self._bounds(x, inner)) is not None:
                    return [*earlier, (compare, limit)]
        return None

    def _before_equality_tests(self, atom: Any) -> Any:
        while (eqn := self.producer(atom, "select_n")) and self.producer(eqn.invars[0], "eq", "ne"):
            atom = eqn.invars[1]
        return atom

    def _moving_in(self, eqn: Eqn, body: Graph) -> list[Var]:
        """Returns the inputs of `body` that may vary. Any operand can make a loop's carry vary."""
        if not any(map(self.moves, eqn.invars)):
            return []
        is_scan = eqn.primitive.name == "scan"
        count, carry = scan_counts(eqn.params) if is_scan else (0, len(body.inputs))
        if eqn.primitive.name == "cond":
            carry = 0
        operands = eqn.invars[len(eqn.invars) - len(body.inputs) :]
        return [
            var
            for i, var in enumerate(body.inputs)
            if is_inexact(var) and (count <= i < count + carry or self.moves(operands[i]))
        ]

    def _without_control_flow(self, eqn: Eqn, hides: bool) -> Callable[..., Any] | None:
        """Returns a function equivalent to `eqn` without control flow, if one is needed."""
        name, params = eqn.primitive.name, eqn.params
        if name == "cond" and not eqn.effects:
            wanted = hides or not self._dependent.isdisjoint(variables(eqn.invars[:1]))
            return partial(_all_branches, params["branches"]) if wanted else None
        if name == "scan" and hides:
            size = params["length"] * len(params["jaxpr"].eqns)
            return partial(_unrolled, params) if 0 < size <= _MAX_UNROLLED else None
        return None


def _promoting(fn: Callable[..., Any], *args: Any) -> Any:
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return fn(*args)


def _unwrapped_angle(angle: jax.Array, y: jax.Array) -> jax.Array:
    """Returns `angle = arctan2(y, x)`, continued smoothly past ±π while `y < 0` is held fixed."""
    turn = jnp.full_like(angle, 2 * np.pi)
    down, up = jnp.where(angle > np.pi / 2, -turn, 0), jnp.where(angle < -np.pi / 2, turn, 0)
    return angle + jnp.where(y < 0, *lax.stop_gradient((down, up)))


def _within(tests: Sequence[Callable[..., Any]], inside: bool, x: Any, *limits: Any) -> Any:
    passed = reduce(lax.bitwise_and, (t(x, at) for t, at in zip(tests, limits, strict=True)))
    return passed if inside else ~passed


def _all_branches(branches: Sequence[core.ClosedJaxpr], index: jax.Array, *args: Any) -> list[Any]:
    def branch(number: int) -> list[Any]:
        # A branch that is not taken may be NaN, which must not reach the gradient.
        own = [
            jnp.where(index == number, x, lax.stop_gradient(x))
            if jnp.issubdtype(x.dtype, jnp.inexact)
            else x
            for x in args
        ]
        return core.jaxpr_as_fun(branches[number])(*own)

    results = zip(*map(branch, range(len(branches))), strict=True)
    return [lax.select_n(index, *map(jnp.asarray, cases)) for cases in results]


def _unrolled(params: dict[str, Any], *args: Any) -> list[Any]:
    first, count = scan_counts(params)
    consts, carry, xs = args[:first], args[first : first + count], args[first + count :]
    order, rows = -1 if params["reverse"] else 1, []
    for i in range(params["length"])[::order]:
        results = core.jaxpr_as_fun(params["jaxpr"])(*consts, *carry, *(x[i] for x in xs))
        carry = results[:count]
        rows.append(results[count:])
    return [*carry, *map(jnp.stack, zip(*rows[::order], strict=True))]
