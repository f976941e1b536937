"""One step of flow matching with Muon, compiled without overrunning a time limit."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from threading import TIMEOUT_MAX
from typing import Any, NamedTuple

import haiku as hk
import jax

from ..flows.checks import promoting
from .flow import Network


class State(NamedTuple):
    """The parameters, their moving average, and the optimiser's state."""

    params: Any
    average: Any
    moments: Any


class Compiled(NamedTuple):
    """The initial state and the compiled functions for training.

    Attributes:
        start: the initial state.
        losses: maps `(params, *batch)` to the loss of each row.
        step: maps `(state, batch, learning rate, moving-average weight)` to the next state.
    """

    start: State
    losses: Callable[..., jax.Array]
    step: Callable[..., State]


def compile_within(seconds: float, network: Network, seed: Any, batch: Any) -> Compiled | None:
    """Compiles the training functions, or returns `None` if that takes more than `seconds`.

    XLA cannot be interrupted, so the compilation then finishes in a background thread.
    """
    pool = ThreadPoolExecutor(1)
    job = pool.submit(_compile, network, seed, batch)
    pool.shutdown(wait=False)
    wait([job], min(seconds, TIMEOUT_MAX))
    return job.result() if job.done() else None


def _compile(network: Network, seed: Any, batch: Any) -> Compiled:
    with jax.enable_x64(False), promoting():
        state = _start(network, seed, batch)
        losses = _apply.lower(network, state.params, *batch).compile()
        return Compiled(state, losses, _step.lower(network, state, batch, 0.0, 0.0).compile())


def _matching_losses(network: Network, z: Any, context: Any, noise: Any, times: Any) -> jax.Array:
    cnf = network.for_matching()
    return cnf.matching_loss(z, context=context, noise=noise, times=times[None], per_row=True)


_losses: Any = hk.without_apply_rng(hk.transform(_matching_losses))


def _optimizer() -> Any:
    import optax

    return optax.contrib.muon(1.0, consistent_rms=0.2, weight_decay=0.1)


@partial(jax.jit, static_argnums=0)
def _start(network: Network, seed: Any, batch: Any) -> State:
    params = _losses.init(jax.random.key(seed), network, *batch)
    return State(params, params, _optimizer().init(params))


@partial(jax.jit, static_argnums=0)
def _apply(network: Network, params: hk.Params, *batch: Any) -> jax.Array:
    return _losses.apply(params, network, *batch)


@partial(jax.jit, static_argnums=0)
def _step(network: Network, state: State, batch: Any, rate: float, weight: float) -> State:
    gradient = jax.grad(lambda p: _losses.apply(p, network, *batch).mean())(state.params)
    changes, moments = _optimizer().update(gradient, state.moments, state.params)
    params = jax.tree.map(lambda p, change: p + rate * change, state.params, changes)
    average = jax.tree.map(lambda a, p: a + weight * (p - a), state.average, params)
    return State(params, average, moments)
