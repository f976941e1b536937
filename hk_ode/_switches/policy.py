"""The option `switches=`, and the error for a derivative that would miss a discontinuity."""

from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax

from .._inputs.times import Times
from .._jax.graph import variables
from .._jax.hooks import Hooks, raising
from .._solution import Result
from .._tracing.lifting import Traced
from .detection import Findings, Switch, place_of

SwitchPolicy = Literal["locate", "ignore"]

_IGNORE = 'To differentiate as if func were smooth, pass switches="ignore".'


def check_switch_policy(switches: Any) -> None:
    if not (isinstance(switches, str) and switches in get_args(SwitchPolicy)):
        raise ValueError(f'switches must be "locate" or "ignore", not {switches!r}.')


def split_field(field: Traced) -> tuple[Traced, Traced]:
    """Splits a field that also returns the user's time into two functions that return `dy/dt`.

    The first takes the field's original time argument, and the second takes the user's time.
    """
    graph, (slope, time) = field.graph, field.graph.outputs
    return (
        field._replace(graph=graph.cut(graph.inputs, [slope], effects=True)),
        field._replace(graph=graph.cut([*graph.inputs[:-1], time], [slope], effects=True)),
    )


def without_derivative(
    result: Result, findings: Findings, solver: str, has_jump_times: bool
) -> Result:
    """Returns `result`, modified to raise when differentiated because a switch was not located.

    If the user gave the solver the jump times (`has_jump_times`) and all switches are timed, it
    raises only for derivatives with respect to values that move a jump that `jump_motion` cannot
    follow.
    """
    jumps = [switch for switch in findings.switches if not switch.is_kink]
    if not (jumps or findings.obstacle):
        return result
    if findings.obstacle:
        cause = (
            f"func is discontinuous {findings.obstacle}, and such a switch cannot be located. Make "
            "func continuous there, for example by replacing argmax with softmax or a comparison "
            "with a sigmoid. In a CNF, the divergence is discontinuous at every kink of ReLU, so "
            "use a smooth activation such as tanh or softplus."
        )
    else:
        cause = (
            f"func is discontinuous at {place_of(jumps[0].first)}, and {solver} cannot locate "
            "switches. Omit the solver argument, or pass solver=hk_ode.Dopri5()."
        )
    message = f"The derivative of this solve would be wrong: {cause} {_IGNORE}"
    hooks = Hooks(on_derivative=raising(ValueError, message))
    if has_jump_times and not findings.obstacle and all(switch.is_timed for switch in jumps):
        graph = findings.graph
        operands = [atom for s in jumps if not _crosses_once(s) for atom in s.first.invars]
        read = {x for eqn in graph.cut(graph.inputs, operands).eqns for x in variables(eqn.invars)}
        read.update(variables(operands))
        hooks.attach(
            [x for var, x in zip(graph.inputs, findings.consts, strict=False) if var in read]
        )
        return result
    moving = "ys", "end", "event_times", "pieces"
    return result._replace(**{name: hooks.attach(getattr(result, name)) for name in moving})


def jump_motion(
    findings: Findings, times: Times, jumps: jax.Array, margins: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes the derivatives of the offsets `jumps` from the switches within `margins` of them.

    Returns:
        Zeros that carry those derivatives, and a scalar zero whose derivative is NaN with respect
        to anything that moves a switch without a jump time of its own.
    """
    graph, switches = findings.graph, [s for s in findings.switches if not s.is_kink]
    inputs = [*graph.inputs[:-2], graph.inputs[-1]]

    def arguments(time: jax.Array) -> jax.Array:
        parts = [jnp.ones(1, time.dtype)]  # A dummy that never crosses, in case there is no other.
        for switch in filter(_crosses_once, switches):
            operands = graph.cut(inputs, switch.first.invars)(*findings.consts, time)
            a, b, *_ = *(jnp.asarray(x).astype(time.dtype) for x in operands), 0
            parts.append(jnp.ravel(a - b)[: switch.size])
        return jnp.concatenate(parts)

    def crosses(start: jax.Array, end: jax.Array) -> jax.Array:
        return jnp.sign(arguments(times.at(start))) * jnp.sign(arguments(times.at(end))) < 0

    inside = crosses(times.offsets[0], times.offsets[-1])
    first, rate = jax.jvp(arguments, [times.start], [times.direction])
    crossings = -jnp.where(inside, first, 0) / jnp.where(inside, rate, 1)
    found = jax.vmap(crosses)(jumps - margins, jumps + margins)
    found &= found.sum(1, keepdims=True, dtype=jnp.int32) == 1
    motion = jnp.where(found, (crossings - lax.stop_gradient(crossings))[None], 0).sum(1)
    missed = _undefined_where(inside & ~found.any(0), crossings).sum()
    # The other switches' offsets depend on the initial time.
    if not all(map(_crosses_once, switches)):
        missed += _undefined_where(True, times.start)
    return motion, missed


def _crosses_once(switch: Switch) -> bool:
    return switch.kind == "sign" and switch.is_timed and not switch.is_nested


@jax.custom_jvp
def _undefined_where(bad: Any, x: jax.Array) -> jax.Array:
    """Zeros, whose derivative with respect to `x` is NaN where `bad`."""
    return jnp.zeros_like(x)


_undefined_where.defjvps(None, lambda dx, zeros, bad, _: dx * jnp.where(bad, jnp.nan, zeros))
