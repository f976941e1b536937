"""The functions of a solve whose state vector ends with the levels of its switches."""

from collections.abc import Mapping
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .._inputs.events import SLIDES, TOUCHES, Change, Switches
from .._inputs.times import Times
from .._tracing.lifting import Call
from .detection import Findings, Switch
from .levels import HeldField
from .sliding import is_sliding, lower_levels, slide


class SwitchedFunctions:
    """Builds the calls that `Resets` lists, for a field with the switches in `findings`.

    Args:
        y0: the initial state, without levels.
        clocked: whether the field takes the user's time rather than the offset from the initial
            time.
    """

    def __init__(self, findings: Findings, y0: jax.Array, times: Times, clocked: bool):
        self.held = HeldField(findings, times.offsets.dtype)
        self.times, self.clocked, self.count = times, clocked, len(y0)
        self.y0, self.findings = jnp.pad(y0, (0, self.held.size)), findings

    @property
    def switches(self) -> Switches:
        held = self.held
        flags = held.is_linear, held.kinds == "sign", held.is_kink
        is_linear, is_sign, is_kink = (tuple(x[: held.searched].tolist()) for x in flags)
        return Switches(held.size, is_linear, is_sign, is_kink, self.findings.may_slide)

    def calls(self, others: Mapping[str, Call]) -> dict[str, Call]:
        """Returns all calls, given the calls `others`, which take the state without levels."""
        held, y0, zero = self.held, self.y0, jnp.zeros((), self.held.dtype)
        calls = {name: self._passing_levels(name, call) for name, call in others.items()}
        calls["field"] = Call(self._field, (y0, others["field"].args[1]))
        calls["switch"] = Call(self._switch, (y0, y0, zero, jnp.int32(0)))
        if held.searched:
            calls["margins"] = Call(self._margins, (y0, zero))
        if self.findings.may_slide and self.findings.has_forward_mode:
            calls["sliding_field"] = calls["field"]._replace(fn=self._sliding_field)
            calls["sliding_margins"] = calls["margins"]._replace(fn=self._sliding_margins)
        if held.size > held.searched:
            calls["switch_time"] = Call(self._switch_time, (y0,))
        return calls

    def _passing_levels(self, name: str, call: Call) -> Call:
        if name in ("jump_time", "clock", "mass"):
            return call

        def fn(state: jax.Array, when: jax.Array) -> jax.Array:
            result = call.fn(state[: self.count], when)
            return jnp.concatenate([result, state[self.count :]]) if result.ndim else result

        return Call(fn, (self.y0, call.args[1]))

    def _split(self, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        # Probing the field may perturb the whole state vector, so round the levels back.
        levels = lax.stop_gradient(state[self.count :]).real.astype(self.held.dtype)
        return state[: self.count], jnp.round(2 * levels, 0) / 2

    def _time(self, t: jax.Array, is_offset: bool = True) -> jax.Array:
        """Returns the user's time. If the field ignores it, the graph must not depend on `t`."""
        if not self.held.reads_time:
            return lax.stop_gradient(self.times.start)
        return self.times.at(t) if is_offset else t

    def _field(self, state: jax.Array, t: jax.Array) -> jax.Array:
        (y, levels), time = self._split(state), self._time(t, not self.clocked)
        return jnp.pad(self.held.slope(y, time, levels, effects=True), (0, self.held.size))

    def _margins(self, state: jax.Array, t: jax.Array) -> jax.Array:
        held, (y, levels) = self.held, self._split(state)
        margins = held.margins(held.arguments(y, self._time(t), levels), levels)
        return margins[: held.searched]

    def _sliding_field(self, state: jax.Array, t: jax.Array) -> jax.Array:
        (y, levels), time = self._split(state), self._time(t, not self.clocked)
        motion = slide(self.held, y, time, levels, self.times.direction)
        return jnp.pad(motion.slope, (0, self.held.size))

    def _sliding_margins(self, state: jax.Array, t: jax.Array) -> jax.Array:
        held, (y, levels), time = self.held, self._split(state), self._time(t)
        low, weights = (
            lower_levels(held, levels),
            slide(held, y, time, levels, self.times.direction).weights,
        )
        margins = held.margins(held.arguments(y, time, low), low)[: held.searched]
        # Sliding ends slightly late, so that the state clearly moves away from the switch. The
        # resulting error is quadratic in the delay.
        exits = weights * (1 - weights) + float(jnp.finfo(state.dtype).eps) ** 0.5
        return jnp.where(is_sliding(levels)[: held.searched], exits, margins)

    def _crossings(self, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns each timed switch's next crossing as an offset, and whether it is rising."""
        held, (y, levels), timed = self.held, self._split(state), slice(self.held.searched, None)
        low = lower_levels(held, levels)
        arguments = partial(held.arguments, lax.stop_gradient(y), levels=low)
        first, rate = jax.jvp(
            lambda t: arguments(t)[timed], [self.times.start], [self.times.direction]
        )
        lower, upper = held.bounds(low)
        distance = jnp.where(rate > 0, upper[timed], lower[timed]) - first
        crosses = jnp.isfinite(distance) & (rate != 0)
        offsets = jnp.where(crosses, distance, 0) / jnp.where(crosses, rate, 1)
        return jnp.where(crosses & (offsets < self.times.offsets[-1]), offsets, jnp.inf), rate > 0

    def _switch_time(self, state: jax.Array) -> jax.Array:
        offsets, _ = self._crossings(state)
        return offsets[0] if len(offsets) == 1 else offsets[jnp.argmin(offsets)]

    def _switch(
        self, before: jax.Array, state: jax.Array, t: jax.Array, change: jax.Array
    ) -> jax.Array:
        """Returns `state` with its new levels, after a `change` or an update of the state `before`.

        Switches that cross at the same time get one reset each, because each contributes its own
        term to the derivative. A level is therefore recomputed only if its argument has changed.
        """
        held, (y, levels) = self.held, self._split(state)
        # Just after `t`, a timed switch that crosses at `t` is already on its new side.
        precision, time = jnp.finfo(held.dtype), self.times.at(t)
        step = 2 * precision.eps * jnp.maximum(jnp.abs(time), precision.eps * self.times.span)
        time += self.times.direction * step
        old = held.arguments(before[: self.count], time, lower_levels(held, levels))
        crossed, proposed = self._crossed(state, change, old)
        is_first, updated = change == Change.FIRST.value, (before != state).any()
        stale = {}

        def choice(switch: Switch, argument: jax.Array, level: jax.Array) -> jax.Array:
            part = held.parts[switch]
            moved = (updated | switch.is_nested) & (argument != old[part]) & ~crossed[part]
            # When a switch leaves level 0, or its argument stops being NaN, the new level can only
            # be read from the argument.
            if switch.kind == "sign":
                unknown = (levels[part] == 0) & (not switch.is_timed)
            else:
                unknown = jnp.abs(level - levels[part]) > 1
            stale[switch] = is_first | moved | crossed[part] & unknown
            return jnp.where(stale[switch], level, lower_levels(held, proposed)[part])

        _, chosen = held.choose(y, time, choice)
        is_stale = jnp.concatenate([stale[switch] for switch in held.switches])
        return jnp.concatenate([y, jnp.where(is_stale, chosen, proposed).astype(y.dtype)])

    def _crossed(
        self, state: jax.Array, change: jax.Array, arguments: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Returns a mask of the switch that `change` refers to, and the levels after the change.

        A state that stops sliding gets the lower level. If that is wrong, it crosses again
        immediately.
        """
        held, (_, levels) = self.held, self._split(state)
        is_sign, (lower, upper) = held.kinds == "sign", held.bounds(levels)
        kind, entry = jnp.divmod(change, np.int32(max(held.searched, 1)))
        entry = jnp.where(change >= 0, entry, -1)
        rises = jnp.where(is_sign, levels < 0, 2 * arguments > lower + upper) & ~is_sliding(levels)
        if held.size > held.searched:
            offsets, rising = self._crossings(state)
            first, is_timed = jnp.argmin(offsets).astype(jnp.int32), change == Change.TIMED.value
            entry = jnp.where(is_timed, held.searched + first, entry)
            rises = jnp.where(is_timed, rising[first], rises)
        below, above = held.neighbours(levels)
        new = jnp.where(rises, above, below)
        new = jnp.where(kind == SLIDES, jnp.where(is_sign, 0.5, (levels + new) / 2), new)
        new = jnp.where(kind == TOUCHES, jnp.round(jnp.where(rises, upper, lower)), new)
        crossed = np.arange(held.size, dtype=np.int32) == entry
        return crossed, jnp.where(crossed, new, levels)
