"""Trains the flow by matching, within a budget, and keeps what does best on held-out rows."""

import itertools
import math
import numbers
from collections.abc import Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

import haiku as hk
import jax
import numpy as np

from ..flows.checks import check_count
from .blocks import in_blocks
from .flow import Network
from .step import compile_within

_BATCH = 512
_RATE = 1e-2
_WARM_UP = 100  # The learning rate rises over this many steps.
_PATIENCE = 500  # The fewest steps without progress that end the training.
_HELD_OUT_DRAWS = 32 * _BATCH


class Rows(NamedTuple):
    """Scaled rows and their context."""

    z: np.ndarray
    context: np.ndarray


class Budget(NamedTuple):
    """The most steps to take, and the `time.monotonic()` at which to end. One may be infinite."""

    steps: float
    deadline: float

    @classmethod
    def from_now(cls, minutes: Any, steps: Any) -> "Budget":
        if minutes is None:
            minutes = 2 if steps is None else math.inf
        elif not (isinstance(minutes, numbers.Real) and 0 < float(minutes) < math.inf):
            raise ValueError(f"minutes must be a positive number, not {minutes!r}.")
        steps = math.inf if steps is None else check_count("steps", steps, 1)
        return cls(steps, monotonic() + 60 * float(minutes))


class Progress(NamedTuple):
    """The state of the training at one check of the held-out rows.

    Attributes:
        step: how many steps were taken.
        fraction: how much of the budget is spent.
        loss: the best held-out matching loss so far.
        params: the parameters with that loss. They are empty until they beat the identity flow.
    """

    step: int
    fraction: float
    loss: float
    params: hk.Params


def choose_network(columns: int) -> Network:
    """On a CPU a narrow field learns fastest, but it must be wide enough to carry the columns."""
    return Network(48 if columns <= 24 else 128, 5)


def train(
    network: Network, rows: Rows, held_out: Rows, budget: Budget, rng: np.random.Generator
) -> Iterator[Progress]:
    """Reports at each check of the held-out rows.

    The learning rate falls to 0 over the budget. When the held-out loss stalls, training goes back
    to its best state with a lower rate, and when it stalls again, training ends.
    """
    if monotonic() >= budget.deadline:
        return

    def batch() -> tuple[np.ndarray, ...]:
        return _draw(rows, rng.integers(len(rows.z), size=_BATCH // 2), rng)

    compiled = compile_within(budget.deadline - monotonic(), network, rng.integers(2**31), batch())
    if compiled is None:
        return
    check, state = _held_out_check(compiled.losses, held_out, rng), compiled.start
    best = state
    identity = losses = check(state.average)
    params: hk.Params = {}
    peak, least = _RATE, losses.mean()
    next_check, stall, reserve, start = 10, _PATIENCE, 0.0, monotonic()
    for step in itertools.count(1):
        if (now := monotonic()) >= budget.deadline:
            return
        fraction = max((step - 1) / budget.steps, (now - start) / (budget.deadline - start))
        rate = peak * min(1, step / _WARM_UP) * (1 - fraction)
        # The average spans the last tenth of the steps so far.
        state = jax.block_until_ready(compiled.step(state, batch(), rate, 10 / (step + 9)))
        now = monotonic()
        is_last = step >= budget.steps or now + reserve >= budget.deadline
        if step < next_check and not is_last:
            continue
        losses, patience = check(state.average), max(_PATIENCE, step // 2)
        if losses.mean() < least:
            best, least, stall, gains = state, losses.mean(), step + patience, identity - losses
            # The best of many checks is likely to be a little ahead by chance alone.
            if params or gains.mean() > 2 * gains.std() / math.sqrt(len(gains)):
                params = jax.device_get(state.average)
        # The last check must fit before the deadline, even if the machine gets busier.
        reserve, next_check = 3 * (monotonic() - now), step + max(10, step // 20)
        yield Progress(step, fraction, least, params)
        if is_last or (step >= stall and peak < _RATE):
            return
        if step >= stall:
            state, peak, stall = best._replace(params=best.average), _RATE / 5, step + patience


def _held_out_check(
    losses_of: Callable[..., Any], held_out: Rows, rng: np.random.Generator
) -> Callable[[hk.Params], np.ndarray]:
    """Gives each held-out row's loss, always with the same noise, so that checks compare well."""
    owners = np.arange(_HELD_OUT_DRAWS // 2) % len(held_out.z)
    draws, owners = _draw(held_out, owners, rng), np.tile(owners, 2)

    def check(params: hk.Params) -> np.ndarray:
        losses = in_blocks(partial(losses_of, params), _BATCH, *draws)
        return np.bincount(owners, losses) / np.bincount(owners)

    return check


def _draw(rows: Rows, chosen: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each chosen row twice, at one time and with opposite noises, whose errors largely cancel.

    Most times are near 0, where the density's detail takes shape.
    """
    z, context = rows.z[chosen], rows.context[chosen]
    noise = rng.standard_normal(z.shape, np.float32)
    times = rng.random(len(z), np.float32) ** 2
    pairs = (z, z), (context, context), (noise, -noise), (times, times)
    return tuple(map(np.concatenate, pairs))
