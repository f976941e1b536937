"""Carries cotangents backwards over the steps of a hybrid solve, and the resets between them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._jax.arrays import select, zero_unless
from .._jax.cpu import computed_once
from .._jax.manual_axes import when
from .._jax.trees import merge
from .._loop.dense_output import has_outputs
from .._loop.resets import NO_RESET, ResetFunctions
from .._loop.state import Step
from .._methods.base import Interpolant
from .._tracing.functions import Arrays
from .reverse_steps import Cotangents, ReverseSteps


class ReverseResets(ReverseSteps):
    """Goes back over a step's update, then its event, then the step, and last its length."""

    def zero_cotangents(self, y_bar: jax.Array, end_bar: jax.Array | None) -> Cotangents:
        t_bar = jnp.zeros_like(self.loop.times[:, 0]) if end_bar is None else end_bar
        return super().zero_cotangents(y_bar, None)._replace(t=t_bar)

    @property
    def through_time(self) -> bool:
        problem = self.loop.problem
        if super().through_time or problem.num_events:
            return True
        jump_times = problem.functions.own_invariants("jump_time", self.invariants.perturbed)
        return any(x is not None for x in jump_times)

    def _over_step(self, old: Cotangents, step: Step) -> Cotangents:
        loop, needed, num_events = self.loop, self._needs(step), self.loop.problem.num_events
        cause = jnp.where(
            needed & (step.end.outputs <= self.outputs.last), step.reset.cause, NO_RESET
        )
        jumps = (
            step.start.jumps if step.start.jumps is None else zero_unless(needed, step.start.jumps)
        )
        segment = self._segment_if(needed, loop.segment(step))
        bars = old._replace(y=zero_unless(needed, old.y), t=zero_unless(needed, old.t))

        for number, name in self._functions(self.invariants.perturbed).updates.items():
            wanted = cause == number
            bars = when(wanted.any(), partial(self._over_update, name, wanted, step), bars)

        is_event = (cause != NO_RESET) & (cause < num_events)
        # Events are frequent, so the interpolant is worked out and transposed once for all uses.
        path, path_vjp = jax.vjp(loop.method.interpolant if num_events else lambda s: s, segment)
        t_bar = zero_unless(~is_event, bars.t)
        bar = jax.tree.map(jnp.zeros_like, path)._replace(t=t_bar, h=t_bar)
        if num_events:
            over_event = partial(self._over_event, step, path, is_event)
            bars, bar = when(is_event.any(), over_event, (bars, bar))
        if loop.num_outputs > 2 or jumps is not None:
            bar, times_bar = self._over_outputs(
                step._replace(accepted=needed), path, bar, bars.times
            )
            bars = bars._replace(times=times_bar)
        (bar,) = path_vjp(bar)
        bars = bars._replace(y=zero_unless(~is_event, bars.y))

        def clock(perturbed: Arrays, t: jax.Array) -> jax.Array:
            return self._functions(perturbed).clock(t, jumps)

        interpolated = is_event.any() | has_outputs(step, loop.num_outputs)
        bar, invariants_bar = self._over_stages(needed, segment, bars, bar, interpolated, clock)
        bars = bars._replace(y=select(needed, bar.y, old.y), invariants=invariants_bar)
        if not self.through_time:
            return bars._replace(t=old.t)

        def horizon(functions: ResetFunctions, times: jax.Array) -> jax.Array:
            return functions.horizon(loop.controller.horizon(times, segment.t), jumps)[0]

        horizon_bar = zero_unless(needed, step.reset.share * bar.h)
        bars, times_bar = self._pull_back(horizon, loop.times, horizon_bar, bars)
        t_bar = jnp.where(needed, bar.t - horizon_bar, old.t)
        return bars._replace(t=t_bar, times=bars.times + times_bar)

    def _over_update(
        self, name: str, wanted: jax.Array, step: Step, bars: Cotangents
    ) -> Cotangents:
        def update(functions: ResetFunctions, before: tuple[jax.Array, jax.Array]) -> jax.Array:
            y, t = before
            return functions.update(name, wanted, y, step.start.jumps if name == "jump" else t)

        bars, (y_bar, t_bar) = self._pull_back(update, (step.reset.y, step.end.t), bars.y, bars)
        return bars._replace(y=y_bar, t=bars.t + t_bar)

    def _over_event(
        self,
        step: Step,
        path: Interpolant,
        wanted: jax.Array,
        so_far: tuple[Cotangents, Interpolant],
    ) -> tuple[Cotangents, Interpolant]:
        """Turns the cotangents of an event's time and state into one of the step that held it.

        This is the transpose of `ResetFunctions.event`, with one pass over the interpolant. Since
        the condition stays 0, its time moves by minus the condition's change over its rate.
        """
        (bars, bar), t = so_far, zero_unless(wanted, step.end.t)
        y, slope = jax.jvp(path.at, [t], [jnp.ones_like(t)])
        y_bar, slope = zero_unless(wanted, bars.y), computed_once(slope)
        t_bar = zero_unless(wanted, bars.t) + (y_bar * slope).real.sum(1).astype(t.dtype)

        def condition(j: int, lanes: jax.Array, functions: ResetFunctions, at: Any) -> jax.Array:
            return functions.condition(j, lanes, *at)

        for j in range(self.loop.problem.num_events):
            at_root = wanted & step.reset.at_root & (step.reset.cause == j)
            own = partial(condition, j, at_root)
            along = partial(own, self._functions(self.invariants.perturbed))
            _, rate = jax.jvp(along, [(y, t)], [(slope, jnp.ones_like(t))])
            condition_bar = zero_unless(at_root, -t_bar / jnp.where(at_root, rate, 1))
            bars, (share, _) = self._pull_back(own, (y, t), condition_bar, bars)
            y_bar += share

        (share,) = jax.vjp(lambda path: path.at(t), path)[1](computed_once(y_bar))
        share = share._replace(t=share.t + zero_unless(~step.reset.at_root, t_bar))
        return bars, jax.tree.map(jnp.add, bar, share)

    def _pull_back(
        self, fn: Callable[..., Any], x: Any, result_bar: Any, bars: Cotangents
    ) -> tuple[Cotangents, Any]:
        """`bars` with the invariants' share of `fn(functions, x)` added, and `x`'s cotangent."""
        share, x_bar = self._vjp(lambda p, x: fn(self._functions(p), x), result_bar, x)
        total = jax.tree.map(lambda sum_, x: sum_ + x.astype(sum_.dtype), bars.invariants, share)
        return bars._replace(invariants=total), x_bar

    def _functions(self, perturbed: Arrays) -> ResetFunctions:
        return ResetFunctions(self.loop.problem, merge(perturbed, self.invariants.values))
