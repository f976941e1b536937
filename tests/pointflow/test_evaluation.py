"""Scores from Python. `training/test_division.py` tests which shapes are scored."""

import json
import shutil

import numpy as np
import pytest
from scipy import stats

import hk_ode
import hk_ode_pointflow as pointflow
from hk_ode_pointflow import cli, metrics, selection
from hk_ode_pointflow.data import load_split
from hk_ode_pointflow.storage import checkpoints

from .tiny import CLOUDS, MEAN, RUN_FORMAT_2, RUN_FORMAT_3, STD, shapes_of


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
    assert list(figures) == ["split", "shapes", "recon_cd", "nll", "setup"]
    both = shutil.copytree(stored_runs / "broken", tmp_path / "run")
    shutil.copytree(run / "checkpoints", both / "best/checkpoints")
    figures["setup"]["run"] = str(both)
    assert pointflow.evaluate(both, cloud, split="all", best=True) == figures


def test_the_result_says_what_was_scored_and_how(run, tmp_path, caplog):
    clouds = np.concatenate([CLOUDS, CLOUDS[::-1]], axis=1)
    clouds[0, 0] += 100 * STD  # A stray point does not lower the counts.
    np.save(file := tmp_path / "a.npy", clouds)
    assert pointflow.evaluate(run, file, split="all", seed=3)["setup"] == {
        "version": hk_ode.__version__,
        "run": str(run),
        "checkpoint": 0,
        "checksum": f"{checkpoints.checksum(checkpoints.restore(run)):08x}",
        "closing": False,
        "data": str(file),
        "categories": [],
        "points": 80,
        "recon_points": 40,
        "normalise": False,
        "steps": None,
        "fit": 0,
        "seed": 3,
        "repeats": 1,
        "tolerance": 1e-3,
        "float64": False,
    }
    assert "Reconstructions are scored on 40 points of every shape" in caplog.text


def test_repeats_give_the_mean_and_standard_error_of_their_seeds(run, tmp_path):
    clouds = np.concatenate([CLOUDS, CLOUDS[::-1]], axis=1)
    options = {"split": "all", "points": 40, "each": True}
    singles = [
        pointflow.evaluate(run, clouds, seed=seed, out=tmp_path / f"{seed}.npy", **options)
        for seed in (4, 5, 6)
    ]
    pooled = pointflow.evaluate(run, clouds, seed=4, repeats=3, out=tmp_path / "a.npy", **options)
    for key in ("recon_cd", "nll", "mmd_cd", "cov_cd", "nna_cd", "jsd"):
        values = [single[key] for single in singles]
        assert pooled[key] == pytest.approx(np.mean(values))
        assert pooled[f"{key}_se"] == pytest.approx(stats.sem(values))
    assert pooled["each"][1]["nll"] == pytest.approx(
        np.mean([s["each"][1]["nll"] for s in singles])
    )
    saved = np.concatenate([np.load(tmp_path / f"{seed}.npy") for seed in (4, 5, 6)])
    np.testing.assert_array_equal(np.load(tmp_path / "a.npy"), saved)


@pytest.mark.parametrize("normalise", [False, True])
def test_the_saved_samples_are_those_that_were_scored(run, tmp_path, normalise, capsys):
    train = MEAN + STD * np.random.default_rng(1).normal(size=(5, 40, 3))
    for split, clouds in {"train": train, "val": CLOUDS}.items():
        (tmp_path / "data" / split).mkdir(parents=True)
        np.save(tmp_path / "data" / split / "a.npy", clouds)
    flags = ["--data", tmp_path / "data", "--out", tmp_path / "new.npy", "--nearest", "--json"]
    assert cli.main(list(map(str, ["evaluate", run, *flags, *["--normalise"] * normalise]))) == 0
    figures, new = json.loads(capsys.readouterr().out), np.load(tmp_path / "new.npy")
    again = pointflow.compare(new, tmp_path / "data", normalise=normalise)
    assert all(figures[key] == again[key] for key in ("mmd_cd", "cov_cd", "nna_cd", "jsd"))

    def distances(clouds):
        box = metrics.in_unit_box if normalise else np.asarray
        return np.array([[metrics.chamfer(box(a), box(b)) for b in train] for a in clouds])

    assert [row["cd"] for row in figures["nearest"]] == pytest.approx(distances(new).min(1))
    names = [f"{tmp_path / 'data/train/a.npy'}[{i}]" for i in distances(new).argmin(1)]
    assert [row["name"] for row in figures["nearest"]] == names
    for key, clouds in {"nearest_cd": new, "reference_nearest_cd": CLOUDS}.items():
        assert figures[key] == pytest.approx(np.median(distances(clouds).min(1)))


