"""A run's closing stage, which fits the prior and the completer to the frozen encoder's codes.

The prior learns the codes of the training shapes far better than the latent flow can while the
encoder is changing. The completer, a copy of the encoder, learns to predict a shape's code from a
partial scan.
"""

import dataclasses
import json
import logging
import math
import operator
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial, reduce
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..config import Config, TrainingConfig
from ..data import Shape
from ..errors import UserError
from ..model import PointFlow, Weights, draw_weights, transform
from ..progress import T
from ..storage import checkpoints, closings, runs
from . import devices
from .bank import Coded, make_bank
from .loop import OnProgress
from .optimizer import learning_rate, make_optimizer
from .signals import Interrupted, deferred_signals
from .state import Progress, check_fit, filled, named

_MIN_STEPS = 300  # unless the run itself had fewer
_MAX_STEPS = 100_000  # so that the stage of a long run does not take days
_BEST_FRACTION = 0.2  # the fraction of the stage for a best checkpoint that is not the last
_RNG_BYTES = 256  # room for a generator's state, as JSON

_log = logging.getLogger(__name__)


class Part(NamedTuple):
    """A network that the closing stage fits: the prior or the completer."""

    name: str
    loss: Callable[..., jax.Array]  # a function of the model and a batch
    batch: Callable[[Coded, np.random.Generator], tuple]
    initial_weights: Callable[[Config, Weights, Coded, Weights | None], Weights]
    options: TrainingConfig  # only the optimiser's options are used


class Length(NamedTuple):
    """A fit ends when both `steps` and `until` have been reached, or at `_MAX_STEPS`."""

    steps: int
    until: float = -math.inf  # a `time.monotonic()`


class FitState(NamedTuple):
    """The state that the fit of a part needs in order to resume."""

    raw: Weights
    optimizer: optax.OptState
    step: int
    done: float
    rng: np.ndarray  # the state of the generator of batches


def close(
    run: Path,
    settings: runs.Settings,
    last: Weights,
    shapes: Sequence[Shape],
    labels: np.ndarray,
    progress: Progress,
    save_every: float,
    on_progress: OnProgress,
) -> Weights:
    """Returns the closing weights for `last`. Fits any that `last` or the best checkpoint lacks.

    Every host fits its own copy, and the first host stores the result. It also saves the state of
    the fit every `save_every` seconds and after a signal, and a later call resumes from that state.
    """
    config, began, first_host = settings.config, time.monotonic(), jax.process_index() == 0
    models = _last_and_best(run, last) if first_host else [last]
    found = [_unless_damaged(closings.load, run, model) for model in models]
    if found[0] is not None and None not in found:
        return found[0]
    parts = [_COMPLETER] * (not config.dataset.per_shape) + [_PRIOR] * config.model.latent_flow
    if not parts:
        return Weights({}, {})
    _log.info("Closing stage: fitting the prior and completion to the finished codes.")
    fractions = (1 - _BEST_FRACTION, _BEST_FRACTION) if len(models) > 1 else (1.0,)

    def report(index: int, done: float) -> None:
        if first_host:
            closed = sum(fractions[:index]) + fractions[index] * done
            on_progress(vars(progress) | {"done": 1.0, "closing": closed})

    with deferred_signals() as signals:
        bank = make_bank(shapes, labels, settings.normalisation, config)
        fitters = [_Fitter(part, config, i, signals) for i, part in enumerate(parts)]
        for i, model in enumerate(models):
            if found[i] is not None:
                continue
            coded = bank.coded(config, model)
            saved = _unless_damaged(closings.load_unfinished, run, model) or {}
            for fitter in fitters:
                fitter.begin(model, coded, found[0], saved)
            length = _length(config, progress.step, fractions[i], began, _done(fitters))
            while _done(fitters) < 1:
                if signals:
                    raise Interrupted(signals[0], progress.step)
                _fit_in_parallel(fitters, length, time.monotonic() + save_every, partial(report, i))
                if first_host and _done(fitters) < 1:
                    arrays = reduce(operator.or_, (fitter.arrays() for fitter in fitters))
                    closings.save_unfinished(run, model, arrays)
                    report(i, _done(fitters))
            closing = reduce(operator.or_, (jax.device_get(f.state.raw) for f in fitters))
            if not all(np.isfinite(x).all() for x in jax.tree.leaves(closing)):
                raise UserError(
                    f"{run} is trained and saved, but its closing stage met a non-finite value. "
                    "Train a new run with a lower `training.learning_rate=`."
                )
            if first_host:
                closings.save(run, model, closing)
            found[i], began = closing, time.monotonic()
    if signals:
        raise Interrupted(signals[0], progress.step)
    report(len(models) - 1, 1.0)
    assert found[0] is not None
    return found[0]


