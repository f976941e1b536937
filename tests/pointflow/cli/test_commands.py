import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import trimesh
from matplotlib.image import imread
from scipy import stats
from scipy.spatial.distance import cdist

import hk_ode_pointflow as pointflow
from hk_ode_pointflow import cli, inference, metrics
from hk_ode_pointflow.data import read_shapes
from hk_ode_pointflow.errors import UserError
from hk_ode_pointflow.inference import Encoded

from .. import tiny
from ..tiny import CLOUDS, MEAN, STD


@pytest.fixture
def run(stored_runs, tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds the runs and in.npy. Returns its output or error."""
    monkeypatch.chdir(tmp_path)
    np.save("in.npy", CLOUDS)
    for stored in stored_runs.iterdir():
        Path(stored.name).symlink_to(stored)

    def run(command, status=0):
        result = cli.main(command.split())
        printed = capsys.readouterr()
        assert result == status, printed.err
        return printed.err if status else printed.out

    return run


def save_unequal(folder, counts):
    Path(folder).mkdir()
    for i, count in enumerate(counts):
        np.save(f"{folder}/{i}.npy", CLOUDS[i, :count])


def test_sample_is_seeded_and_the_same_in_every_format(run):
    for name, seed in [("a.npy", 1), ("new/b.ply", 1), ("c.npy", 2), ("d.png", 1)]:
        run(f"sample run --shapes 3 --points 40 --seed {seed} --out {name}")
    assert np.load("a.npy").shape == (3, 40, 3)
    np.testing.assert_array_equal(np.load("a.npy"), [shape.points for shape in read_shapes("new")])
    assert not np.any(np.load("a.npy") == np.load("c.npy"))
    assert imread("d.png").shape[:2] == (200, 640)


def test_truncated_samples_follow_the_truncated_normal_in_the_datas_units(run):
    run("sample gaussian --shapes 2 --points 5001 --truncate 1.5 --truncate-code 1 --out a.npy")
    noise = ((np.load("a.npy") - MEAN) / STD / (1 + 1e-4)).ravel()
    assert len(noise) == 2 * 5001 * 3 and np.abs(noise).max() <= 1.5
    inside = stats.norm.cdf(1.5) - stats.norm.cdf(-1.5)
    cumulative = (stats.norm.cdf(noise) - stats.norm.cdf(-1.5)) / inside
    assert stats.kstest(cumulative, "uniform").pvalue > 0.01


def test_score_is_the_density_in_the_datas_units(run):
    run("score gaussian in.npy --out a.npy")
    expected = stats.norm.logpdf(CLOUDS, MEAN, STD * (1 + 1e-4)).sum(-1)
    np.testing.assert_allclose(np.load("a.npy"), expected, atol=1e-4)


def test_tiles_and_unequal_counts_change_neither_scores_nor_their_order(run, monkeypatch):
    save_unequal("some", [40, 1, 23])
    run("score run some --out whole.npz")
    run("encode run some --out whole.npy")
    run("score run in.npy --out stack.npy")
    monkeypatch.setattr(inference.runner, "_TILE_POINTS", 6)
    run("score run some --out tiled.npz")
    run("encode run some --out tiled.npy")
    whole, tiled = (list(np.load(name).values()) for name in ("whole.npz", "tiled.npz"))
    assert [len(scores) for scores in tiled] == [40, 1, 23]
    np.testing.assert_allclose(np.concatenate(tiled), np.concatenate(whole), atol=1e-3)
    np.testing.assert_allclose(tiled[0], np.load("stack.npy")[0], atol=1e-3)
    np.testing.assert_allclose(np.load("tiled.npy"), np.load("whole.npy"), atol=1e-5)
    assert np.load("whole.npy").shape == (3, 4) and np.ptp(np.load("whole.npy"), axis=0).all()
    assert "--out a.npz" in run("score run some --out a.npy", 1)


def test_interpolation_runs_from_one_reconstruction_to_the_other(run):
    run("interpolate run in.npy --between 2 0 --frames 3 --points 40 --out path.npy")
    for end, index in [(0, 2), (-1, 0)]:
        np.save("one.npy", CLOUDS[index])
        run("reconstruct run one.npy --points 40 --out end.npy")
        np.testing.assert_allclose(
            np.load("path.npy")[end], np.load("end.npy")[0], rtol=0, atol=1e-3
        )
    assert np.abs(np.diff(np.load("path.npy"), axis=0)).max(axis=(1, 2)).min() > 2e-3


def test_a_trajectory_runs_from_noise_to_the_shape(run, trained):
    net, noise, codes = inference.Inference(trained), list(CLOUDS - MEAN), Encoded(np.ones((3, 4)))
    paths = np.array(net.decode(codes, noise, frames=8))
    np.testing.assert_allclose((paths[:, :, 0] - MEAN) / STD, noise, rtol=2e-4)
    np.testing.assert_allclose(paths[:, :, -1], net.decode(codes, noise), rtol=0, atol=1e-3)
    run("trajectory run --shapes 3 --points 40 --out a.png")
    assert imread("a.png").shape[:2] == (600, 1640)


@pytest.mark.unoptimized
def test_meshes_are_input_too(run):
    trimesh.creation.box().apply_translation(MEAN.round()).export("box.obj")
    run("score run box.obj --out a.npy")
    run("reconstruct run box.obj --points 40 --out b.npy")
    assert (np.load("a.npy").shape, np.load("b.npy").shape) == ((1, 8), (1, 40, 3))


def test_the_mesh_of_a_gaussian_is_the_ellipsoid_that_holds_most_of_it(run):
    run("sample gaussian --shapes 1 --mesh --steps 1 --out a.ply")
    (shape,) = read_shapes("a.ply")
    radii = np.linalg.norm((shape.points - MEAN) / STD, axis=1)
    assert np.median(radii) == pytest.approx(stats.chi(3).ppf(0.88), rel=0.1)
    assert trimesh.Trimesh(shape.points, shape.faces, process=False).is_watertight


def test_a_stray_point_changes_no_code(run):
    np.save("dirty.npy", np.vstack([CLOUDS[0], MEAN + 100 * STD]))
    run("encode run dirty.npy --out dirty_code.npy")
    run("encode run in.npy --out codes.npy")
    np.testing.assert_allclose(np.load("dirty_code.npy")[0], np.load("codes.npy")[0], atol=1e-6)


@pytest.mark.parametrize(
    ("cloud", "cause"),
    [(MEAN + 1000 * (CLOUDS[0] - MEAN), "other units"), (CLOUDS[0] + 1000, "lies far from")],
)
def test_a_scan_in_other_units_or_elsewhere_is_named(run, cloud, cause):
    np.save("odd.npy", cloud)
    for command in ("reconstruct run", "encode run", "interpolate run in.npy --between 0 3"):
        words = command.split()
        error = run(" ".join([*words[:3], "odd.npy", *words[3:], "--out a.npy"]), 1)
        assert "odd.npy: " in error and cause in error
    with pytest.raises(UserError, match=cause):
        pointflow.load("run").reconstruct([cloud])


def test_evaluate_scores_a_gaussian_at_its_entropy(run):
    for split in ("train", "val"):
        Path("data", split).mkdir(parents=True)
        np.save(
            f"data/{split}/a.npy", MEAN + STD * np.random.default_rng(1).normal(size=(9, 400, 3))
        )
    figures = json.loads(run("evaluate gaussian --data data --shapes 8 --points 200 --emd --json"))
    kinds = ("recon", "mmd", "cov", "nna")
    assert (figures.pop("split"), figures.pop("shapes")) == ("val", 8)
    assert figures.pop("setup")["recon_points"] == 200
    assert set(figures) == {"nll", "jsd"} | {f"{k}_{d}" for k in kinds for d in ("cd", "emd")}
    assert figures["nll"] == pytest.approx(stats.norm.entropy(scale=STD).mean(), abs=0.03)
    draws = STD * np.random.default_rng(2).normal(size=(2, 20, 200, 3))
    assert figures["recon_cd"] == pytest.approx(np.mean(list(map(metrics.chamfer, *draws))), 0.15)


def test_compare_scores_a_shift_and_inspect_counts_points(run):
    np.save("moved.npy", CLOUDS + np.array([0.003, 0.004, 0]))
    figures = json.loads(run("compare moved.npy in.npy --emd --json"))
    expected = dict(mmd_cd=5e-5, mmd_emd=0.005, cov_cd=1, cov_emd=1, nna_cd=0, nna_emd=0, jsd=0)
    assert figures.pop("setup")["points"] == 40
    assert figures == pytest.approx(expected | {"samples": 3, "references": 3})
    save_unequal("some", [40, 30, 20])
    printed = run("compare some in.npy --emd")
    assert printed == run("compare some in.npy --emd --points 20")
    assert "nna_emd" in printed and ["points", "20"] in map(str.split, printed.splitlines())
    seen = json.loads(run("inspect some --json"))
    assert (seen["shapes"], seen["points"]) == (3, 90)


def test_a_failed_solve_is_an_error_and_writes_nothing(run, trained):
    for command in ("sample broken --shapes 3 --points 40", "score broken in.npy"):
        assert "failed on shape 0" in run(f"{command} --out a.npy", 1)
        assert not Path("a.npy").exists()
    with pytest.raises(UserError, match="failed on shape 1"):
        inference.Inference(trained).decode(
            Encoded(np.full((3, 4), [[0], [np.nan], [0]])), list(CLOUDS - MEAN)
        )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("smaple run", "no command 'smaple'"),
        ("sample nowhere --out a.npy", "not a run"),
        ("sample nowhere --out a.jpg", "must end in .npy or .ply or .png"),
        ("sample nowhere --out in.npy/a.npy", "cannot write"),
        ("sample run --out a.npy --points 0", "--points is 0"),
        ("sample run --out a.npy --truncate nan", "--truncate is nan"),
        ("sample run --out a.npy --seed -1", "--seed is -1"),
        ("sample run --out a.npy --tolerance 0", "tolerance is 0"),
        ("sample run --out a.png --shapes 500", "up to 64 shapes"),
        ("encode run in.npy --out in.npy", "would overwrite"),
        ("sample run --out run", "'run/{name}.ply' for a file of each"),
        ("sample run --out {name}/a.ply", "only in a file's name"),
        ("decode run missing.npy --out a.npy", "no such file"),
        ("reconstruct run missing.ply --out a.npy", "no such file"),
        ("interpolate run in.npy --between 0 3 --out a.npy", "--between"),
        ("sample run --out a.npy --steps 0", "--steps is 0"),
        ("sample run --out a.npy --mesh", "must end in .ply or .obj"),
        ("sample run --out a.npy --category chair", "--model.conditional"),
        ("sample run --out a.npy --best", "no best checkpoint"),
        ("sample run --out a.npy --checkpoint 7", "steps 0, as with --checkpoint 0"),
        ("sample run --out a.npy --best --checkpoint 0", "only one of --best and --checkpoint"),
        ("reconstruct run in.npy --out a.npy --max-misfit nan", "--max-misfit is nan"),
        ("evaluate run --data in.npy --out in.npy", "part of the data"),
        ("evaluate run --data i*.npy --out in.npy", "part of the data"),
        ("interpolate run i*.npy --out in.npy", "would overwrite"),
        ("evaluate run --data in.npy --out a.ply", "ends in .npy"),
        ("evaluate broken --data in.npy --out run/run.json/a.npy", "cannot write"),
        ("compare in.npy in.npy --split test", "Leave out --split"),
        ("reconstruct run in.npy --out a.npy --fit -1", "--fit is -1"),
        ("complete run in.npy --out a.npy", "--training.closing 0.5"),
        ("evaluate run", "Give --data"),
        ("import in.npy --out new", "cannot be read as a PyTorch checkpoint"),
        ("import missing.pt --out new", "missing.pt"),
        ("import in.npy --out run", "already in use"),
        ("import in.npy --out new --std 1 2", "one or three"),
    ],
)
def test_mistakes_get_one_line(run, command, message):
    error = run(command, 1)
    assert message in error and error.count("\n") == 1
    np.testing.assert_array_equal(np.load("in.npy"), CLOUDS)


def test_a_missing_extra_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "tyro", None)
    assert 'pip install ".[pointflow]"' in run("inspect in.npy", 1)


def test_every_command_has_help(run, capsys):
    names = [line.split()[0] for line in run("--help").splitlines()[2:]]
    assert {"train", "sample", "import"} <= set(names)
    for name in names:
        with pytest.raises(SystemExit, match="0"):
            cli.main([name, "--help"])
        assert f"hk-ode-pointflow {name}" in capsys.readouterr().out


def test_the_script_works_from_any_folder_and_trains_by_default(tmp_path):
    script = [sys.executable, "-X", "importtime", tiny.SCRIPT]
    command = [*script, "--out", "run", "--data", "missing"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1
    assert "missing: there is no such file" in done.stderr and "Traceback" not in done.stderr
    for slow in ("scipy.stats", "scipy.spatial", "scipy.optimize", "matplotlib"):
        assert f" {slow}" not in done.stderr, "it should be imported only where it is used"


def test_numbered_files_are_never_overwritten(run):
    Path("scans").mkdir()
    Path("scans/scan_000.ply").write_text("mine")
    assert "is there already" in run("reconstruct run in.npy --out scans/scan.ply", status=1)
    assert Path("scans/scan_000.ply").read_text() == "mine"


def test_python_gives_what_the_commands_write(run):
    loaded = pointflow.load("run")
    run("sample run --shapes 3 --points 40 --seed 1 --truncate 2 --truncate-code 1 --out new.npy")
    new = loaded.sample(3, 40, seed=1, truncate=2, truncate_code=1)
    np.testing.assert_array_equal(new, np.load("new.npy"))
    run("encode run in.npy --out codes.npy")
    np.testing.assert_array_equal(loaded.encode(CLOUDS), np.load("codes.npy"))
    run("reconstruct run in.npy --points 40 --seed 2 --truncate 3 --out again.npy")
    again = loaded.decode(np.load("codes.npy"), 40, seed=2, truncate=3)
    np.testing.assert_array_equal(again, np.load("again.npy"))
    run("score run in.npy --out scores.npy")
    np.testing.assert_array_equal(loaded.log_prob(CLOUDS), np.load("scores.npy"))


NAMES = ["file", "left/scan", "right/scan"]


def save_named():
    for name, cloud in zip(NAMES, CLOUDS, strict=True):
        Path("scans", name).parent.mkdir(exist_ok=True)
        np.save(f"scans/{name}.npy", cloud)


def listed(result):
    return json.loads(Path(f"{result}.names.json").read_text())


def test_results_for_a_folder_carry_its_names(run):
    save_named()
    for out in ("all.npy", "numbered/a.ply", "named/{name}.ply"):
        run(f"reconstruct run scans --points 40 --out {out}")
    for out in ("scores.npz", "scores/{name}.npy"):
        run(f"score run scans --out {out}")
    assert listed("all.npy") == listed("numbered/a.ply") == listed("scores.npz") == NAMES
    for i, name in enumerate(NAMES):
        for file in (f"numbered/a_00{i}.ply", f"named/{name}.ply"):
            np.testing.assert_array_equal(read_shapes(file)[0].points, np.load("all.npy")[i])
        scores = np.load(f"scores/{name}.npy")
        np.testing.assert_array_equal(scores, dict(np.load("scores.npz"))[f"arr_{i}"])
    run("sample run --shapes 3 --points 40 --out all.npy")
    assert not Path("all.npy.names.json").exists()


def test_decode_undoes_encode_names_and_all(run):
    save_named()
    run("reconstruct run scans --points 40 --seed 2 --out again.npy")
    for codes in ("codes.npy", "codes.npz"):
        run(f"encode run scans --out {codes}")
        run(f"decode run {codes} --points 40 --seed 2 --out decoded.npy")
        np.testing.assert_array_equal(np.load("decoded.npy"), np.load("again.npy"))
        assert listed("decoded.npy") == NAMES
    np.testing.assert_array_equal(dict(np.load("codes.npz"))["left/scan"], np.load("codes.npy")[1])


@pytest.mark.parametrize("out", ["codes.npz", "codes.npy", "{name}.npz", "{name}.npy"])
def test_the_codes_of_another_model_are_refused(run, out):
    run(f"encode gaussian in.npy --out {out}")
    file = out.format(name="in[0]")
    error = run(f"decode run {file} --points 40 --out a.npy", 1)
    assert "codes of another model" in error and "--checkpoint 0" in error
    run(f"decode gaussian {file} --points 40 --out a.npy")


def test_a_scan_on_its_side_is_refused_and_every_distance_is_told(run, capsys):
    upright = STD * np.random.default_rng(0).normal(size=(200, 3))
    np.save("scans.npy", MEAN + np.stack([upright, upright[:, [0, 2, 1]]]))
    error = run("reconstruct gaussian scans.npy --points 40 --out a.npy", 1)
    assert "scans.npy[1]: does not fit" in error and "scans.npy[0]: does not fit" not in error
    assert "--max-misfit inf" in error and not Path("a.npy").exists()
    command = "reconstruct gaussian scans.npy --points 40 --max-misfit inf --out a.npy"
    assert cli.main(command.split()) == 0
    told = capsys.readouterr().err
    for i, pair in enumerate(zip(np.load("scans.npy"), np.load("a.npy"), strict=True)):
        squares = cdist(*pair, "sqeuclidean")
        assert (
            f"scans.npy[{i}]: distance {squares.min(0).mean() + squares.min(1).mean():.4g}" in told
        )
    with pytest.raises(UserError, match=r"clouds\[1\]: does not fit"):
        pointflow.load("gaussian").reconstruct(np.load("scans.npy"), 40)


@pytest.mark.parametrize(
    ("codes", "message"),
    [
        (np.ones((2, 5)), "float64 (2, 5), but this run's codes are (shapes, 4)"),
        (CLOUDS, "`reconstruct` takes those"),
        (np.ones((0, 4)), "holds no codes"),
        (np.array([[0] * 4, [np.nan] * 4]), "code 1, counting from 0, holds NaN"),
        (np.array([None]), "not a NumPy file of numbers"),
    ],
)
def test_wrong_codes_are_refused(run, codes, message):
    np.save("codes.npy", codes)
    assert message in run("decode run codes.npy --out a.npy", 1)


def test_inputs_are_not_overwritten_by_name_or_through_a_link(run):
    save_named()
    assert "file.npy is there already" in run("reconstruct run scans --out scans/{name}.npy", 1)
    Path("scans/link.npy").symlink_to("../in.npy")
    assert "would overwrite" in run("encode run scans --out in.npy", 1)
    np.testing.assert_array_equal(np.load("scans/file.npy"), CLOUDS[0])
    np.testing.assert_array_equal(np.load("in.npy"), CLOUDS)