def test_a_small_training_shape_changes_no_other_figure(run, tmp_path):
    for name, clouds in {"train/a": CLOUDS, "train/b": CLOUDS[0, :20], "val/a": CLOUDS}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, clouds)
    plain, near = (pointflow.evaluate(run, tmp_path, nearest=n) for n in (False, True))
    assert near["setup"].pop("nearest_points") == 20
    assert {key: near[key] for key in plain} == plain
    np.save(tmp_path / "train/b", CLOUDS[0, :4])
    with pytest.raises(pointflow.UserError, match=r"b\.npy: has 4 points.*Leave out `nearest=`"):
        pointflow.evaluate(run, tmp_path, nearest=True)


def test_one_tiny_cloud_does_not_set_the_count_for_all(run, tmp_path):
    np.save(tmp_path / "a.npy", CLOUDS)
    np.save(tmp_path / "pose.npy", np.eye(4))
    message = r"pose\.npy: has 4 points where others have 40.*`points=4`"
    with pytest.raises(pointflow.UserError, match=message):
        pointflow.evaluate(run, tmp_path, split="all")
    with pytest.raises(pointflow.UserError, match=message):
        pointflow.compare(CLOUDS, tmp_path)
    assert pointflow.compare(CLOUDS, tmp_path, points=4)["setup"]["points"] == 4
    assert pointflow.compare(CLOUDS[:, :4], tmp_path)["setup"]["points"] == 4
    scans = [np.random.default_rng(0).random((n, 3)) for n in (300, 9000)]
    assert pointflow.compare(scans, scans)["setup"]["points"] == 300


def test_the_nearest_shapes_are_sought_among_all_that_were_trained_on_and_no_others():
    arrays = np.load(RUN_FORMAT_2 / "expected.npz")["clouds"]
    found = selection.training_shapes(RUN_FORMAT_2, shapes_of(arrays), ())
    assert [s.name for s in found] == [s.name for s in load_split(shapes_of(arrays), "train")]
    with pytest.raises(pointflow.UserError, match="needs all the training shapes"):
        selection.training_shapes(RUN_FORMAT_2, shapes_of(2 * arrays), ())
    own = selection.training_shapes(RUN_FORMAT_3, shapes_of(arrays), ())
    assert [shape.name for shape in own] == [shape.name for shape in load_split(None, "train")]


def figures_of(samples, references, **options):
    figures = pointflow.compare(samples, references, **options)
    del figures["setup"]
    return figures


def test_compare_takes_equally_many_points_of_every_shape():
    """On a unit segment, n random points leave a mean squared distance of about 1 / (2 n^2)."""
    rng = np.random.default_rng(0)
    sparse, dense = (rng.random((1, n, 1)) * [1, 0, 0] for n in (2000, 16000))
    for points in (None, 4000):
        figures = pointflow.compare(sparse, dense, points=points)
        assert figures["setup"]["points"] == 2000
        assert figures["mmd_cd"] == pytest.approx(2 / (2 * 2000**2), rel=0.2)


def test_compare_takes_one_split_of_a_data_set(tmp_path):
    for count, split in enumerate(("train", "val", "test"), 1):
        (tmp_path / split).mkdir()
        np.save(tmp_path / split / "a.npy", CLOUDS[:count])
    for split, count in {None: 2, "test": 3, "all": 6}.items():
        figures = pointflow.compare(CLOUDS, tmp_path, split=split)
        assert (figures["references"], figures["setup"]["split"]) == (count, split or "val")
    assert pointflow.compare(CLOUDS, tmp_path / "test")["references"] == 3


def test_normalised_scores_ignore_each_shapes_size_and_place():
    moved = (CLOUDS - MEAN) * [[[2]], [[5]], [[0.1]]] + [[[1]], [[-3]], [[8]]]
    figures = pointflow.compare(moved, CLOUDS, normalise=True)
    assert figures["mmd_cd"] == pytest.approx(0, abs=1e-12) and figures["cov_cd"] == 1


def test_compare_counts_its_sets_and_leaves_out_what_one_shape_fixes(caplog):
    moved = CLOUDS + np.array([0.003, 0.004, 0])
    expected = {"samples": 3, "references": 1, "mmd_cd": 5e-5, "jsd": 0}
    assert figures_of(moved, CLOUDS[:1]) == pytest.approx(expected)
    expected |= {"references": 3, "cov_cd": 1, "nna_cd": 0}
    assert figures_of(moved, list(CLOUDS)) == pytest.approx(expected)
    assert "only 3 shapes" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"split": "dev"}, "no split 'dev'.*all"),
        ({"points": 2.5}, "whole number"),
        ({"shapes": 0}, "above 0"),
        ({"repeats": 0}, "above 0"),
        ({"nearest": True}, "needs all the training shapes"),
        ({"categories": "chair"}, "list of names"),
        ({"categories": ["chair"]}, "categories cannot be selected from the arrays"),
        ({"data": CLOUDS[0]}, "single cloud in a list"),
        ({"data": "s3://bucket/shapes"}, "is a URL"),
    ],
)
def test_bad_options_are_explained(run, options, message):
    with pytest.raises(pointflow.UserError, match=message):
        pointflow.evaluate(run, **{"data": CLOUDS} | options)
