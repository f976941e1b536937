"""Benchmarks at fixed settings: defaults, overhead, compile time, growth, second derivatives."""

import functools
import gc
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import hybrid_workload
import jax
import jax.numpy as jnp
import libraries
import numpy as np
import tiny_workload
from cnf_workload import Workload, make_inputs, our_lane, whole
from comparisons import WORKLOADS, prepared
from libraries import RUNGE_KUTTA, Ours, our_odeint, stock_odeint
from measure import Family, Runner, Trial, attempt, compiled, interleave, medians

import hk_ode

Row = dict[str, Any]


@dataclass
class Defaults:
    """A training step of a `CNF` with no options, against the peers at their customary 1e-5."""

    folder: Path
    versions: list[Ours]
    peers: bool = True
    at_once: bool = False  # Each program compiles in a thread of its own.

    def tune(self) -> None:
        """Compiles each library's program, and measures its error."""
        workloads = WORKLOADS["small"], WORKLOADS["paper"]
        self.trials = {workload.width: self._trials(workload) for workload in workloads}

    def results(self, rounds: int) -> tuple[list[Row], list[Row]]:
        table = []
        for width, trials in self.trials.items():
            seconds = interleave([trial.runner.call for trial in trials], rounds)
            for trial, taken in zip(trials, seconds, strict=True):
                row = {"width": width} | trial.row()
                del row["tolerance"]
                costs = {"seconds": taken, "over hk_ode": taken / seconds[0]}
                table.append(row | costs | {"scratch MB": trial.runner.megabytes()})
        return table, []

    def _trials(self, workload: Workload) -> list[Trial]:
        params, inputs, exact = prepared(workload, self.folder)

        def build(library: Any, _: float) -> Runner:
            return compiled(whole(workload, our_lane(workload, library=library)), params, inputs)

        families = [Family(v.name, "", functools.partial(build, v.library)) for v in self.versions]
        others = libraries.peers(workload, params, inputs) if self.peers else ()
        families += [f for f in others if f.settings in ("", "Tsit5", "Dopri5", "dopri5")]
        with ThreadPoolExecutor() as threads:
            each = threads.map if self.at_once else map
            return list(each(lambda family: attempt(family, 1e-5, exact), families))


def many_leaves(versions: list[Ours], leaves: int = 1000) -> Iterator[Row]:
    """Seconds to trace and compile the gradient of a decay, whose state has so many leaves."""
    y0 = [np.full(3, 1 + i / leaves, np.float32) for i in range(leaves)]

    def loss(library: Any, rate: jax.Array, y0: list[jax.Array]) -> Any:
        def field(y: list[jax.Array], t: jax.Array) -> list[jax.Array]:
            return [-rate * x for x in y]

        ys = library.odeint(field, y0, [0, 1], solver=library.Dopri5())
        return sum(path[-1].sum() for path in ys)

    for who in versions:
        runner = compiled(jax.grad(functools.partial(loss, who.library)), 1.0, y0)
        error = abs(float(runner.call()) / (-float(np.sum(y0)) / np.e) - 1)
        yield {"library": who.name, "seconds": runner.compile_seconds, "gradient error": error}


def overhead(rounds: int) -> Iterator[Row]:
    """The default `odeint` against JAX's odeint, both at 1e-6 under jit."""
    rng = np.random.default_rng(0)
    shapes = (16, 128), (128,), (128, 16), (16,)
    wide = [jnp.asarray(rng.normal(size=s) / s[0] ** 0.5, jnp.float32) for s in shapes]

    def timed(y: jax.Array, t: jax.Array, params: Any) -> jax.Array:
        return tiny_workload.field(y + t, t, params)

    problems = {
        "2-D, width 32": (
            tiny_workload.field,
            tiny_workload.trained_weights(),
            tiny_workload.Y0,
            10.0,
        ),
        "256 x 16-D, width 128, reads t": (
            timed,
            wide,
            rng.normal(size=(256, 16)).astype(np.float32),
            2.0,
        ),
    }
    odeints = functools.partial(our_odeint, None, 1e-6), functools.partial(stock_odeint, 1e-6)

    def loss(odeint: Any, field: Any, params: Any, y0: jax.Array, t: jax.Array) -> jax.Array:
        return (odeint(field, y0, t, params) ** 2).sum(-1).mean()

    for name, (field, params, y0, end) in problems.items():
        for outputs in 2, 100:
            row: Row = {"problem": name, "output times": outputs}
            args = params, jnp.asarray(y0), jnp.linspace(0, end, outputs)
            for what, transform in ("value", jax.jit), ("gradient", jax.value_and_grad):
                calls = [
                    compiled(transform(functools.partial(loss, f, field)), *args).call
                    for f in odeints
                ]
                ours, stock = interleave(
                    calls, 15 * rounds if what == "value" else 5 * rounds, 0.02
                )
                row |= {f"{what}: stock ms": 1e3 * stock, f"{what}: ours / stock": ours / stock}
            yield row


