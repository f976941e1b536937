"""Finds each library's fastest accurate settings, then times the winners in turn."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

T = TypeVar("T")

TOLERANCES = tuple(float(f"{digit}e-{power}") for power in range(9) for digit in (5, 2, 1))


class Runner(NamedTuple):
    call: Callable[[], Any]
    megabytes: Callable[[], float]  # Scratch memory.
    compile_seconds: float = 0.0  # Tracing included.
    to_numpy: Callable[[Any], Any] = jax.device_get  # For a result. It is not timed.


class Family(NamedTuple):
    library: str
    settings: str
    build: Callable[[float], Runner]
    first: float = 1e-3  # The tolerance to try first.


@dataclass
class Trial:
    family: Family
    tolerance: float
    runner: Runner
    error: float  # As a fraction of what is allowed: 1 or less is accurate.
    errors: dict[str, float]
    seconds: float
    final: bool = False  # Timed in turn with the best of the other families.

    @property
    def accurate(self) -> bool:
        return self.error <= 1

    def row(self) -> dict[str, Any]:
        settings = {"library": self.family.library, "solver": self.family.settings}
        errors = {f"{name} error": error for name, error in self.errors.items()}
        return {**settings, "tolerance": self.tolerance, **errors}


class Relative(NamedTuple):
    """A reference whose loss and gradient must both be met to a relative error of `allowed`."""

    result: Any
    allowed: float


@contextlib.contextmanager
def in_float64() -> Iterator[None]:
    """For a reference. A TPU only emulates float64, so the CPU computes it there."""
    with jax.enable_x64(), jax.default_device("cpu" if jax.default_backend() == "tpu" else None):
        yield


def compiled(fn: Any, *args: Any) -> Runner:
    start = time.perf_counter()
    program = jax.jit(fn).lower(*args).compile()
    seconds = time.perf_counter() - start
    memory: Any = program.memory_analysis()
    return Runner(lambda: program(*args), lambda: memory.temp_size_in_bytes / 1e6, seconds)


def timed(call: Callable[[], Any], at_least: float = 0.1) -> tuple[float, Any]:
    """Seconds a call, from as many calls as fill `at_least` seconds, and the result."""
    start, calls = time.perf_counter(), 0
    while not calls or time.perf_counter() - start < at_least:
        result = jax.block_until_ready(call())
        calls += 1
    return (time.perf_counter() - start) / calls, result


def medians(
    measure: Callable[[T], float], subjects: Sequence[T], rounds: int, seconds: float = 0
) -> list[float]:
    """The median measurement of each subject, over `rounds`, or more until `seconds` have passed.

    They take turns, so that all meet the same machine. Each round has another order, since a
    subject can slow the next: by memory that it frees, or threads that still spin.
    """
    results: list[list[float]] = [[] for _ in subjects]
    rng, done, end = np.random.default_rng(0), 0, time.perf_counter() + seconds
    while done < rounds or time.perf_counter() < end:
        for i in rng.permutation(len(subjects)):
            results[i].append(measure(subjects[i]))
        done += 1
    return list(map(statistics.median, results))


def interleave(
    calls: Sequence[Callable[[], Any]], rounds: int, at_least: float = 0.1, seconds: float = 0
) -> list[float]:
    """The median time of each call, as by `medians`."""

    def once(call: Callable[[], Any]) -> float:
        taken, _ = timed(call, 0)  # A warm-up, unless the call is too long to need one.
        return timed(call, at_least)[0] if taken < 1 else taken

    return medians(once, calls, rounds, seconds)


def errors_against(reference: Any, result: Any) -> tuple[float, dict[str, float]]:
    """Allowed: 1e-3 in the loss and 1e-2 of the gradient's norm, or 1e-3 RMS in samples."""
    if isinstance(reference, Relative):
        errors = errors_against(reference.result, result)[1]
        errors["loss"] /= abs(float(reference.result[0]))
        return float(np.max(list(errors.values()))) / reference.allowed, errors
    if not isinstance(reference, tuple):
        error = float(np.sqrt(np.mean((np.asarray(result) - reference) ** 2)))
        return error / 1e-3, {"sample": error}
    exact, got = (
        np.concatenate([np.ravel(x) for x in jax.tree.leaves(r[1])]) for r in (reference, result)
    )
    loss = abs(float(result[0]) - float(reference[0]))
    gradient = float(np.linalg.norm(got - exact) / np.linalg.norm(exact))
    return float(np.max([loss / 1e-3, gradient / 1e-2])), {"loss": loss, "gradient": gradient}


