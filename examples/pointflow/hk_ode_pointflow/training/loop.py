"""The training loop: keeping time, logging, saving, and stopping safely."""

import contextlib
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from hk_ode import Status

from ..errors import UserError
from ..model import Weights
from ..storage import checkpoints, runs
from . import batches, devices, hosts
from .division import Division
from .log import TrainingLog
from .signals import Interrupted, deferred_signals
from .state import Progress, TrainState, to_arrays
from .step import make_step
from .validation import Validation

OnProgress = Callable[[dict[str, float]], object]

MAX_SKIPPED_IN_A_ROW = 10
_RECORD_EVERY = 1.0  # seconds
_LOWER_RATE = "a lower `training.learning_rate=`"
_CAUSES = {
    Status.STEP_LIMIT: ("a solve ran out of steps", "a larger `model.max_steps=` or tolerance"),
    Status.STEP_UNDERFLOW: ("a solver's step size underflowed", "a larger `model.tolerance=`"),
    Status.NON_FINITE: ("a solve met a non-finite value", _LOWER_RATE),
    Status.BAD_TIMES: ("a flow's end time is not finite", _LOWER_RATE),
    Status.OK: ("the loss or its gradient is not finite", _LOWER_RATE),
}

_log = logging.getLogger(__name__)


def train_to_end(
    run: Path,
    settings: runs.Settings,
    state: TrainState,
    progress: Progress,
    division: Division,
    mesh: Mesh,
    *,
    began: float,
    save_every: float,
    tensorboard: bool,
    on_progress: OnProgress,
) -> Weights:
    """Trains from `state` to the final model, and keeps `progress` up to date.

    `began` is the `time.monotonic()` from which this process's time counts. After SIGINT or
    SIGTERM this saves and raises `Interrupted`. Only the first host writes and reports progress.
    """
    config, shapes, first_host = settings.config, division.train, jax.process_index() == 0
    done = min(progress.done(config, len(shapes)), 1.0)
    if first_host:
        on_progress(vars(progress) | {"done": done})
    if done == 1:
        return state.average
    began, keep_every = began - progress.seconds, config.training.keep_every
    saved_step, saved_at, recorded_at = progress.step, progress.seconds, -math.inf
    state = devices.place(state, mesh)
    step = jax.jit(
        make_step(config, mesh), donate_argnums=0, compiler_options=devices.compiler_options()
    )
    validation = Validation(run, settings, division.val, mesh, step)

    def batch(index: int) -> batches.Batch:
        rows = devices.own_rows(config.training.batch_size)
        return batches.batch(shapes, settings.normalisation, config, index, rows)

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(deferred_signals())
        if first_host:
            log = TrainingLog(run, progress.step, tensorboard)
            stack.callback(log.close)
        # Prefetch in a thread, since a step whose loops synchronise with the host may block.
        ahead = stack.enter_context(ThreadPoolExecutor(1))
        upcoming, in_a_row, last = ahead.submit(batch, progress.step), 0, False
        starting = None  # seconds from this process's start to the end of its first step
        while not last:
            current = devices.place(upcoming.result(), mesh, split=True)
            progress.step += 1
            upcoming = ahead.submit(batch, progress.step)
            stepped_at = time.monotonic()
            state, result = step(state, current, np.float32(done))
            result = jax.device_get(result)
            in_a_row = 0 if result.applied else in_a_row + 1
            progress.skipped += not result.applied
            now = time.monotonic()
            starting = starting or now - began - progress.seconds
            progress.seconds, step_seconds, signal_number = hosts.largest(
                now - began, now - stepped_at, max(signals, default=0)
            )
            done = min(progress.done(config, len(shapes)), 1.0)
            stuck = in_a_row >= MAX_SKIPPED_IN_A_ROW or (done == 1 and in_a_row == progress.step)
            last = done == 1 or stuck or signal_number > 0
            due = not stuck and validation.is_due(progress, done == 1, step_seconds)
            held_out = validation.measure(state, progress.step) if due else {}
            if not first_host:
                continue
            log.add((result.figures if result.applied else {}) | held_out)
            record = None
            if last or held_out or progress.seconds - recorded_at >= _RECORD_EVERY:
                record = log.write(progress.step, progress.seconds, progress.skipped)
                recorded_at = progress.seconds
            learnt = progress.skipped < progress.step
            if learnt and keep_every and progress.step % keep_every == 0:
                runs.keep(run, progress.step, jax.device_get(state.average))
            if learnt and (last or progress.seconds - saved_at >= save_every):
                validation.save_best()  # first, since a resumed run does not measure the past
                checkpoints.save(run, progress.step, to_arrays(state, progress), keep=saved_step)
                saved_step, saved_at = progress.step, progress.seconds
            if record:  # after saving, so that an error in the callback cannot prevent the save
                on_progress(record | {"done": done})
    hosts.wait()  # so that no host leaves before the checkpoint is complete

    if stuck:
        raise _stuck_error(run, progress, in_a_row, Status(int(result.status)))
    # Also after the last step: a program that trains several runs must not go on to the next.
    if signal_number := max([signal_number, *signals]):
        raise Interrupted(int(signal_number), progress.step)
    if first_host and config.unit == "minutes":
        _warn_of_few_steps(progress, starting or 0.0)
    return jax.device_get(state.average)


def _warn_of_few_steps(progress: Progress, starting: float) -> None:
    if progress.step < (1000 if starting > progress.seconds / 4 else 100):
        _log.warning(
            f"The run ended at step {progress.step}, too soon to learn much: {starting:.0f} of its "
            f"{progress.seconds:.0f} seconds were spent on loading, compiling and the first step. "
            "The same command with more `minutes=` continues the run."
        )


def _stuck_error(run: Path, progress: Progress, in_a_row: int, status: Status) -> UserError:
    cause, remedy = _CAUSES[status]
    if progress.skipped < progress.step:
        remedy += f', and with `init="{run}"` to keep what this one learnt'
    return UserError(
        f"training stopped after {in_a_row} skipped steps in a row: {cause}. Start a new run "
        f"with {remedy}."
    )
