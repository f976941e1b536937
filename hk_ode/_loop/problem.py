"""The description of a solve: its arrays, and all that is known while it is traced."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._controllers.base import Controller
from .._inputs.events import Resets
from .._methods.base import Method
from .._solution import Status
from .._tracing.functions import Functions
from .lanes import Lanes
from .stops import StopCondition


class Arguments(NamedTuple):
    """The arrays that a solve depends on; or a flag, a tangent or a cotangent for each."""

    y0: Any  # The state, as one vector.
    times: Any  # Two or more output times, from 0 and never decreasing.
    consts: tuple[Any, ...]  # What the solve's functions captured.


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    functions: Functions
    method: Method
    controller: Callable[..., Controller]  # Takes the arguments of `Controller.__init__`.
    stops: tuple[StopCondition, ...] = ()
    resets: Resets | None = None  # With these, the solve is hybrid.
    max_events: int = 0  # From one output time to the next.

    # JAX's transformations fill in the rest.
    lanes: Lanes = field(default_factory=Lanes)
    perturbed: Arguments | None = None  # In a differentiated solve, the arguments with a tangent.
    on_cpu: bool = False

    @property
    def may_succeed_early(self) -> bool:
        return self.has_terminal_event or any(stop.status == Status.OK for stop in self.stops)

    @property
    def has_terminal_event(self) -> bool:
        return self.resets is not None and any(self.resets.terminal)

    @property
    def num_events(self) -> int:
        return len(self.resets.directions) if self.resets else 0
