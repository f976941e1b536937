"""A run's closing stage, which fits two parts to codes that no longer move.

The prior learns the codes of the training shapes far better than the latent flow can while the
encoder is changing. The completer, a copy of the encoder, learns a shape's code from a part of it.
"""

import contextlib
import dataclasses
import logging
import math
import operator
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..config import Config, TrainingConfig
from ..data import Shape
from ..errors import UserError
from ..model import PointFlow, Weights, draw_weights
from ..storage import checkpoints, closings, runs
from . import devices
from .bank import Coded, make_bank
from .loop import OnProgress
from .optimizer import learning_rate, make_optimizer
from .signals import Interrupted, deferred_signals
from .state import Progress

_FEWEST_STEPS = 300  # unless the run itself had fewer
_MOST_STEPS = 100_000  # An interrupted fit is lost, so it must not take days.
_BEST_SHARE = 0.2  # of the stage, for a best checkpoint that is not the last

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """One of the two things to fit."""

    loss: Callable[..., jax.Array]  # of the model and a batch
    batch: Callable[[Coded, np.random.Generator], tuple]
    first_weights: Callable[[Config, Weights, Coded, Weights | None], Weights]
    options: TrainingConfig  # of which those for the optimiser count


class Length(NamedTuple):
    """A fit ends when both have been reached, or at `_MOST_STEPS`."""

    steps: int
    until: float = -math.inf  # a `time.monotonic()`


def close(
    run: Path,
    settings: runs.Settings,
    last: Weights,
    shapes: Sequence[Shape],
    labels: np.ndarray,
    progress: Progress,
    on_progress: OnProgress,
) -> Weights:
    """The closing weights for `last`. Fits and stores any that it or the best checkpoint lacks.

    Every host fits its own, and the first stores them. Nothing is kept of an interrupted fit.
    """
    config, began = settings.config, time.monotonic()
    models = _last_and_best(run, last) if jax.process_index() == 0 else [last]
    found = [closings.load(run, model) for model in models]
    if found[0] is not None and None not in found:
        return found[0]
    parts = [_COMPLETER] * (not config.dataset.per_shape) + [_PRIOR] * config.model.latent_flow
    if not parts:
        return Weights({}, {})
    _log.info("Closing stage: fitting the prior and completion to the finished codes.")
    shares = (1 - _BEST_SHARE, _BEST_SHARE) if len(models) > 1 else (1.0,)

    def report(index: int, done: float) -> None:
        if jax.process_index() == 0:
            closed = sum(shares[:index]) + shares[index] * done
            on_progress(vars(progress) | {"done": 1.0, "closing": closed})

    with deferred_signals() as signals:
        bank = make_bank(shapes, labels, settings.normalisation, config)
        fitters = [_Fitter(part, config, i, signals) for i, part in enumerate(parts)]
        for i, model in enumerate(models):
            if found[i] is not None:
                continue
            length = _length(config, progress.step, shares[i], began)
            fit = partial(_Fitter.fit, model=model, start=found[0], length=length)
            coded = bank.coded(config, model)
            closing = _side_by_side(fitters, partial(fit, coded=coded), partial(report, i))
            if signals:
                raise Interrupted(signals[0], progress.step)
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(closing)):
                raise UserError(
                    f"{run} is trained and saved, but its closing stage met a non-finite value. "
                    "Train a new one with a lower `training.learning_rate=`."
                )
            if jax.process_index() == 0:
                closings.save(run, model, closing, keep=models)
            found[i], began = closing, time.monotonic()
    report(len(models) - 1, 1.0)
    assert found[0] is not None
    return found[0]


def _side_by_side(
    fitters: Sequence["_Fitter"],
    fit: Callable[["_Fitter"], Weights],
    report: Callable[[float], None],
) -> Weights:
    """Runs each fit in a thread, and reports the slowest one's progress once a second."""
    with ThreadPoolExecutor(len(fitters)) as pool:
        fits = [pool.submit(fit, fitter) for fitter in fitters]
        try:
            while wait(fits, timeout=1).not_done:
                report(min(fitter.done for fitter in fitters))
        except BaseException:  # from the caller's function, which must not wait for the fits
            for fitter in fitters:
                fitter.abandoned = True
            raise
    return reduce(operator.or_, (future.result() for future in fits))


def _last_and_best(run: Path, last: Weights) -> list[Weights]:
    with contextlib.suppress(UserError):  # a damaged one, which has been logged
        if arrays := checkpoints.restore(run / runs.BEST):
            best = checkpoints.unpack(arrays)
            return [last] if closings.name_of(best) == closings.name_of(last) else [last, best]
    return [last]


def _length(config: Config, steps: int, share: float, began: float) -> Length:
    fewest = math.ceil(share * min(steps, _FEWEST_STEPS))
    share *= config.training.closing
    if config.unit == "minutes":
        return Length(fewest, began + 60 * config.length * share)
    # A step here costs about half of one before.
    return Length(max(fewest, round(2 * steps * share)))


