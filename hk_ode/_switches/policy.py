"""The option `switches=`, and the refusal of a derivative that would miss a jump."""

from typing import Any, Literal, get_args

from .._jax.graph import variables
from .._jax.hooks import Hooks, raising
from .._solution import Result
from .._tracing.lifting import Traced
from .detection import Findings, place_of

SwitchPolicy = Literal["locate", "ignore"]

_IGNORE = 'To differentiate as if func were smooth, pass switches="ignore".'


def check_switch_policy(switches: Any) -> None:
    if not (isinstance(switches, str) and switches in get_args(SwitchPolicy)):
        raise ValueError(f'switches must be "locate" or "ignore", not {switches!r}.')


def split_field(field: Traced) -> tuple[Traced, Traced]:
    """From a field that also returns the user's time: the slope, and the slope given that time."""
    graph, (slope, time) = field.graph, field.graph.outputs
    return (
        field._replace(graph=graph.cut(graph.inputs, [slope], effects=True)),
        field._replace(graph=graph.cut([*graph.inputs[:-1], time], [slope], effects=True)),
    )


def without_derivative(result: Result, findings: Findings, solver: str, is_told: bool) -> Result:
    """`result`, which refuses a derivative since a switch was not located.

    A solver that `is_told` the times of the jumps lacks only the derivative by those times.
    """
    jumps = [switch for switch in findings.switches if not switch.is_kink]
    if not (jumps or findings.obstacle):
        return result
    if findings.obstacle:
        cause = (
            f"func jumps {findings.obstacle}, and such a switch cannot be located. Make func "
            "continuous there: softmax can stand in for argmax, and a sigmoid for a comparison. In "
            "a CNF, whose divergence jumps at every kink of ReLU, take a smooth activation such as "
            "tanh or softplus."
        )
    else:
        cause = (
            f"func jumps at {place_of(jumps[0].first)}, and {solver} cannot locate a "
            "switch. Leave solver out, or pass solver=hk_ode.Dopri5()."
        )
    message = f"The derivative of this solve would be wrong: {cause} {_IGNORE}"
    hooks = Hooks(on_derivative=raising(ValueError, message))
    if is_told and not findings.obstacle and all(switch.is_timed for switch in jumps):
        graph = findings.graph
        operands = [atom for switch in jumps for atom in switch.first.invars]
        read = {x for eqn in graph.cut(graph.inputs, operands).eqns for x in variables(eqn.invars)}
        read.update(variables(operands))
        hooks.attach(
            [x for var, x in zip(graph.inputs, findings.consts, strict=False) if var in read]
        )
        return result
    return result._replace(ys=hooks.attach(result.ys), end=hooks.attach(result.end))
