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
    """Ends a solve, or changes its state, where a condition crosses zero.

    >>> import hk_ode, jax.numpy as jnp
    >>> fall = lambda y, t: jnp.array([y[1], -9.81])
    >>> ground = hk_ode.Event(lambda y, t: y[0], direction=-1)
    >>> solution = hk_ode.solve(fall, jnp.array([10.0, 0.0]), [0.0, 5.0], events=ground)
    >>> print(f"{solution.end_time:.4f}")
    1.4278

    Args:
        condition: `condition(y, t, *args)` returns a scalar, continuous in `y` and `t`. A zero at
            the start of the solve, or just after the event's own update, is no crossing. It should
            change as a distance does: a narrow dip in a flat one can be missed, unless `hmax` is
            as narrow.
        direction: 1 fires where the condition rises as the solve proceeds, -1 where it falls, and
            0 at both.
        update: `update(y, t, *args)` returns the state with which the solve goes on. Without it
            the solve ends, as a success, and later outputs hold the state at the event.
        record: how many of its times `Solution.event_times` holds, from the first on.
    """

    condition: Callable[..., Any]
    direction: int = 0
    update: Callable[..., Any] | None = None
    record: int = dataclasses.field(default=0, kw_only=True)

    def __post_init__(self) -> None:
        if not callable(self.condition):
            raise TypeError(
                f"An Event's condition must be a function (y, t, *args), not {self.condition!r}. "
                "For times that are known beforehand, take hk_ode.Jumps."
            )
        if callable(self.direction) or self.direction not in (-1, 0, 1):
            raise ValueError(
                f"direction must be 1 (rising), -1 (falling) or 0 (both), not {self.direction!r}. "
                "Pass an update by name, as update=."
            )
        _check_update(self.update, "(y, t, *args)")
        if self.record != 0:
            check_count("record", self.record, 2**20)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Jumps:
    """Known times at which the field breaks, and the state may jump. The solver lands on each.

    >>> import hk_ode
    >>> doses = hk_ode.Jumps([1.0, 2.0], update=lambda y, t, i: y + 5)
    >>> print(hk_ode.odeint(lambda y, t: -y, 0.0, [0.0, 1.0, 3.0], jumps=doses).round(3))
    [0.    5.    2.516]

    Args:
        times: ordered as the output times are. They may repeat, be traced and be differentiated.
            Those outside the solve's span are ignored, so `inf` pads a series.
        update: `update(y, t, i, *args)` returns the state after the jump at `times[i]`. An output
            at that time is this state. Without it the state stays as it is.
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
    """The switches of the field, whose levels are the last entries of the state vector."""

    size: int
    is_linear: tuple[bool, ...]  # For each of the first ones, whose crossings are searched for.
    is_sign: tuple[bool, ...]  # Likewise, whether it is a comparison and not a rounding.
    is_kink: tuple[bool, ...]  # Likewise, whether the field is continuous there.
    may_slide: bool  # Whether a level can change the rate of a searched argument.
    follows_sliding: bool = False  # If not, the solve stops where the state starts to slide.

    @property
    def searched(self) -> int:
        return len(self.is_linear)

    @property
    def timed(self) -> int:
        return self.size - self.searched


SLIDES, TOUCHES = 1, 2


class Change(enum.IntEnum):
    """What happens to the levels at a reset.

    Any other change is the number of a searched switch that crosses, plus their count times
    `SLIDES` if the state starts to slide along it, or times `TOUCHES` if it stops on the bound.
    """

    NONE = -1
    TIMED = -2  # The next timed switch crosses.
    FIRST = -3  # The solve starts.


class Resets(NamedTuple):
    """What can interrupt a solve, without its functions and arrays.

    The functions are lifted beside the field, under these names:

        condition_<j>, update_<j>   of (y, t), for event number j
        jump                        of (y, n), the update of the n-th jump within the span
        jump_time                   of (n,), its time; infinite once there are no more
        clock                       of (t, n), the user's time, held strictly before that jump and
                                    after the one before. With jumps, the field takes this time.
        margins                     of (y, t), positive for each searched switch within its level
        switch_time                 of (y,), the next crossing of a timed switch, or infinity
        switch                      of (y before an update, y, t, change), y with its new levels
        sliding_field, sliding_margins   take the place of two of these to follow sliding
    """

    directions: tuple[int, ...]  # Of each event.
    terminal: tuple[bool, ...]  # Likewise.
    jumps: bool
    switches: Switches | None = None
    records: tuple[int, ...] = ()  # How many times of each event are kept.

    @property
    def restarts(self) -> bool:
        """Whether the solve can go on after a reset."""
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