def compile_times(families: list[Family], rounds: int) -> Iterator[Row]:
    """Seconds to trace and compile each family's program from empty caches."""

    def seconds(family: Family) -> float:
        jax.clear_caches()
        gc.collect()  # Of what the caches held, which is the family before's.
        return family.build(family.first).compile_seconds

    times = medians(seconds, families, rounds)
    for family, median in zip(families, times, strict=True):
        yield {
            "library": family.library,
            "solver": family.settings,
            "seconds": median,
            "over hk_ode": median / times[0],
        }


def auto(params: Any, rounds: int) -> Iterator[Row]:
    """`Auto` against each Runge-Kutta method at 1e-4, on workloads that are not stiff."""
    tol, tiny = 1e-4, tiny_workload.trained_weights()

    def flow(workload: Workload, solver: Any) -> Runner:
        lane = our_lane(workload, solver=solver, rtol=tol, atol=tol)
        return compiled(whole(workload, lane), params, make_inputs(workload))

    def hybrid(workload: hybrid_workload.Workload, solver: Any) -> Runner:
        return compiled(
            hybrid_workload.make(workload.ours, solver, tol), workload.params, workload.data
        )

    def spiral(solver: Any) -> Runner:
        return compiled(tiny_workload.make(functools.partial(our_odeint, solver, tol)), tiny)

    builds = {name: functools.partial(flow, WORKLOADS[name]) for name in ("lanes", "small")}
    builds |= {
        name: functools.partial(hybrid, make()) for name, make in hybrid_workload.WORKLOADS.items()
    }
    for name, build in (builds | {"tiny": functools.partial(spiral)}).items():
        runners = [build(getattr(hk_ode, solver)()) for solver in (*RUNGE_KUTTA, "Auto")]
        *fixed, seconds = interleave([runner.call for runner in runners], 2 * rounds)
        best = int(np.argmin(fixed))
        yield {
            "workload": name,
            "fastest": RUNGE_KUTTA[best],
            "its ms": 1e3 * fixed[best],
            "Auto / it": seconds / fixed[best],
            "Auto / Tsit5": seconds / fixed[0],
            "compiling: Auto / it": runners[-1].compile_seconds / runners[best].compile_seconds,
        }


def growth(params: Any, rounds: int) -> Iterator[Row]:
    """Loss and gradient at ten times the work. Fixed steps make the amount of work exact."""
    shapes, points = Workload("", 128, 2, 256), Workload("", 128, 128, None)
    cases = {
        "points per shape, 256 to 2560": [(shapes, 8), (replace(shapes, points=2560), 8)],
        "shapes, 2 to 20": [(shapes, 8), (replace(shapes, lanes=20), 8)],
        "one-point lanes, 128 to 1280": [(points, 8), (replace(points, lanes=1280), 8)],
        "steps, 3 to 30 (within the budget)": [(shapes, 3), (shapes, 30)],
        "steps, 20 to 200 (past it)": [(shapes, 20), (shapes, 200)],
    }
    for name, pair in cases.items():
        runners = []
        for workload, steps in pair:
            lane = our_lane(workload, solver=hk_ode.RK4(steps))
            runners.append(compiled(whole(workload, lane), params, make_inputs(workload)))
        before, after = interleave([runner.call for runner in runners], rounds)
        memory = runners[1].megabytes() / runners[0].megabytes()
        yield {"ten times the": name, "time": after / before, "scratch memory": memory}


def second_order(rounds: int) -> Iterator[Row]:
    """A gradient and two kinds of `grad` of `grad`, on 256 lanes of a 16-D field of width 128."""
    rng = np.random.default_rng(0)
    shapes = (16, 128), (128,), (128, 16), (16,)
    params = [jnp.asarray(rng.normal(size=s) / s[0] ** 0.5, jnp.float32) for s in shapes]
    starts = jnp.asarray(rng.normal(size=(256, 16)), jnp.float32)

    def lane(params: Any, y0: jax.Array) -> jax.Array:
        return (
            our_odeint(hk_ode.Dopri5(), 1e-4, tiny_workload.field, y0, [0, 2], params) ** 2
        ).mean()

    def loss(params: Any) -> jax.Array:
        return jax.vmap(lane, (None, 0))(params, starts).mean()

    def penalty(params: Any) -> jax.Array:
        return (jax.vmap(jax.grad(lane, 1), (None, 0))(params, starts) ** 2).mean()

    def after_a_step(params: Any) -> jax.Array:
        return loss(jax.tree.map(lambda p, bar: p - 0.1 * bar, params, jax.grad(loss)(params)))

    losses = {"a loss": loss, "a gradient penalty": penalty, "the loss after a step": after_a_step}
    runners = [compiled(jax.grad(fn), params) for fn in losses.values()]
    seconds = interleave([runner.call for runner in runners], rounds)
    for name, runner, taken in zip(losses, runners, seconds, strict=True):
        costs = {"seconds": taken, "scratch MB": runner.megabytes()}
        yield {"gradient of": name, **costs, "compile s": runner.compile_seconds}