def _done(fitters: Sequence["_Fitter"]) -> float:
    return min(fitter.state.done for fitter in fitters)


def _fit_in_parallel(
    fitters: Sequence["_Fitter"], length: Length, pause: float, report: Callable[[float], None]
) -> None:
    """Runs each fit in a thread, and reports the slowest one's progress once a second."""
    with ThreadPoolExecutor(len(fitters)) as pool:
        fits = [pool.submit(fitter.fit, length=length, pause=pause) for fitter in fitters]
        try:
            while wait(fits, timeout=1).not_done:
                report(_done(fitters))
        except BaseException:  # raised by the callback; it must not wait for the fits
            for fitter in fitters:
                fitter.abandoned = True
            raise
    for future in fits:
        future.result()  # This raises the error of a fit that failed.


def _unless_damaged(load: Callable[[Path, Weights], T], run: Path, model: Weights) -> T | None:
    try:
        return load(run, model)
    except UserError:
        _log.warning(f"The stored closing stage of {run} is damaged, so it is fitted again.")
        return None


def _last_and_best(run: Path, last: Weights) -> list[Weights]:
    best = checkpoints.unpack(arrays) if (arrays := runs.read_best(run)) else last
    return [last] if checkpoints.name_of(best) == checkpoints.name_of(last) else [last, best]


def _length(config: Config, steps: int, fraction: float, began: float, done: float) -> Length:
    """The length of a fit. One that resumes from `done` gets the time that was left."""
    fewest = math.ceil(fraction * min(steps, _MIN_STEPS))
    fraction *= config.training.closing
    if config.unit == "minutes":
        return Length(fewest, began + 60 * config.length * fraction * (1 - done))
    # A closing step costs about half as much as a main training step.
    return Length(max(fewest, round(2 * steps * fraction)))


class _Fitter:
    """Trains one part, on a device of its own if there is one."""

    def __init__(self, part: Part, config: Config, index: int, signals: Sequence[int]):
        self._part, self._config, self._index, self._signals = part, config, index, signals
        self.abandoned = False  # set by the thread that waits
        self._device = jax.local_devices()[index % jax.local_device_count()]
        forward = transform(config.model, part.loss)
        self._optimizer = make_optimizer(part.options)

        def step(weights: Weights, moments: Any, batch: tuple, updates: Any, done: Any) -> Any:
            rate = learning_rate(part.options, updates, done)
            grads, state = jax.grad(forward.apply, has_aux=True)(*weights, None, *batch)
            direction, moments = self._optimizer.update(grads, moments, weights.params)
            return Weights(optax.tree.add_scale(weights.params, -rate, direction), state), moments

        options = devices.compiler_options()
        self._step = jax.jit(step, donate_argnums=(0, 1), compiler_options=options)

    def begin(
        self, model: Weights, coded: Coded, start: Weights | None, saved: checkpoints.Arrays
    ) -> None:
        """Sets up a fit, from `start` (fitted to another checkpoint) or from `saved` `arrays`."""
        weights = self._part.initial_weights(self._config, model, coded, start)
        if start is not None:
            weights = weights._replace(params={name: start.params[name] for name in weights.params})
        self._coded, self._rng = coded, np.random.default_rng([self._config.seed, self._index, 2])
        moments = jax.jit(self._optimizer.init)(weights.params)
        state = FitState(weights, moments, 0, 0.0, _state_of(self._rng))
        prefix = f"{self._part.name}:"
        if own := {k.removeprefix(prefix): v for k, v in saved.items() if k.startswith(prefix)}:
            try:
                check_fit(own, named(state))
                state = filled(state, own)
            except ValueError as error:  # from another version of optax
                _log.warning(f"The {self._part.name} is fitted from the start again: {error}.")
        self._rng.bit_generator.state = json.loads(state.rng.tobytes())
        weights, moments = jax.device_put((state.raw, state.optimizer), self._device)
        self.state = FitState(weights, moments, int(state.step), float(state.done), state.rng)
        self._resumed_at, self._began = self.state.done, math.inf
        self._batch = self._part.batch(coded, self._rng)

    def fit(self, *, length: Length, pause: float) -> None:
        """Trains until the end, a signal, or the time `pause`, a `time.monotonic()` value."""
        while self.state.done < 1 and not (self._signals or self.abandoned):
            weights, moments, step, done, _ = self.state
            fitted = self._step(weights, moments, self._batch, np.int32(step), np.float32(done))
            rng = _state_of(self._rng)  # A resumed fit draws the next batch again.
            self._batch = self._part.batch(self._coded, self._rng)  # while the device works
            weights, moments = jax.block_until_ready(fitted)
            step, now = step + 1, time.monotonic()
            self._began = began = min(self._began, now)  # after compiling
            clock = 1.0
            if now < length.until:
                clock -= (1 - self._resumed_at) * (length.until - now) / (length.until - began)
            done = max(min(step / length.steps, clock), step / _MAX_STEPS)
            self.state = FitState(weights, moments, step, done, rng)
            if now >= pause:
                return

    def arrays(self) -> checkpoints.Arrays:
        return {f"{self._part.name}:{key}": value for key, value in named(self.state).items()}


