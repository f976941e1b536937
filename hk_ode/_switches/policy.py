"""The option `switches=`, and the refusal of a derivative that would miss a jump."""

from typing import Any, Literal, get_args

from .._jax.hooks import Hooks, raising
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


def refusal(findings: Findings, locates: bool, solver: str) -> Hooks | None:
    """What to attach to the solution if some switch is not located."""
    if findings.obstacle:
        cause = (
            f"func jumps {findings.obstacle}, and such a switch cannot be located. Make func "
            "continuous there: softmax can stand in for argmax, and a sigmoid for a comparison. In "
            "a CNF, whose divergence jumps at every kink of ReLU, take a smooth activation such as "
            "tanh or softplus."
        )
    elif not locates:
        cause = (
            f"func jumps at {place_of(findings.switches[0].first)}, and {solver} cannot locate a "
            "switch. Leave solver out, or pass solver=hk_ode.Dopri5()."
        )
    else:
        return None
    message = f"The derivative of this solve would be wrong: {cause} {_IGNORE}"
    return Hooks(on_derivative=raising(ValueError, message))
