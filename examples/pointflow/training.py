"""The training loop: resuming, keeping time, saving, and stopping safely."""

import contextlib
import math
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from jax.sharding import Mesh
from tqdm import tqdm

import hk_ode

from . import batches, devices, runs
from .config import Config
from .data import Shape
from .errors import UserError
from .journal import Journal
from .step import Learner, make_step, new_learner

MAX_SKIPPED_IN_A_ROW = 10
_RECORD_EVERY = 1.0  # seconds
_GENTLER = "a lower --training.learning-rate"
_CAUSES = {
    "STEP_LIMIT": ("a solve ran out of steps", "a larger --model.max-steps or tolerance"),
    "STEP_UNDERFLOW": ("a solver's step shrank to nothing", "a larger --model.tolerance"),
    "NON_FINITE": ("a solve met a non-finite value", _GENTLER),
    "BAD_TIMES": ("a flow's end time is not finite", _GENTLER),
    "OK": ("the loss or its gradient is not finite", _GENTLER),
}


@dataclass
class Progress:
    """Where a run stands. The step alone fixes the next batch and all its randomness."""

    step: int = 0
    skipped: int = 0
    seconds: float = 0.0

    def done(self, config: Config, shapes: int) -> float:
        """The share of the run that has passed."""
        if config.unit == "minutes":
            return self.seconds / (60 * config.length) if self.step else 0.0
        if config.unit == "epochs":
            return self.step / math.ceil(config.length * shapes / config.training.batch_size)
        return self.step / config.length


def run(
    path: Path,
    start: runs.Trained,
    shapes: Sequence[Shape],
    mesh: Mesh,
    *,
    began: float,
    save_every: float,
    tensorboard: bool,
) -> Progress:
    """Trains to the end of the run, from its last checkpoint if it has one, else from `start`.

    `began` is the `time.monotonic()` from which this process's time counts. After SIGINT or
    SIGTERM this saves and exits.
    """
    config, leader = start.config, jax.process_index() == 0
    learner, progress = _resume(path, new_learner(config.training, start.params, start.state))
    if progress.done(config, len(shapes)) >= 1:
        return progress
    began -= progress.seconds
    saved_step, saved_at, recorded_at = progress.step, progress.seconds, -math.inf
    learner = devices.place(learner, mesh)
    step = jax.jit(
        make_step(config, mesh), donate_argnums=0, compiler_options=devices.compiler_options()
    )

    def batch(index: int) -> batches.Batch:
        rows = devices.own_rows(config.training.batch_size)
        local = batches.batch(shapes, start.normalisation, config, index, rows)
        return devices.place(local, mesh, split=True)

    with contextlib.ExitStack() as stack:
        signals = stack.enter_context(_deferred_signals())
        bar = stack.enter_context(_bar(progress.done(config, len(shapes)), leader))
        if leader:
            journal = Journal(path, progress.step, tensorboard)
            stack.callback(journal.close)
        upcoming, in_a_row, last = batch(progress.step), 0, False
        while not last:
            done = np.float32(progress.done(config, len(shapes)))
            learner, report = step(learner, upcoming, done)
            progress.step += 1
            upcoming = batch(progress.step)  # while the devices work
            report = jax.device_get(report)
            in_a_row = 0 if report.applied else in_a_row + 1
            progress.skipped += not report.applied
            progress.seconds, stop = devices.largest(
                time.monotonic() - began, max(signals, default=0)
            )
            share = min(progress.done(config, len(shapes)), 1)
            stuck = in_a_row >= MAX_SKIPPED_IN_A_ROW or (share == 1 and in_a_row == progress.step)
            last = share == 1 or stuck or stop > 0
            if not leader:
                continue
            if report.applied:
                journal.add(report.figures)
            if last or progress.seconds - recorded_at >= _RECORD_EVERY:
                record = journal.write(progress.step, progress.seconds, progress.skipped)
                recorded_at, bar.n = progress.seconds, share
                shown = [name for name in ("step", "loss", "skipped") if record.get(name)]
                bar.set_postfix({name: f"{record[name]:.7g}" for name in shown})
            learnt = progress.skipped < progress.step
            if learnt and (last or progress.seconds - saved_at >= save_every):
                runs.save(path, progress.step, _arrays(learner, progress), keep=saved_step)
                saved_step, saved_at = progress.step, progress.seconds
    devices.largest(0)  # no host leaves before the checkpoint is whole

    if stuck:
        cause, remedy = _CAUSES[hk_ode.Status(int(report.status)).name]
        adjoint = config.objective == "likelihood" and config.model.solver == "jax"
        if adjoint and report.status == hk_ode.Status.OK:
            cause += ", as when the backward solve of --solver jax goes astray"
            remedy = f"a smaller --model.tolerance, --solver dopri5 or {remedy}"
        if progress.skipped < progress.step:
            remedy += f", and with --init {path} to keep what this one learnt"
        raise UserError(
            f"training stopped after {in_a_row} skipped steps in a row: {cause}. Start a new run "
            f"with {remedy}."
        )
    if stop and share < 1:
        print(f"Saved step {progress.step}. The same command resumes.", file=sys.stderr)
        raise SystemExit(128 + int(stop))
    return progress


def _arrays(learner: Learner, progress: Progress) -> runs.Arrays:
    learner = jax.device_get(learner)
    rest = jax.tree.leaves(learner._replace(average=({}, {})))
    return (
        runs.pack(*learner.average)
        | {f"learner:{i}": np.asarray(leaf) for i, leaf in enumerate(rest)}
        | {f"progress:{name}": np.asarray(value) for name, value in vars(progress).items()}
    )


def _resume(path: Path, fresh: Learner) -> tuple[Learner, Progress]:
    arrays = runs.restore(path)
    if arrays is None:
        return fresh, Progress()
    expected, structure = jax.tree.flatten(fresh._replace(average=({}, {})))
    count = sum(key.startswith("learner:") for key in arrays)
    leaves = [arrays[f"learner:{i}"] for i in range(count)]
    if list(map(np.shape, leaves)) != list(map(np.shape, expected)):
        raise UserError(
            f"the checkpoint in {path} does not fit its settings or this version of optax. "
            f"A new run with --init {path} keeps its weights."
        )
    learner = jax.tree.unflatten(structure, leaves)._replace(average=runs.unpack(arrays))
    return learner, Progress(**{k: arrays[f"progress:{k}"].item() for k in vars(Progress())})


def _bar(done: float, shown: bool) -> tqdm:
    layout = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
    return tqdm(total=1, initial=done, bar_format=layout, postfix="compiling", disable=not shown)


@contextlib.contextmanager
def _deferred_signals() -> Iterator[list[int]]:
    """Notes SIGINT and SIGTERM for the loop to act on. A second Ctrl-C does not wait."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    main = threading.current_thread() is threading.main_thread()
    previous = {n: signal.signal(n, note) for n in (signal.SIGINT, signal.SIGTERM) if main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
