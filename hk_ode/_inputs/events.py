"""`Event` and `Jumps`, the two ways in which a solve can be interrupted."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from .numbers import check_count


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Event:
    """Ends a solve, or updates its state, when a condition crosses zero.

    >>> import hk_ode, jax.numpy as jnp
    >>> fall = lambda y, t: jnp.array([y[1], -9.81])
    >>> ground = hk_ode.Event(lambda y, t: y[0], direction=-1)
    >>> solution = hk_ode.solve(fall, jnp.array([10.0, 0.0]), [0.0, 5.0], events=ground)
    >>> print(f"{solution.end_time:.4f}")
    1.4278

    Args:
        condition: a function `condition(y, t, *args)` that returns a scalar and is continuous in
            `y` and `t`. A zero at the start of the solve, or just after the event's own update,
            does not count as a crossing. The condition should vary like a signed distance: if it is
            flat except for a narrow dip, the dip can be missed unless `hmax` is no larger than its
            width.
        direction: the crossings at which the event fires. Use 1 if the condition must be rising as
            the solve proceeds, -1 if it must be falling, and 0 for both.
        update: a function `update(y, t, *args)` that returns the state from which the solve
            continues. Without an update the event is terminal: the solve ends successfully, and
            later outputs hold the state at the event.
        record: the number of firing times to store in `Solution.event_times`, starting with the
            first.
    """

    condition: Callable[..., Any]
    direction: int = 0
    update: Callable[..., Any] | None = None
    record: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.condition):
            raise TypeError(
                f"An Event's condition must be a function (y, t, *args), not {self.condition!r}. "
                "For times that are known in advance, use hk_ode.Jumps."
            )
        if callable(self.direction) or self.direction not in (-1, 0, 1):
            raise ValueError(
                f"direction must be 1 (rising), -1 (falling) or 0 (both), not {self.direction!r}. "
                "Pass an update function by keyword, as update=."
            )
        _check_update(self.update, "(y, t, *args)")
        if self.record != 0:
            check_count("record", self.record, 2**20)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Jumps:
    """Known times at which the field or the state may be discontinuous.

    The solver steps exactly to each of these times and restarts there.

    >>> import hk_ode
    >>> doses = hk_ode.Jumps([1.0, 2.0], update=lambda y, t, i: y + 5)
    >>> print(hk_ode.odeint(lambda y, t: -y, 0.0, [0.0, 1.0, 3.0], jumps=doses).round(3))
    [0.    5.    2.516]

    Args:
        times: the jump times, ordered in the same direction as the output times. They may repeat,
            be traced and be differentiated. Times outside the span of the solve are ignored, so a
            series can be padded with `inf`.
        update: a function `update(y, t, i, *args)` that returns the state after the jump at
            `times[i]`. An output at that time holds the updated state. Without an update, the state
            is unchanged.
    """

    times: Any
    update: Callable[..., Any] | None = dataclasses.field(default=None, metadata={"static": True})

    def __post_init__(self) -> None:
        _check_update(self.update, "(y, t, i, *args)")


def _check_update(update: Any, arguments: str) -> None:
    if update is not None and not callable(update):
        raise TypeError(
            f"update must be a function {arguments} that returns the new state, not {update!r}."
        )


class Switches(NamedTuple):
    """Describes the switches of the field, whose levels are the last entries of the state vector.

    The *searched* switches come first; the loop has to search for their crossings. The *timed*
    switches follow; their crossings are known in advance. The tuples have one entry per searched
    switch.
    """

    size: int
    is_linear: tuple[bool, ...]  # Whether the argument is linear in the state and the time.
    is_sign: tuple[bool, ...]  # Whether the switch is a comparison rather than a rounding.
    is_kink: tuple[bool, ...]  # Whether the field is continuous across the switch.
    may_slide: bool  # Whether a level can affect the rate of change of a searched argument.
    follows_sliding: bool = False  # If false, the solve stops where the state starts to slide.

    @property
    def searched(self) -> int:
        return len(self.is_linear)

    @property
    def timed(self) -> int:
        return self.size - self.searched


SLIDES, TOUCHES = 1, 2


class Change(enum.IntEnum):
    """What happens to the levels at a reset.

    A non-negative value is the index of the searched switch that crosses. The number of searched
    switches times `SLIDES` is added if the state starts to slide along the switch, or times
    `TOUCHES` if the argument comes to rest on the boundary of its level.
    """

    NONE = -1
    TIMED = -2  # The next timed switch crosses.
    FIRST = -3  # The solve starts.


class Resets(NamedTuple):
    """A static description of what can interrupt a solve: events, jumps and switches.

    Their functions are lifted along with the field, with these names and arguments:

        condition_<j>, update_<j>   (y, t) -> the condition and the update of event j
        jump                        (y, n) -> the state after the n-th jump within the span
        jump_time                   (n,) -> the offset of that jump, or infinity if none is left
        clock                       (t, n) -> the user's time, clipped to lie strictly between jumps
                                    n - 1 and n. With jumps, the field takes this time.
        margins                     (y, t) -> per searched switch, positive while within its level
        switch_time                 (y,) -> the next crossing of a timed switch, or infinity
        switch                      (y before an update, y, t, change) -> y with its new levels
        sliding_field, sliding_margins   replace field and margins in a solve that follows sliding
    """

    directions: tuple[int, ...]  # One entry per event.
    terminal: tuple[bool, ...]  # One entry per event.
    jumps: bool
    switches: Switches | None = None
    records: tuple[int, ...] = ()  # The number of firing times to store for each event.

    @property
    def has_roots(self) -> bool:
        """Whether a step can end at a time that a search finds."""
        return bool(self.directions or (self.switches and self.switches.searched))

    @property
    def restarts(self) -> bool:
        """Whether the solve can continue after a reset."""
        return self.jumps or self.switches is not None or not all(self.terminal)

    @classmethod
    def of(
        cls, events: tuple[Event, ...], jumps: Jumps | None, switches: Switches | None = None
    ) -> "Resets | None":
        if not events and jumps is None and switches is None:
            return None
        directions = tuple(int(event.direction) for event in events)
        terminal = tuple(event.update is None for event in events)
        records = tuple(int(event.record) for event in events)
        return cls(directions, terminal, jumps is not None, switches, records)


def read_events(events: Any) -> tuple[Event, ...]:
    events = () if events is None else events if isinstance(events, list | tuple) else (events,)
    for event in events:
        if not isinstance(event, Event):
            raise TypeError(
                f"events must be an hk_ode.Event(condition) or a list of them, not {event!r}."
            )
    return tuple(events)
