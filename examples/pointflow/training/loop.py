"""The training loop: keeping time, logging, saving, and stopping safely."""

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh

from hk_ode import Status

from ..data import Shape
from ..errors import UserError
from ..model import Weights
from ..storage import checkpoints, runs
from . import batches, devices, hosts
from .log import TrainingLog
from .signals import Interrupted, deferred_signals
from .state import Progress, TrainState, to_arrays
from .step import make_step

OnProgress = Callable[[dict[str, float]], object]

MAX_SKIPPED_IN_A_ROW = 10
_RECORD_EVERY = 1.0  # seconds
_LOWER_RATE = "a lower `training.learning_rate=`"
_CAUSES = {
    Status.STEP_LIMIT: ("a solve ran out of steps", "a larger `model.max_steps=` or tolerance"),
    Status.STEP_UNDERFLOW: ("a solver's step shrank to nothing", "a larger `model.tolerance=`"),
    Status.NON_FINITE: ("a solve met a non-finite value", _LOWER_RATE),
    Status.BAD_TIMES: ("a flow's end time is not finite", _LOWER_RATE),
    Status.OK: ("the loss or its gradient is not finite", _LOWER_RATE),
}


def train_to_end(
    run: Path,
    settings: runs.Settings,
    state: TrainState,
    progress: Progress,
    shapes: Sequence[Shape],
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
    config, first_host = settings.config, jax.process_index() == 0
    done = min(progress.done(config, len(shapes)), 1.0)
    if first_host:
        on_progress(vars(progress) | {"done": done})
    if done == 1:
        return state.average
    began -= progress.seconds
    saved_step, saved_at, recorded_at = progress.step, progress.seconds, -math.inf
    state = devices.place(state, mesh)
    step = jax.jit(
        make_step(config, mesh), donate_argnums=0, compiler_options=devices.compiler_options()
    )

    def batch(index: int) -> batches.Batch:
        rows = devices.own_rows(config.training.batch_size)
        return batches.batch(shapes, settings.normalisation, config, index, rows)

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(deferred_signals())
        if first_host:
            log = TrainingLog(run, progress.step, tensorboard)
            stack.callback(log.close)
        # In a thread, since a step whose loops ask the host may not return until it has ended.
        ahead = stack.enter_context(ThreadPoolExecutor(1))
        upcoming, in_a_row, last = ahead.submit(batch, progress.step), 0, False
        while not last:
            current = devices.place(upcoming.result(), mesh, split=True)
            progress.step += 1
            upcoming = ahead.submit(batch, progress.step)
            state, result = step(state, current, np.float32(done))
            result = jax.device_get(result)
            in_a_row = 0 if result.applied else in_a_row + 1
            progress.skipped += not result.applied
            progress.seconds, signal_number = hosts.largest(
                time.monotonic() - began, max(signals, default=0)
            )
            done = min(progress.done(config, len(shapes)), 1.0)
            stuck = in_a_row >= MAX_SKIPPED_IN_A_ROW or (done == 1 and in_a_row == progress.step)
            last = done == 1 or stuck or signal_number > 0
            if not first_host:
                continue
            if result.applied:
                log.add(result.figures)
            record = None
            if last or progress.seconds - recorded_at >= _RECORD_EVERY:
                record = log.write(progress.step, progress.seconds, progress.skipped)
                recorded_at = progress.seconds
            learnt = progress.skipped < progress.step
            if learnt and (last or progress.seconds - saved_at >= save_every):
                checkpoints.save(run, progress.step, to_arrays(state, progress), keep=saved_step)
                saved_step, saved_at = progress.step, progress.seconds
            if record:  # after saving, so that an error in the caller's function cannot prevent it
                on_progress(record | {"done": done})
    hosts.wait()  # so that none leaves before the checkpoint is whole

    if stuck:
        raise _stuck_error(run, progress, in_a_row, Status(int(result.status)))
    # Also after the last step: a program that trains several runs must not go on to the next.
    if signal_number := max([signal_number, *signals]):
        raise Interrupted(int(signal_number), progress.step)
    return jax.device_get(state.average)


def _stuck_error(run: Path, progress: Progress, in_a_row: int, status: Status) -> UserError:
    cause, remedy = _CAUSES[status]
    if progress.skipped < progress.step:
        remedy += f', and with `init="{run}"` to keep what this one learnt'
    return UserError(
        f"training stopped after {in_a_row} skipped steps in a row: {cause}. Start a new run "
        f"with {remedy}."
    )
