"""Every option of a run, and the presets.

The defaults in these classes are the paper's, and they never change: a stored configuration that
lacks an option gets its default, so a new option must default to the behaviour without it.
Presets are free to change, because a run stores all of its values.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar, get_args, get_origin

from .errors import UserError

Options = TypeVar("Options")
Preset = Literal["small", "paper"]
Objective = Literal["likelihood", "matching"]
Solver = Literal["jax", "dopri5", "tsit5", "bosh3", "rk4", "midpoint", "euler"]
Layer = Literal["concatsquash", "concatscale", "squash", "scale", "concat", "ignore"]
Activation = Literal["tanh", "relu", "softplus", "elu", "silu"]
Precision = Literal["default", "high", "highest", "bfloat16"]


def _option(default: Any, help: str, *, zero: bool = False, below: float = math.inf) -> Any:
    """A field whose numbers must be positive (or `zero`) and less than `below`."""
    return dataclasses.field(default=default, metadata={"help": help, "zero": zero, "below": below})


class _Checked:
    """Checks each option against its declaration."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if get_origin(field.type) is Literal and value not in get_args(field.type):
                raise UserError(f"{field.name} is {value!r}; choose one of {get_args(field.type)}")
            for item in value if isinstance(value, tuple) else (value,):
                if type(item) not in (int, float):
                    continue
                zero, below = field.metadata["zero"], field.metadata["below"]
                if not (0 < item < below or (zero and item == 0)):
                    bounds = "at least 0" if zero else "above 0"
                    bounds += f" and below {below}" if below < math.inf else " and finite"
                    raise UserError(f"{field.name} is {value}, but must be {bounds}")


@dataclass(frozen=True)
class ModelConfig(_Checked):
    """The networks, and how their flows are solved."""

    code_size: int = _option(128, "Length of a shape's code.")
    encoder_widths: tuple[int, ...] = _option((128, 128, 256, 512), "Per-point encoder layers.")
    head_widths: tuple[int, ...] = _option((256, 128), "Hidden layers of the encoder's heads.")
    encoder_norm: bool = _option(True, "Batch norm in the encoder.")
    deterministic: bool = _option(False, "An encoder without variance, as in an auto-encoder.")
    point_widths: tuple[int, ...] = _option((512, 512, 512), "Hidden layers of the point field.")
    point_blocks: int = _option(1, "CNFs in the point flow.")
    latent_flow: bool = _option(True, "Learn the prior over codes; otherwise it is normal.")
    latent_widths: tuple[int, ...] = _option((256, 256), "Hidden layers of the latent field.")
    latent_blocks: int = _option(1, "CNFs in the latent flow.")
    layer: Layer = _option("concatsquash", "How time and code enter a field's layers.")
    activation: Activation = _option("tanh", "Between a field's layers.")
    flow_norm: bool = _option(True, "Moving batch norm around each CNF.")
    end_time: float = _option(0.5, "A CNF's end time T, or its first value.")
    train_end_time: bool = _option(True, "Learn T.")
    solver: Solver = _option("dopri5", "The integrator; jax is jax.experimental.ode.odeint.")
    tolerance: float = _option(1e-5, "Relative and absolute tolerance of adaptive solvers.")
    max_steps: int = _option(4096, "Attempts after which an adaptive solve fails.")
    fixed_steps: int = _option(16, "Steps of rk4, midpoint and euler.")
    precision: Precision = _option("highest", "Of the matrix products in the fields.")


@dataclass(frozen=True)
class Config(_Checked):
    """All that defines a run."""

    model: ModelConfig = ModelConfig()


def updated(options: Options, changes: Mapping[str, Any]) -> Options:
    """A copy of a dataclass with the values in a nested mapping, such as one read from JSON."""
    values = {}
    for name, value in changes.items():
        if not hasattr(options, name):
            raise UserError(f"this release has no option {name!r}. Upgrade hk_ode.")
        if isinstance(value, Mapping):
            value = updated(getattr(options, name), value)
        values[name] = tuple(value) if isinstance(value, list) else value
    return dataclasses.replace(options, **values)  # type: ignore[type-var]
