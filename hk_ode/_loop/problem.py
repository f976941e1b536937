"""The description of a solve: its arrays, and everything that is known at trace time."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import jax

from .._controllers.base import Controller
from .._inputs.events import Resets, Switches
from .._inputs.options import Options
from .._jax.trees import Mask
from .._methods.base import Method, Traits
from .._tracing.functions import Functions
from .._tracing.lanes import Lanes


class Arguments(NamedTuple):
    """The arrays that a solve depends on; or a flag, a tangent or a cotangent for each."""

    y0: Any  # The state, as one vector.
    times: Any  # Two or more output times, from 0 and never decreasing.
    consts: tuple[Any, ...]  # The values that the solve's functions close over.


@dataclass(frozen=True, eq=False, repr=False)
class Problem:
    functions: Functions
    method: Callable[[Arguments | None], Method]  # Takes `perturbed`.
    controller: Callable[[jax.Array, bool, Traits], Controller]  # Takes `Controller`'s arguments.
    options: Options
    checkpoints: int  # The maximum number of steps that the gradient stores.
    max_attempts: int | None = None  # The step limit from one output time or reset to the next.
    # If given, replaces this problem under differentiation.
    for_derivatives: "Problem | None" = None

    # JAX's transformations fill in the rest.
    # The loops are traced when the program is lowered, outside any `jax.enable_x64` of the caller.
    x64: bool = field(default_factory=lambda: jax.enable_x64.value)
    lanes: Lanes = field(default_factory=Lanes)
    perturbed: Arguments | None = None  # Under differentiation, which arguments have a tangent.
    stragglers: int = 0  # Once only this many lanes are active, they continue as a smaller batch.
    types_only: bool = False  # Skips the loops, since their results have the types of their inputs.

    def with_lanes(self, count: int) -> "Problem":
        """Returns the same problem with `count` lanes along its single lane axis."""
        return replace(self, lanes=self.lanes._replace(shape=(count,)), stragglers=0)

    @property
    def mapped_invariants(self) -> Mask:
        """Which invariants have the lane axis."""
        return self.functions.depending_on(self.lanes.mapped[0])

    def differentiated(self, perturbed: Arguments) -> "Problem":
        return replace(self.for_derivatives or self, lanes=self.lanes, perturbed=perturbed)

    @property
    def resets(self) -> Resets | None:
        """The events, jumps and switches. The solve is hybrid if there are any."""
        return self.options.resets

    @property
    def has_terminal_event(self) -> bool:
        return self.resets is not None and any(self.resets.terminal)

    @property
    def may_end_early(self) -> bool:
        """Whether the solve can succeed before its last outputs, which then hold its last state."""
        return self.has_terminal_event or self.options.may_be_endless

    @property
    def num_event_times(self) -> int:
        return sum(self.resets.records) if self.resets else 0

    @property
    def has_jumps(self) -> bool:
        return self.resets is not None and self.resets.jumps

    @property
    def num_events(self) -> int:
        return len(self.resets.directions) if self.resets else 0

    @property
    def switches(self) -> Switches | None:
        return self.resets and self.resets.switches

    @property
    def searches_switches(self) -> bool:
        return self.switches is not None and self.switches.searched > 0

    @property
    def has_timed_switches(self) -> bool:
        return self.switches is not None and self.switches.timed > 0

    @property
    def has_roots(self) -> bool:
        return self.resets is not None and self.resets.has_roots

    @property
    def max_rounds(self) -> int:
        """The maximum number of iterations of the search within one step."""
        return min(256 + 8 * self.options.mxstep, 2**30)

    @property
    def updates(self) -> dict[int, str]:
        """Maps each cause of a reset that has an update to the name of that update."""
        names = [*(f"update_{j}" for j in range(self.num_events)), "jump"]
        return {cause: name for cause, name in enumerate(names) if name in self.functions}