def attempt(family: Family, tolerance: float, reference: Any) -> Trial:
    runner, start = family.build(tolerance), time.perf_counter()
    try:
        seconds, result = timed(runner.call, 0)
    except (RuntimeError, ValueError) as error:  # Some peers raise when a solve fails.
        print(f"  {family.library} {family.settings} {tolerance:g}: {error!r:.99}", file=sys.stderr)
        return Trial(family, tolerance, runner, np.inf, {}, time.perf_counter() - start)
    if seconds < 0.5:  # A first call is slow enough to matter here.
        seconds, _ = timed(runner.call)
    errors = errors_against(reference, runner.to_numpy(result))
    trial = Trial(family, tolerance, runner, *errors, seconds)
    print(
        f"  {family.library} {family.settings} {tolerance:g}: {seconds:.3g} s, {trial.errors}",
        file=sys.stderr,
    )
    return trial


def sweep(
    families: Iterable[Family], reference: Any, loosen: bool = True, at_once: bool = False
) -> list[Trial]:
    """Tightens each family's tolerance from its `first` until it is accurate.

    With `loosen`, a family that is accurate at first is loosened for as long as it stays so. A
    family is given up once it is inaccurate, yet much slower than an accurate one of its library.
    With `at_once` each family has a thread, so times say little, and none is given up.
    """
    trials: list[Trial] = []

    def is_hopeless(trial: Trial) -> bool:
        best = None if at_once else winners(trials).get(trial.family.library)
        return best is not None and trial.seconds > 1.3 * best.seconds

    def search(family: Family) -> None:
        index = TOLERANCES.index(family.first)
        trials.append(last := attempt(family, family.first, reference))
        if not last.accurate:
            for tolerance in TOLERANCES[index + 1 :]:
                if last.accurate or is_hopeless(last):
                    break
                trials.append(last := attempt(family, tolerance, reference))
        elif loosen:
            for tolerance in reversed(TOLERANCES[:index]):
                trials.append(last := attempt(family, tolerance, reference))
                if not last.accurate:
                    break

    families = list(families)
    with ThreadPoolExecutor() as threads:
        list(threads.map(search, families) if at_once else map(search, families))
    return sorted(trials, key=lambda trial: families.index(trial.family))


def loosest(trials: Iterable[Trial]) -> dict[Family, Trial]:
    """Each family's loosest accurate trial."""
    return {t.family: t for t in sorted(trials, key=lambda t: t.tolerance) if t.accurate}


def contenders(trials: Iterable[Trial]) -> list[Trial]:
    """Each family's loosest accurate trial, unless its library has a far faster one."""
    best = winners(chosen := loosest(trials).values())
    return [t for t in chosen if t.seconds < 1.6 * best[t.family.library].seconds]


def retime_loosest(trials: Iterable[Trial], seconds: float = 0) -> None:
    """Times the contenders again, in turn, since a machine's speed drifts."""
    chosen = contenders(trials)
    rivals = [t for t in chosen if sum(t.family.library == o.family.library for o in chosen) > 1]
    again = interleave([trial.runner.call for trial in rivals], 3, seconds=seconds if rivals else 0)
    for trial, seconds in zip(rivals, again, strict=True):
        trial.seconds, trial.final = seconds, True


def winners(trials: Iterable[Trial]) -> dict[str, Trial]:
    """Each library's fastest family, at its loosest accurate tolerance."""
    accurate = sorted(loosest(trials).values(), key=lambda t: (t.final, -t.seconds))
    return {trial.family.library: trial for trial in accurate}
