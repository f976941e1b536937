"""Trains by flow matching within a budget, and keeps the parameters with the best held-out loss."""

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
_PATIENCE = 500  # The minimum number of steps without improvement that counts as a plateau.
_HELD_OUT_DRAWS = 32 * _BATCH


class Rows(NamedTuple):
    """Scaled rows and their context."""

    z: np.ndarray
    context: np.ndarray


class Budget(NamedTuple):
    """The step limit, and the deadline in `time.monotonic()` seconds. Either may be infinite."""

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
    """The state of training at one evaluation of the held-out loss.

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
    """Chooses a size. A narrow field learns fastest on a CPU, but more columns need more width."""
    return Network(48 if columns <= 24 else 128, 5)


def train(
    network: Network, rows: Rows, held_out: Rows, budget: Budget, rng: np.random.Generator
) -> Iterator[Progress]:
    """Trains the flow, and yields the progress at each evaluation of the held-out loss.

    The learning rate decays to 0 over the budget. When the held-out loss plateaus, training returns
    to its best state with a lower learning rate. At the second plateau, training ends.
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
    peak, best_loss = _RATE, losses.mean()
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
        if losses.mean() < best_loss:
            best, best_loss, stall, gains = state, losses.mean(), step + patience, identity - losses
            # The best of many evaluations is likely to beat the identity slightly by chance, so
            # require a gain of two standard errors.
            if params or gains.mean() > 2 * gains.std() / math.sqrt(len(gains)):
                params = jax.device_get(state.average)
        # The last check must fit before the deadline, even if the machine gets busier.
        reserve, next_check = 3 * (monotonic() - now), step + max(10, step // 20)
        yield Progress(step, fraction, best_loss, params)
        if is_last or (step >= stall and peak < _RATE):
            return
        if step >= stall:
            state, peak, stall = best._replace(params=best.average), _RATE / 5, step + patience


def _held_out_check(
    losses_of: Callable[..., Any], held_out: Rows, rng: np.random.Generator
) -> Callable[[hk.Params], np.ndarray]:
    """Returns a function that computes each held-out row's loss.

    The noise is fixed, so that successive evaluations are comparable.
    """
    owners = np.arange(_HELD_OUT_DRAWS // 2) % len(held_out.z)
    draws, owners = _draw(held_out, owners, rng), np.tile(owners, 2)

    def check(params: hk.Params) -> np.ndarray:
        losses = in_blocks(partial(losses_of, params), _BATCH, *draws)
        return np.bincount(owners, losses) / np.bincount(owners)

    return check


def _draw(rows: Rows, chosen: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Draws a batch of antithetic pairs: each row twice, at the same time, with opposite noise.

    The errors within a pair largely cancel. Most times are near 0, where the fine detail of the
    density forms.
    """
    z, context = rows.z[chosen], rows.context[chosen]
    noise = rng.standard_normal(z.shape, np.float32)
    times = rng.random(len(z), np.float32) ** 2
    pairs = (z, z), (context, context), (noise, -noise), (times, times)
    return tuple(map(np.concatenate, pairs))