def _state_of(rng: np.random.Generator) -> np.ndarray:
    return np.frombuffer(json.dumps(rng.bit_generator.state).ljust(_RNG_BYTES).encode(), np.uint8)


def _prior_loss(net: PointFlow, codes: jax.Array, labels: jax.Array, keys: jax.Array) -> jax.Array:
    keys = jax.random.wrap_key_data(keys, impl="threefry2x32")
    context = labels if labels.size else None
    return net.prior.matching_loss(codes[:, None], context, keys, 1, is_training=False).mean()


def _initial_prior(config: Config, model: Weights, coded: Coded, start: Weights | None) -> Weights:
    """Initialises the prior, which sees the codes along their principal axes.

    Each axis is divided by the square root of its standard deviation. Without scaling, the prior
    would neglect the low-variance axes. With full whitening, it would waste capacity on them.
    """

    def use(net: PointFlow) -> None:
        labels = jnp.asarray(coded.bank.labels[:1])
        net.prior(jnp.asarray(coded.codes[:1]), labels if labels.size else None)

    weights, codes = draw_weights(config.model, use, config.seed), coded.unstretched
    if start is None:
        covariance = np.atleast_2d(np.cov(codes.T, bias=True))
        axes = np.linalg.eigh(covariance).eigenvectors.astype(codes.dtype)
    else:  # the parameters in `start` suit only their own axes
        axes = np.asarray(start.state["prior/rotation"]["axes"])
    mean, deviation = (codes @ axes).mean(axis=0), (codes @ axes).std(axis=0)
    deviation += 0.01 * deviation.mean()  # With few shapes, some axes have no variance.
    state = {
        "prior/rotation": {"axes": axes},
        "prior/norm_0": {"mean": mean, "var": deviation * deviation.mean()},
    }
    return weights | Weights({}, state)


def _completer_loss(net: PointFlow, parts: jax.Array, codes: jax.Array) -> jax.Array:
    errors = net.completer(parts, is_training=True).mean - codes
    return jnp.sqrt(jnp.square(errors).sum(-1) + 1e-8).mean()


def _initial_completer(config: Config, model: Weights, *_: Any) -> Weights:
    def copied(tree: Any) -> Any:
        own = (name for name in tree if name.startswith("encoder/") and "/logvar" not in name)
        return {name.replace("encoder", "completer", 1): tree[name] for name in own}

    return Weights(copied(model.params), copied(model.state))


_ADAM = TrainingConfig(learning_rate=3e-3, warmup_steps=20, decay_start=0.3)
_MUON = dataclasses.replace(_ADAM, optimizer="muon", weight_decay=0.01)
_PRIOR = Part("prior", _prior_loss, Coded.for_prior, _initial_prior, _ADAM)
_COMPLETER = Part("completer", _completer_loss, Coded.for_completer, _initial_completer, _MUON)
