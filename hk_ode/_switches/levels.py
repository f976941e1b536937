"""A field with its switches held at given levels, and each switch's margin to its next crossing.

The level of a comparison is the sign of its argument, and the level of a rounding is its result.
While the state slides along a switch, the level is 0.5 for a comparison and the mean of the two
neighbouring levels for a rounding.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._jax.graph import Graph, Var, type_of, variables
from .detection import Findings, Switch
from .inlining import Eqn

# Takes a switch, its argument and the level that the argument implies. Returns the level to use.
Choice = Callable[[Switch, jax.Array, jax.Array], jax.Array]

_OUTCOMES = {
    "lt": lax.lt,
    "le": lax.le,
    "gt": lax.gt,
    "ge": lax.ge,
    "lt_to": lax.lt,
    "le_to": lax.le,
}
_UNORDERED = 2.0  # The level of a timed comparison with NaN. A sorted search puts NaN last.
_ABOVE = {"sign": 0.0, "floor": 1.0, "ceil": 0.0, "round": 0.5, "trunc": 1.0}
_UNDEFINED_IF_NEGATIVE = ("sqrt", "rsqrt", "log", "pow")


class HeldField:
    """A field with its switches held. Vectors have one entry per level: searched, then timed."""

    def __init__(self, findings: Findings, dtype: np.dtype):
        self.dtype, self._consts, self._graph = dtype, findings.consts, findings.graph
        self.switches = sorted(findings.switches, key=lambda switch: switch.is_timed)
        sizes = [switch.size for switch in self.switches]
        self.size = sum(sizes)
        self.searched = sum(switch.size for switch in self.switches if not switch.is_timed)
        self.parts = {
            switch: slice(end - switch.size, end)
            for switch, end in zip(self.switches, np.cumsum(sizes).tolist(), strict=True)
        }
        self.kinds = np.repeat([switch.kind for switch in self.switches], sizes)
        self.is_linear = np.repeat([switch.is_linear for switch in self.switches], sizes)
        self.is_kink = np.repeat([switch.is_kink for switch in self.switches], sizes)
        self._of_result = {var: switch for switch in self.switches for var in switch.members}
        graph = self._graph
        self._without_effects = graph.cut(graph.inputs, graph.outputs)
        self._up_to_switches = graph.cut(graph.inputs, list(self._of_result))
        self._guarded = self._find_guarded()
        self.reads_time = any(graph.inputs[-1] in variables(e.invars) for e in graph.eqns)

    def slope(self, y: jax.Array, time: jax.Array, levels: jax.Array, effects: bool) -> jax.Array:
        graph, past = self._graph if effects else self._without_effects, None
        if self._guarded:
            margins = self.margins(lax.stop_gradient(self.arguments(y, time, levels)), levels)
            past = (margins < 0).any()
        return self._run(graph, y, time, lambda switch, *_: levels[self.parts[switch]], past)[0]

    def arguments(self, y: jax.Array, time: jax.Array, levels: jax.Array) -> jax.Array:
        return self.choose(y, time, lambda switch, *_: levels[self.parts[switch]])[0]

    def choose(self, y: jax.Array, time: jax.Array, choice: Choice) -> tuple[jax.Array, jax.Array]:
        """Returns all arguments and levels. `choice` sets each level before it is read."""
        seen = {}

        def record(switch: Switch, argument: jax.Array, level: jax.Array) -> jax.Array:
            seen[switch] = argument, choice(switch, argument, level)
            return seen[switch][1]

        self._run(self._up_to_switches, y, time, record, None)
        arguments, levels = zip(*(seen[switch] for switch in self.switches), strict=True)
        return jnp.concatenate(arguments), jnp.concatenate(levels)

    def bounds(self, levels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the argument's lower and upper bound for each level. They may be infinite."""
        is_sign = self.kinds == "sign"
        above = np.array([_ABOVE[kind] for kind in self.kinds], self.dtype)

        def end_of(level: jax.Array) -> jax.Array:
            return level + jnp.where((self.kinds == "trunc") & (level < 0), 0, above)

        lower = jnp.where(is_sign, jnp.where(levels < 0, -jnp.inf, 0), end_of(levels - 1))
        return lower, jnp.where(is_sign, jnp.where(levels > 0, jnp.inf, 0), end_of(levels))

    def margins(self, arguments: jax.Array, levels: jax.Array) -> jax.Array:
        """Returns values that are positive within the bounds and cross 0 smoothly at each bound."""
        margins = jnp.where(levels == 0, -jnp.abs(arguments), levels * arguments)
        if (self.kinds != "sign").any():
            lower, upper = (_finite(x) for x in self.bounds(levels))
            margins = jnp.where(
                self.kinds == "sign", margins, (arguments - lower) * (upper - arguments)
            )
        # A nonlinear argument, such as a clipped value, can come to rest on a bound. That counts as
        # a crossing unless the bound belongs to the level.
        belongs = self.is_linear | (levels == jnp.round(arguments))
        margins += jnp.where((margins == 0) & belongs, jnp.finfo(self.dtype).tiny, 0).astype(
            self.dtype
        )
        bounded = jnp.where(margins < 0, -1, 1).astype(self.dtype)
        return jnp.where(jnp.isfinite(margins), margins, bounded)

    def neighbours(self, levels: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The next levels below and above. A comparison passes through 0 without stopping."""
        is_sign = self.kinds == "sign"
        return jnp.where(is_sign, -1, jnp.ceil(levels - 1)), jnp.where(
            is_sign, 1, jnp.floor(levels + 1)
        )

    def _run(self, graph: Graph, y: Any, time: Any, choice: Choice, past: Any) -> list[Any]:
        levels: dict[Switch, jax.Array] = {}

        def rewrite(eqn: Eqn, operands: list[Any]) -> list[Any] | None:
            result = eqn.outvars[0] if eqn.outvars else None
            if result in self._guarded and past is not None:
                return [_reflected(eqn, operands, past)]
            if result not in self._of_result:
                return None
            switch = self._of_result[result]
            plain = eqn.primitive.bind(*operands, **eqn.params)
            a, b, *_ = *(jnp.asarray(x).astype(self.dtype) for x in operands), 0
            argument = a - b
            if switch not in levels:
                level = jnp.sign(argument) if switch.kind == "sign" else plain.astype(self.dtype)
                if not switch.is_timed:
                    level = _finite(level)
                elif switch.kind == "sign":
                    level = jnp.where(jnp.isnan(level), _UNORDERED, level)
                entries = (x.ravel()[: switch.size] for x in (argument, level))
                levels[switch] = choice(switch, *entries).reshape(switch.shape)
            held = _outcome(eqn, switch.members[result] * levels[switch])
            # A NaN argument gives the same result as in the original field.
            return [held if switch.is_timed else jnp.where(jnp.isnan(argument), plain, held)]

        return graph.call_inlined(*self._consts, y, time, rewrite=rewrite)

    def _find_guarded(self) -> set[Var]:
        """Finds roots and logarithms that a switch guards, as in `where(x > 0, log(x), 0)`.

        A step evaluates the selected branch slightly past the crossing, where it may be undefined.
        """
        graph = self._graph
        switched, moving = graph.downstream(self._of_result), graph.downstream(graph.inputs[-2:])
        selects = [e for e in graph.eqns if e.primitive.name == "select_n"]
        cases = [
            x
            for e in selects
            if switched.intersection(variables(e.invars[:1]))
            for x in e.invars[1:]
        ]
        after = [eqn for eqn in graph.eqns if switched.intersection(eqn.outvars)]
        return {
            eqn.outvars[0]
            for eqn in [*graph.cut(graph.inputs, cases).eqns, *after]
            if eqn.primitive.name in _UNDEFINED_IF_NEGATIVE and eqn.outvars[0] in moving
        }


def _finite(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), lax.stop_gradient(x), 0)


def _outcome(eqn: Eqn, level: jax.Array) -> jax.Array:
    aval = type_of(eqn.outvars[0])
    name, unordered = eqn.primitive.name, jnp.abs(level) == _UNORDERED
    if compare := _OUTCOMES.get(name):
        level = jnp.where(unordered, name.endswith("_to"), compare(level, jnp.zeros_like(level)))
    elif name == "sign":
        level = jnp.where(unordered, jnp.nan, level)
    return jnp.broadcast_to(level.astype(aval.dtype), aval.shape)


def _reflected(eqn: Eqn, operands: list[Any], past: jax.Array) -> jax.Array:
    """Evaluates `eqn`, extended as an even function once some switch is `past` its bound."""
    x, *others = operands
    undefined = jnp.isnan(eqn.primitive.bind(*lax.stop_gradient(operands), **eqn.params))
    return eqn.primitive.bind(jnp.where(past & undefined, -x, x), *others, **eqn.params)
