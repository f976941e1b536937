"""hk_ode's own entries in the benchmark run, and agree with the plainly written field."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest

import hk_ode


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    module = importlib.import_module("run")
    monkeypatch.setattr("measure.TOLERANCES", (1e-3, 1e-5))
    return module


@pytest.mark.parametrize("part", ["lanes", "small", "sampling", "tiny"])
def test_our_entries_are_accurate(run, part, tmp_path, monkeypatch):
    if part in run.WORKS:
        work = run.WORKS[part]
        small = run.Work(part, 8, 3, work.points and 16, work.sampling, training_steps=0)
        monkeypatch.setitem(run.WORKS, part, small)
    run.Benchmark(tmp_path, quick=True, peers=False).run(part)

    (row,) = json.loads((tmp_path / "benchmark.json").read_text())["tables"][part]
    assert row["contestant"] == "hk_ode"
    assert row.get("gradient error", row.get("sample error")) < 1e-2
    assert f"### {part}" in (tmp_path / "benchmark.md").read_text()
    assert (tmp_path / "benchmark.png").stat().st_size > 0


@pytest.mark.parametrize("points, sampling", [(None, False), (16, False), (16, True)])
def test_the_entry_with_a_device_a_core_computes_what_one_device_does(
    run, points, sampling, tmp_path, monkeypatch
):
    monkeypatch.setattr("contestants.OURS", {"Bosh3": hk_ode.Bosh3()})
    monkeypatch.setattr("measure.TOLERANCES", (1e-3,))
    work = run.Work("any", 8, 4, points, sampling, training_steps=0)
    benchmark = run.Benchmark(tmp_path, quick=False, peers=False)
    benchmark.cnf(work)

    one, several = benchmark.tables["any"]
    assert (one["contestant"], several["contestant"]) == ("hk_ode", "hk_ode" + run.PER_CORE)
    error = "sample error" if sampling else "gradient error"
    assert several[error] == pytest.approx(one[error], abs=1e-5)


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
