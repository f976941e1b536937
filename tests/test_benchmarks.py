"""hk_ode's own entries in the benchmark run, and agree with the plainly written field."""

import importlib
import json
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import hk_ode

ROOT = Path(__file__).parent.parent


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    module = importlib.import_module("run")
    monkeypatch.setattr("measure.TOLERANCES", (1e-2, 1e-3, 1e-5))
    monkeypatch.setattr("comparisons.LEAST_SECONDS", 0)
    return module


@pytest.mark.four_devices
@pytest.mark.unoptimized  # It checks the benchmark, which compiles many programs, not the solver.
@pytest.mark.parametrize("part", ["lanes", "small", "sampling"])
def test_a_flow_is_accurate_on_one_device_and_on_several(run, part, tmp_path, monkeypatch):
    comparisons, workload = run.comparisons, run.comparisons.WORKLOADS[part]
    small = comparisons.Workload(
        part, 8, 4, workload.points and 16, workload.sampling, training_steps=0
    )
    monkeypatch.setitem(comparisons.WORKLOADS, part, small)
    monkeypatch.setattr("libraries.SOLVERS", ("Tsit5",))
    monkeypatch.setattr(
        run, "versions", lambda _: [run.libraries.LIKE_PEERS._replace(name="hk_ode", first=1e-2)]
    )
    run.run(run.parse(["--parts", part, "--no-peers", "--out", str(tmp_path)]))

    assert f"### {part}" in (tmp_path / "benchmark.md").read_text()
    assert (tmp_path / "benchmark.png").stat().st_size > 0
    one, several = json.loads((tmp_path / "benchmark.json").read_text())["tables"][part]
    assert (one["library"], several["library"]) == ("hk_ode", "hk_ode" + comparisons.PER_DEVICE)
    error = "sample error" if workload.sampling else "gradient error"
    assert one[error] < 1e-2
    assert several[error] == pytest.approx(one[error], abs=1e-5)


def test_loops_and_their_kernels_are_read_from_a_compiled_program(run):
    def program(x):
        x = jax.lax.fori_loop(0, 5, lambda i, x: x @ x, x)
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x @ x, x)

    hlo = jax.jit(program).lower(np.ones((64, 64), np.float32)).compile().as_text()
    rows = list(importlib.import_module("kernels").loops(hlo))
    assert [row["iterations"] for row in rows] == ["1", "5", "unknown"]
    assert all(row["kernels per iteration"] for row in rows[1:])


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", ["ode_rnn", "balls"])
def test_a_scan_of_diffrax_solves_computes_what_one_hybrid_solve_does(run, name):
    workload = run.comparisons.hybrid_workload.WORKLOADS[name](lanes=3)

    def ends(solve, solver):
        return jax.jit(jax.vmap(partial(solve, solver, 1e-6, workload.params)))(workload.data)

    ours, theirs = ends(workload.ours, hk_ode.Tsit5()), ends(workload.theirs, ("Tsit5", None))
    np.testing.assert_allclose(ours, theirs, atol=5e-4)


def test_every_entry_for_events_has_a_solver_that_does_them(run, monkeypatch):
    hybrid = run.comparisons.hybrid_workload
    workload = hybrid.balls(lanes=1)

    def final_shape(workload, solve, solver, tol):
        return jax.eval_shape(partial(solve, solver, tol), workload.params, workload.data[0]).shape

    monkeypatch.setattr(hybrid, "_build", final_shape)
    families = [
        *hybrid.ours(run.libraries.DEFAULT, workload),
        *list(hybrid.peers(workload))[:: len(workload.first_steps)],
    ]
    assert [family.build(1e-2) for family in families] == [(1,)] * 7  # The last height.


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    "first, loosen, tried",
    [
        (1e-2, True, [1e-2, 1e-3]),
        (1e-2, False, [1e-2, 1e-3]),
        (1e-4, True, [1e-4, 1e-3, 1e-2]),
        (1e-4, False, [1e-4]),
    ],
)
def test_a_sweep_ends_beside_the_loosest_accurate_tolerance(
    run, first, loosen, tried, at_once, monkeypatch
):
    measure = importlib.import_module("measure")
    monkeypatch.setattr(measure, "TOLERANCES", (1e-1, 1e-2, 1e-3, 1e-4, 1e-5))

    def build(tolerance):  # Samples may be 1e-3 off.
        return measure.Runner(lambda: np.full(3, tolerance / 2), lambda: 0.0)

    trials = measure.sweep([measure.Family("any", "", build, first)], np.zeros(3), loosen, at_once)
    assert [trial.tolerance for trial in trials] == tried