class _Fitter:
    """Trains one part, on a device of its own if there is one."""

    def __init__(self, part: Part, config: Config, index: int, signals: Sequence[int]):
        self._part, self._config, self._signals = part, config, signals
        self.done, self.abandoned = 0.0, False  # for the thread that waits
        self._device = jax.local_devices()[index % jax.local_device_count()]
        self._rng = np.random.default_rng([config.seed, index, 2])
        forward = hk.transform_with_state(lambda *batch: part.loss(PointFlow(config.model), *batch))
        self._optimizer = make_optimizer(part.options)

        def step(weights: Weights, moments: Any, batch: tuple, updates: Any, done: Any) -> Any:
            rate = learning_rate(part.options, updates, done)
            grads, state = jax.grad(forward.apply, has_aux=True)(*weights, None, *batch)
            direction, moments = self._optimizer.update(grads, moments, weights.params)
            return Weights(optax.tree.add_scale(weights.params, -rate, direction), state), moments

        options = devices.compiler_options()
        self._step = jax.jit(step, donate_argnums=(0, 1), compiler_options=options)

    def fit(
        self, *, model: Weights, coded: Coded, start: Weights | None, length: Length
    ) -> Weights:
        """`start` holds what was fitted to other weights of the same run."""
        self.done = 0.0
        weights = self._part.first_weights(self._config, model, coded, start)
        if start is not None:
            weights = weights._replace(params={name: start.params[name] for name in weights.params})
        moments = jax.jit(self._optimizer.init)(weights.params)
        weights, moments = jax.device_put((weights, moments), self._device)
        step, began = 0, math.inf
        batch = self._part.batch(coded, self._rng)
        while self.done < 1 and not (self._signals or self.abandoned):
            fitted = self._step(weights, moments, batch, np.int32(step), np.float32(self.done))
            batch = self._part.batch(coded, self._rng)  # while the device works
            weights, moments = jax.block_until_ready(fitted)
            step += 1
            now = time.monotonic()
            began = min(began, now)  # after compiling
            clock = (now - began) / (length.until - began) if now < length.until else 1
            self.done = max(min(step / length.steps, clock), step / _MOST_STEPS)
        return jax.device_get(weights)


def _prior_loss(net: PointFlow, codes: jax.Array, labels: jax.Array, keys: jax.Array) -> jax.Array:
    keys = jax.random.wrap_key_data(keys, impl="threefry2x32")
    context = labels if labels.size else None
    return net.prior.matching_loss(codes[:, None], context, keys, 1, is_training=False).mean()


def _first_prior(config: Config, model: Weights, coded: Coded, start: Weights | None) -> Weights:
    """Its flow sees codes along their principal axes, each divided by the root of its deviation.

    Undivided, it would neglect the axes that vary little. Whitened, it would spend itself on them.
    """

    def use(net: PointFlow) -> None:
        labels = jnp.asarray(coded.bank.labels[:1])
        net.prior(jnp.asarray(coded.codes[:1]), labels if labels.size else None)

    weights, codes = draw_weights(config.model, use, config.seed), coded.unstretched
    if start is None:
        covariance = np.atleast_2d(np.cov(codes.T, bias=True))
        axes = np.linalg.eigh(covariance).eigenvectors.astype(codes.dtype)
    else:  # whose parameters suit only their own axes
        axes = np.asarray(start.state["prior/rotation"]["axes"])
    mean, deviation = (codes @ axes).mean(axis=0), (codes @ axes).std(axis=0)
    deviation += 0.01 * deviation.mean()  # Few shapes leave some axes without any.
    state = {
        "prior/rotation": {"axes": axes},
        "prior/norm_0": {"mean": mean, "var": deviation * deviation.mean()},
    }
    return weights | Weights({}, state)


def _completer_loss(net: PointFlow, parts: jax.Array, codes: jax.Array) -> jax.Array:
    errors = net.completer(parts, is_training=True).mean - codes
    return jnp.sqrt(jnp.square(errors).sum(-1) + 1e-8).mean()


def _first_completer(config: Config, model: Weights, *_: Any) -> Weights:
    def copied(tree: Any) -> Any:
        own = (name for name in tree if name.startswith("encoder/") and "/logvar" not in name)
        return {name.replace("encoder", "completer", 1): tree[name] for name in own}

    return Weights(copied(model.params), copied(model.state))


_ADAM = TrainingConfig(learning_rate=3e-3, warmup_steps=20, decay_start=0.3)
_MUON = dataclasses.replace(_ADAM, optimizer="muon", weight_decay=0.01)
_PRIOR = Part(_prior_loss, Coded.for_prior, _first_prior, _ADAM)
_COMPLETER = Part(_completer_loss, Coded.for_completer, _first_completer, _MUON)
