"""Scores from Python. `training/test_division.py` tests which shapes are scored."""

import shutil

import numpy as np
import pytest
from scipy import stats

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import cli

from .tiny import CLOUDS, MEAN, STD


@pytest.fixture
def run(stored_runs):
    return stored_runs / "gaussian"


def test_each_shape_is_scored_under_its_name(run, tmp_path, capsys):
    points = {"near.npy": MEAN, "off.npy": MEAN + 2 * STD}
    for name, point in points.items():
        np.save(tmp_path / name, np.tile(point, (80, 1)))
    figures = pointflow.evaluate(run, tmp_path, split="all", each=True)
    assert (figures["split"], figures["shapes"]) == ("all", 2)
    near, off = figures["each"]
    for row, (name, point) in zip((near, off), points.items(), strict=True):
        assert row["name"] == str(tmp_path / name)
        assert row["nll"] == pytest.approx(-stats.norm.logpdf(point, MEAN, STD).mean(), abs=1e-3)
    assert figures["recon_cd"] == pytest.approx((near["recon_cd"] + off["recon_cd"]) / 2)

    assert (
        cli.main(["evaluate", str(run), "--data", str(tmp_path), "--split", "all", "--each"]) == 0
    )
    worst = capsys.readouterr().out.splitlines()[-2]
    assert worst.split() == [f"{off['recon_cd']:.6g}", f"{off['nll']:.6g}", off["name"]]


def test_one_shape_gets_no_figures_of_sets_and_best_takes_the_best(run, stored_runs, tmp_path):
    cloud = [np.vstack(CLOUDS[:2])]
    figures = pointflow.evaluate(run, cloud, split="all")
    assert list(figures) == ["split", "shapes", "recon_cd", "nll"]
    both = shutil.copytree(stored_runs / "broken", tmp_path / "run")
    shutil.copytree(run / "checkpoints", both / "best/checkpoints")
    assert pointflow.evaluate(both, cloud, split="all", best=True) == figures


def test_compare_counts_its_sets_and_leaves_out_what_one_shape_fixes(caplog):
    moved = CLOUDS + np.array([0.003, 0.004, 0])
    expected = {"samples": 3, "references": 1, "mmd_cd": 5e-5, "jsd": 0}
    assert pointflow.compare(moved, CLOUDS[:1]) == pytest.approx(expected)
    expected |= {"references": 3, "cov_cd": 1, "nna_cd": 0}
    assert pointflow.compare(moved, list(CLOUDS)) == pytest.approx(expected)
    assert "only 3 shapes" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "dev"}, "no split 'dev'.*all"),
        ({"points": 2.5}, "whole number"),
        ({"shapes": 0}, "above 0"),
        ({"categories": "chair"}, "list of names"),
        ({"categories": ["chair"]}, "arrays have no categories"),
        ({"data": CLOUDS[0]}, "single cloud in a list"),
        ({"data": "s3://bucket/shapes"}, "is a URL"),
    ],
)
def test_bad_options_are_explained(run, options, message):
    with pytest.raises(pointflow.UserError, match=message):
        pointflow.evaluate(run, **{"data": CLOUDS} | options)