def test_a_lucky_timing_does_not_choose_the_tolerance(run):
    measure = importlib.import_module("measure")
    family = measure.Family("any", "", None)
    results = (1e-3, 0.1, 1.0), (1e-2, 0.9, 1.1), (1e-1, 2.0, 0.5)
    trials = [measure.Trial(family, tol, None, error, {}, time) for tol, error, time in results]
    assert measure.winners(trials)["any"].tolerance == 1e-2


@pytest.mark.parametrize(
    "kind, rows, solver",
    [
        ("contracting", 1, "JaxDopri5"),
        ("oscillating", 100, "Tsit5"),
        ("forced", 100, "Dopri5"),
        ("at rest", 1, "Bosh3"),
        ("neural", 1, "Dopri5"),
    ],
)
def test_random_problems_are_solved_and_differentiated_rightly(run, kind, rows, solver):
    accuracy = importlib.import_module("accuracy")
    results = list(accuracy.sweep(kind, rows, 8, [solver]))
    assert list(map(importlib.import_module("scoring").outcome, results)) == ["right"] * 8


def test_the_sweep_of_random_problems_sees_a_wrong_gradient(run):
    accuracy = importlib.import_module("accuracy")
    results = list(accuracy.sweep("at rest", 1, 4, ["Dopri5, rms, gradient not controlled"]))
    (line,) = accuracy.summary(results)["well-conditioned"]
    assert line["silently wrong"] > 0 and line["value: worst"] < 10


@pytest.mark.parametrize(
    "field, c, value, derivative",
    [
        (lambda xp, y, t, c: jnp.where(xp.less(y, c), 2, 0.5), 1.0, 1.75, 0.75),
        (lambda xp, y, t, c: 0 * y + xp.less(xp.mod(t, 0.8), c), 0.1, 0.3, 3),
        # This state slides along y = c from t = c to t = 1, and then falls by (t - 1) ** 2.
        (lambda xp, y, t, c: xp.sign(c - y) - 2 * xp.relu(t - 0.5), 0.25, -0.75, 1),
    ],
    ids=["threshold", "duty cycle", "sliding"],
)
def test_the_reference_for_switches_agrees_with_closed_forms(run, x64, field, c, value, derivative):
    piecewise = importlib.import_module("piecewise")
    solver = piecewise.Piecewise(lambda xp, y, t, inputs: field(xp, y, t, inputs[1]), 1, False)
    z, _ = solver.solve(np.array([0, c]), np.array([0.0, 2.0]), 1e-11, 1e-11)
    np.testing.assert_allclose(z[0, [0, 2], 0], [value, derivative], atol=1e-9)


def test_the_sweep_of_a_family_tells_the_three_outcomes_apart(run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    accuracy, held_out = map(importlib.import_module, ["accuracy", "held_out"])
    outcome = importlib.import_module("scoring").outcome

    def refuse(*_):
        raise ValueError("No gradient.")

    solvers = {
        "right": partial(held_out.odeint, "Dopri5"),
        "fails openly": refuse,
        "silently wrong": lambda f, y0, t, params: y0 + t[1:, None] * f(y0, t[0], params),
    }
    results = accuracy.family_sweep.sweep(accuracy.FAMILIES["scaled time"], 2, 0, solvers)
    assert len(results) == 6
    assert all(outcome(row) == row["solver"] for row in results)
    assert "No gradient." in accuracy.family_sweep.describe(results)
