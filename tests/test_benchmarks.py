"""hk_ode's own entries in the benchmark run, and agree with the plainly written field."""

import importlib
import json
from functools import partial
from pathlib import Path

import jax
import numpy as np
import pytest

import hk_ode


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    module = importlib.import_module("run")
    monkeypatch.setattr("measure.TOLERANCES", (1e-2, 1e-3, 1e-5))
    return module


def rows_of(part, folder):
    assert f"### {part}" in (folder / "benchmark.md").read_text()
    assert (folder / "benchmark.png").stat().st_size > 0
    return json.loads((folder / "benchmark.json").read_text())["tables"][part]


@pytest.mark.unoptimized  # It checks the race, which compiles a dozen programs, and not the solver.
@pytest.mark.parametrize("part", ["lanes", "small", "sampling"])
def test_a_flow_is_accurate_on_one_device_and_on_a_device_a_core(run, part, tmp_path, monkeypatch):
    work = run.WORKS[part]
    small = run.Work(part, 8, 4, work.points and 16, work.sampling, training_steps=0)
    monkeypatch.setitem(run.WORKS, part, small)
    monkeypatch.setattr("contestants.OURS", {"Tsit5": hk_ode.Tsit5()})
    run.Benchmark(tmp_path, quick=False, peers=False).run(part)

    one, several = rows_of(part, tmp_path)
    assert (one["contestant"], several["contestant"]) == ("hk_ode", "hk_ode" + run.PER_CORE)
    error = "sample error" if work.sampling else "gradient error"
    assert one[error] < 1e-2
    assert several[error] == pytest.approx(one[error], abs=1e-5)


@pytest.mark.unoptimized
def test_the_tiny_work_is_accurate(run, tmp_path):
    run.Benchmark(tmp_path, quick=True, peers=False).run("tiny")
    (row,) = rows_of("tiny", tmp_path)
    assert row["contestant"] == "hk_ode"
    assert row["gradient error"] < 1e-2


@pytest.mark.unoptimized
@pytest.mark.parametrize("name", ["ode_rnn", "balls"])
def test_a_scan_of_diffrax_solves_computes_what_one_hybrid_solve_does(run, name):
    work = run.hybrid_work.WORKS[name](lanes=3)

    def ends(solve, solver):
        return jax.jit(jax.vmap(partial(solve, solver, 1e-6, work.params)))(work.data)

    ours, theirs = ends(work.ours, hk_ode.Tsit5()), ends(work.theirs, ("Tsit5", None))
    np.testing.assert_allclose(ours, theirs, atol=5e-4)


@pytest.mark.parametrize(
    "first, loosen, tried",
    [
        (1e-2, True, [1e-2, 1e-3]),
        (1e-2, False, [1e-2, 1e-3]),
        (1e-4, True, [1e-4, 1e-3, 1e-2]),
        (1e-4, False, [1e-4]),
    ],
)
def test_a_sweep_ends_beside_the_loosest_accurate_tolerance(run, first, loosen, tried, monkeypatch):
    measure = importlib.import_module("measure")
    monkeypatch.setattr(measure, "TOLERANCES", (1e-1, 1e-2, 1e-3, 1e-4, 1e-5))

    def build(tolerance):  # Samples may be 1e-3 off.
        return measure.Runner(lambda: np.full(3, tolerance / 2), lambda: 0.0)

    trials = measure.sweep([measure.Family("any", "", build, first)], np.zeros(3), loosen)
    assert [trial.tolerance for trial in trials] == tried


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
    assert list(map(accuracy.outcome, results)) == ["right"] * 8


def test_the_sweep_of_random_problems_sees_a_wrong_gradient(run):
    accuracy = importlib.import_module("accuracy")
    results = list(accuracy.sweep("at rest", 1, 4, ["Dopri5, rms, gradient not controlled"]))
    (line,) = accuracy.summary(results)["well-conditioned"]
    assert line["silently wrong"] > 0 and line["value: worst"] < 10
