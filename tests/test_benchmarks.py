"""hk_ode's own entries in the benchmark run, and agree with the plainly written field."""

import importlib
import json
from pathlib import Path

import pytest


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
