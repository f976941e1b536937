"""Backpropagates through the reset at the end of a step: first its update, then its event."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from .._jax.arrays import zero_unless
from .._jax.manual_axes import when
from .._jax.synchronisation import when_needed
from .._loop.resets import NO_RESET, ResetFunctions
from .._loop.state import Step
from .._methods.base import Interpolant
from .cotangents import Cotangents, Differentiable


def over_updates(
    functions: Differentiable, step: Step, cause: jax.Array, bars: Cotangents
) -> Cotangents:
    """Returns the cotangents before each lane's update, given the cotangents after it."""

    def over_update(name: str, wanted: jax.Array, bars: Cotangents) -> Cotangents:
        def update(functions: ResetFunctions, before: tuple[jax.Array, jax.Array]) -> jax.Array:
            y, t = before
            return functions.update(name, wanted, y, step.start.jumps if name == "jump" else t)

        (y_bar, t_bar), bars = functions.pull_back(update, (step.reset.y, step.end.t), bars.y, bars)
        return bars._replace(y=y_bar, t=None if bars.t is None else bars.t + t_bar)

    for number, name in functions.problem.updates.items():
        wanted = cause == number
        bars = when(wanted.any(), partial(over_update, name, wanted), bars)
    return bars._replace(memory=jax.tree.map(partial(zero_unless, cause == NO_RESET), bars.memory))


def over_event(
    functions: Differentiable, step: Step, path: Interpolant, wanted: jax.Array, bars: Cotangents
) -> tuple[Cotangents, Interpolant]:
    """Pulls the cotangents of an event's time and state back to the step's interpolant.

    This is the transpose of `ResetFunctions.event`, with one pass over the interpolant. Since the
    condition stays 0, the event's time changes by minus the change in the condition divided by the
    condition's rate of change.
    """
    fixed = ResetFunctions(functions.problem, functions.invariants.values)

    def condition(j: int, lanes: jax.Array, functions: ResetFunctions, at: Any) -> jax.Array:
        return functions.condition(j, step.reset.cause, lanes, *at)

    def transposed(given: tuple[Cotangents, Interpolant]) -> tuple[Cotangents, Interpolant]:
        bars, t = given[0], zero_unless(wanted, step.end.t)
        y, slope = jax.jvp(partial(path.at, lag=step.end.lag), [t], [jnp.ones_like(t)])
        y_bar = zero_unless(wanted, bars.y)
        t_bar = zero_unless(wanted, bars.t) + (y_bar * slope).real.sum(1).astype(t.dtype)
        for j, lanes in fixed.roots(step.reset.cause):
            at_root = wanted & step.reset.at_root & lanes
            own = partial(condition, j, at_root)
            _, rate = jax.jvp(partial(own, fixed), [(y, t)], [(slope, jnp.ones_like(t))])
            condition_bar = zero_unless(at_root, -t_bar / jnp.where(at_root, rate, 1))
            (through_condition, _), bars = functions.pull_back(own, (y, t), condition_bar, bars)
            y_bar += through_condition

        (bar,) = jax.vjp(lambda path: path.at(t, step.end.lag), path)[1](y_bar)
        return bars, bar._replace(t=bar.t + zero_unless(~step.reset.at_root, t_bar))

    bars, bar = when_needed(wanted.any(), transposed, (bars, jax.tree.map(jnp.zeros_like, path)))
    return bars._replace(y=zero_unless(~wanted, bars.y), t=zero_unless(~wanted, bars.t)), bar
