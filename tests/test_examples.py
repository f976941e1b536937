"""The short examples train for a few steps, report a figure and draw a picture."""

import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from matplotlib.image import imread

EXAMPLES = Path(__file__).parents[1] / "examples"


def main(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"]


@pytest.mark.parametrize(
    ("name", "steps", "low", "high"),
    [
        ("pendulum", 150, 0.0, 0.4),  # Predicting rest scores 0.73.
        ("density", 30, 2.0, 3.5),  # The data's entropy is 2.1; a standard normal scores 3.9.
        ("classifier", 20, 0.4, 1.0),  # Guessing scores 0.1.
        ("latent_ode", 150, 0.0, 0.7),  # Predicting 0 scores 0.73.
        ("dosing", 60, 0.0, 0.1),  # The noise of a sample.
        ("bouncing_ball", 100, 0.0, 0.1),  # Likewise.
        ("reaction", 60, 0.0, 0.02),  # Twice the noise of a sample.
        ("neural_sde", 20, 0.0, 0.2),  # Staying at 0 scores 0.52.
        ("few_steps", 40, 0.0, 0.45),  # Independent noise scores 1.2, and the noise itself 0.5.
        ("variational", 100, 0.0, 0.1),
        ("earth", 30, 0.5, 1.5),  # The data's entropy is 0.4; the uniform density scores 2.53.
        ("digits", 60, 1.5, 2.9),  # A full-covariance Gaussian scores 2.97.
    ],
)
def test_example_learns_and_draws(name, steps, low, high, tmp_path, capsys):
    # Unoptimised convolutions and kernel sums cost far more than compiling them properly.
    optimized = name in ("classifier", "digits", "earth")
    jax.config.update("jax_disable_most_optimizations", not optimized)
    main(name)(["--steps", str(steps), "--out", str(tmp_path / "picture.png")])
    assert low < float(re.search(r"held-out .*: (\S+)", capsys.readouterr().out)[1]) <= high
    assert np.ptp(imread(tmp_path / "picture.png")) > 0.5


@pytest.mark.unoptimized
def test_the_posterior_example_learns_and_is_scored(tmp_path, capsys):
    """It trains by the clock, and makes one chunk of steps however slow the machine is."""
    reference, picture = tmp_path / "reference.npz", tmp_path / "picture.png"
    narrow = np.random.default_rng(0).normal(0, 0.01, (1, 200, 2))
    np.savez(reference, observations=np.zeros((1, 2)), posteriors=narrow)
    flags = ["--minutes", "1e-9", "--reference", str(reference), "--out", str(picture)]
    with pytest.raises(SystemExit):
        main("posterior")([*flags, "--task", "slcp"])
    main("posterior")(flags)
    out, err = capsys.readouterr()
    assert "another task" in err and -0.2 < float(re.search(r"held-out .*: (\S+)", out)[1]) < 5.2
    assert float(re.search(r"C2ST .* mean (\S+)", out)[1]) > 0.9
    assert np.ptp(imread(picture)) > 0.5


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.py")))
def test_a_missing_folder_is_refused_before_training(name, tmp_path, capsys):
    with pytest.raises(SystemExit):
        main(name)(["--out", str(tmp_path / "missing" / "picture.png")])
    assert "folder that exists" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("head", "row"),
    [
        ("", "10.5,-170"),
        ("\ufeff# From a catalogue.\r\nLATITUDE,LONGITUDE\r\n", "10.5, -170\r"),
        ("name;lat;lon\n;;\n \n", "#1;10.5;-170"),
        ("place,lon,lat\n", '"Off the coast, east",-170,10.5'),
    ],
)
def test_places_are_read_as_people_save_them(head, row, tmp_path):
    (tmp_path / "places.csv").write_bytes((head + f"{row}\n" * 100 + "\n").encode())
    places = runpy.run_path(str(EXAMPLES / "earth.py"))["read_places"](tmp_path / "places.csv")
    assert places.tolist() == [[10.5, -170]] * 100


@pytest.mark.parametrize("row", ["-170,10.5", "10.5,", "1,2,3", "10,5;20,1", "nan,3"])
def test_a_file_that_holds_no_places_is_refused(row, tmp_path, capsys):
    (tmp_path / "places.csv").write_text(f"{row}\n" * 100)
    with pytest.raises(SystemExit):
        main("earth")(["--csv", str(tmp_path / "places.csv")])
    assert "latitude and longitude in degrees" in capsys.readouterr().err
