"""Trains the flow by matching, within a budget, and keeps what does best on held-out rows."""

import itertools
import math
import time
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import haiku as hk
import jax
import numpy as np

from ..flows.checks import promoting
from .blocks import in_blocks
from .flow import Network

_BATCH = 512
_RATE = 1e-2
_WARM_UP = 100  # The learning rate rises over this many steps.
_PATIENCE = 500  # The fewest steps without progress that end the training.
_HELD_OUT_DRAWS = 32 * _BATCH
_POWER = 2
_DECAY = 0.0


class Rows(NamedTuple):
    """Scaled rows and their context."""

    z: np.ndarray
    context: np.ndarray


class Budget(NamedTuple):
    """The most steps to take, and the `time.monotonic()` at which to end. One may be infinite."""

    steps: float
    deadline: float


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
    return Network(48 if columns <= 24 else 128, 5)


def train(
    network: Network, rows: Rows, held_out: Rows, budget: Budget, rng: np.random.Generator
) -> Iterator[Progress]:
    """Reports at each check. It ends with the budget, or when the held-out loss stops falling."""
    if time.monotonic() >= budget.deadline:
        return
    owners = np.arange(_HELD_OUT_DRAWS // 2) % len(held_out.z)
    draws, owners = _draw(held_out, owners, rng), np.tile(owners, 2)

    def check(params: hk.Params) -> np.ndarray:
        losses = in_blocks(partial(_held_out_losses, network, params), _BATCH, *draws)
        return np.bincount(owners, losses) / np.bincount(owners)

    def batch() -> tuple[np.ndarray, ...]:
        return _draw(rows, rng.integers(len(rows.z), size=_BATCH // 2), rng)

    state = _start(network, rng.integers(2**31), batch())
    if time.monotonic() >= budget.deadline:
        return
    identity = check(state.average)
    best, best_step, next_check = Progress(0, 0, identity.mean(), {}), 0, 10
    start, reserve = time.monotonic(), 0.0
    for step in itertools.count(1):
        now = time.monotonic()
        if now >= budget.deadline:
            return
        fraction = max((step - 1) / budget.steps, (now - start) / (budget.deadline - start))
        rate = _RATE * min(1, step / _WARM_UP) * (1 - fraction)
        # The average spans the last tenth of the steps so far.
        state = jax.block_until_ready(_step(network, state, batch(), rate, 10 / (step + 9)))
        now = time.monotonic()
        is_last = step >= budget.steps or now + reserve >= budget.deadline
        if step < next_check and not is_last:
            continue
        losses = check(state.average)
        if losses.mean() < best.loss:
            # The best of many checks is likely to be a little ahead by chance alone.
            gains = identity - losses
            is_real = best.params or gains.mean() > 2 * gains.std() / math.sqrt(len(gains))
            params = jax.device_get(state.average) if is_real else {}
            best, best_step = Progress(step, fraction, losses.mean(), params), step
        reserve, next_check = 3 * (time.monotonic() - now), step + max(10, step // 20)
        yield best._replace(step=step, fraction=fraction)
        if is_last or step > best_step + max(_PATIENCE, best_step):
            return


def _draw(rows: Rows, chosen: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Each chosen row twice, at one time and with opposite noises, whose errors largely cancel.

    Most times are near 0, where the density's detail takes shape.
    """
    z, context = rows.z[chosen], rows.context[chosen]
    noise = rng.standard_normal(z.shape, np.float32)
    times = rng.random(len(z), np.float32) ** _POWER
    pairs = (z, z), (context, context), (noise, -noise), (times, times)
    return tuple(map(np.concatenate, pairs))


class _State(NamedTuple):
    params: Any
    average: Any
    moments: Any


@hk.without_apply_rng
@hk.transform
def _losses(network: Network, z: Any, context: Any, noise: Any, times: Any) -> jax.Array:
    cnf = network.for_matching()
    return cnf.matching_loss(z, context=context, noise=noise, times=times[None], per_row=True)


def _optimizer() -> Any:
    import optax

    return optax.contrib.muon(1.0, consistent_rms=0.2, weight_decay=_DECAY)


@partial(jax.jit, static_argnums=0)
def _start(network: Network, seed: Any, batch: Any) -> _State:
    params = _losses.init(jax.random.key(seed), network, *batch)
    return _State(params, params, _optimizer().init(params))


@partial(jax.jit, static_argnums=0)
def _held_out_losses(network: Network, params: hk.Params, *batch: Any) -> jax.Array:
    return _losses.apply(params, network, *batch)


@partial(jax.jit, static_argnums=0)
@promoting()
def _step(network: Network, state: _State, batch: Any, rate: float, weight: float) -> _State:
    gradient = jax.grad(lambda p: _losses.apply(p, network, *batch).mean())(state.params)
    changes, moments = _optimizer().update(gradient, state.moments, state.params)
    params = jax.tree.map(lambda p, change: p + rate * change, state.params, changes)
    average = jax.tree.map(lambda a, p: a + weight * (p - a), state.average, params)
    return _State(params, average, moments)
