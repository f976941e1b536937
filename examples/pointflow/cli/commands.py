"""The commands that write a file or a run. Their docstrings are their help."""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from tyro.conf import OmitArgPrefixes

from .. import plots
from ..config import Activation, Layer
from ..data import POINTS, read_shapes, write_clouds
from ..errors import UserError, check_positive
from ..inference import Accuracy, Clouds, Inference, generator, normal
from ..storage import authors, runs
from .arguments import DEFAULT_ACCURACY, AccuracyFlags, check_output
from .bars import track

_CLOUD_FILES = (".npy", ".ply", ".png")
_PICTURED_SHAPES = 64


def _wrote(*files: Path) -> None:
    print(f"Wrote {files[0]}" + (f" to {files[-1]}" if files[1:] else ""), file=sys.stderr)


def _check_clouds_fit(out: Path, shapes: int) -> None:
    if out.suffix.lower() == ".png" and shapes > _PICTURED_SHAPES:
        raise UserError(
            f"a picture holds up to {_PICTURED_SHAPES} shapes, not {shapes}. "
            "Use fewer, or write .npy or .ply."
        )


def _save(out: Path, rows: Mapping[str, Clouds]) -> None:
    """A picture shows all rows; other files get the last."""
    if out.suffix.lower() == ".png":
        plots.save_clouds(out, rows)
        _wrote(out)
    else:
        _wrote(*write_clouds(out, list(rows.values())[-1]))


def _open(run: Path, accuracy: Accuracy) -> Inference:
    return Inference(runs.load(run), accuracy, track)


def sample(
    run: Path,
    /,
    out: Path,
    shapes: int = 8,
    points: int = POINTS,
    truncate: float | None = None,
    truncate_code: float | None = None,
    seed: int = 0,
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Generates new shapes.

    Args:
        out: A .npy, .ply or .png file.
        truncate: Keep the points' noise within this many deviations, for fewer stray points.
        truncate_code: The same for the codes' noise, for more typical shapes.
    """
    check_positive(shapes=shapes, points=points, truncate=truncate, truncate_code=truncate_code)
    check_output(out, _CLOUD_FILES)
    _check_clouds_fit(out, shapes)
    net, rng = _open(run, accuracy), generator(seed)
    _save(out, {"samples": net.sample([points] * shapes, rng, truncate, truncate_code)})


def reconstruct(
    run: Path,
    input: Path,
    /,
    out: Path,
    points: int = POINTS,
    truncate: float | None = None,
    seed: int = 0,
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Encodes shapes and decodes them, to any number of points.

    Args:
        input: A file or a folder of shapes.
        out: A .npy, .ply or .png file.
        truncate: Keep the points' noise within this many deviations, for fewer stray points.
    """
    check_positive(points=points, truncate=truncate)
    check_output(out, _CLOUD_FILES, input)
    net, rng = _open(run, accuracy), generator(seed)
    clouds = [shape.as_cloud(rng) for shape in read_shapes(input)]
    _check_clouds_fit(out, len(clouds))
    decoded = net.reconstruct(clouds, [points] * len(clouds), rng, truncate)
    _save(out, {"input": clouds, "reconstructions": decoded})


def interpolate(
    run: Path,
    inputs: list[Path],
    /,
    out: Path,
    between: tuple[int, int] = (0, 1),
    frames: int = 8,
    points: int = POINTS,
    seed: int = 0,
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Turns one shape into another.

    Args:
        inputs: Two files of one shape each, or any files and folders.
        out: A .npy, .ply or .png file.
        between: Which two of the inputs' shapes, counting from 0.
        frames: Shapes to make, both ends included.
    """
    check_positive(frames=frames, points=points)
    check_output(out, _CLOUD_FILES, *inputs)
    _check_clouds_fit(out, frames)
    net, rng = _open(run, accuracy), generator(seed)
    shapes = [shape for path in inputs for shape in read_shapes(path)]
    if not all(0 <= index < len(shapes) for index in between):
        raise UserError(
            f"cannot go from shape {between[0]} to shape {between[1]}, counting from 0, of "
            f"{len(shapes)}. Give more shapes, or change --between."
        )
    pair = [shapes[index].as_cloud(rng) for index in between]
    _save(out, {"interpolation": net.interpolate(pair, frames, normal(rng, (points, 3), None))})


def trajectory(
    run: Path,
    /,
    out: Path,
    shapes: int = 4,
    points: int = POINTS,
    seed: int = 0,
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Draws noise flowing into new shapes, a row for each.

    Args:
        out: A .png file.
    """
    check_positive(shapes=shapes, points=points)
    check_output(out, (".png",))
    _check_clouds_fit(out, shapes)
    net, rng = _open(run, accuracy), generator(seed)
    paths = net.trajectories(shapes, points, frames=8, rng=rng)
    _save(out, {f"sample {i}": list(path) for i, path in enumerate(paths)})


def encode(
    run: Path,
    input: Path,
    /,
    out: Path,
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Writes each shape's mean code.

    Args:
        input: A file or a folder of shapes.
        out: A .npy file, for an array (shapes, code).
    """
    check_output(out, (".npy",), input)
    net, rng = _open(run, accuracy), generator(0)
    codes = net.encode([shape.as_cloud(rng) for shape in read_shapes(input)])
    with out.open("wb") as file:
        np.save(file, codes)
    _wrote(out)


def score(
    run: Path,
    input: Path,
    /,
    out: Path,
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Writes the exact log-density of each point, given its shape's mean code.

    Args:
        input: A file or a folder of shapes. Of a mesh, the vertices are scored.
        out: A .npy file, for an array (shapes, points); or a .npz, for an array of each shape.
    """
    check_output(out, (".npy", ".npz"), input)
    net, rng = _open(run, accuracy), generator(0)
    shapes = read_shapes(input)
    clouds, stacked = [shape.points for shape in shapes], out.suffix.lower() == ".npy"
    if stacked and len({len(cloud) for cloud in clouds}) > 1:
        raise UserError(
            "the shapes have different numbers of points, so their scores are not one array. "
            f"Use --out {out.with_suffix('.npz')} for an array of each."
        )
    scores = net.log_prob(clouds, [shape.as_cloud(rng) for shape in shapes])
    with out.open("wb") as file:
        if stacked:
            np.save(file, scores)
        else:
            np.savez(file, *scores)
    _wrote(out)


def import_checkpoint(
    checkpoint: Path,
    /,
    out: Path,
    layer: Layer | None = None,
    activation: Activation = "tanh",
    end_time: float = 0.5,
    mean: tuple[float, float, float] = (0.0, 0.0, 0.0),
    std: tuple[float, ...] = (1.0,),
) -> None:
    """Makes a run from a checkpoint of the PointFlow authors' code.

    The options give what such a file does not hold.

    Args:
        out: A new folder for the run.
        layer: Needed only for concatscale and scale; the others show in the file.
        end_time: T, if the file has no learned one.
        mean: The training set's mean.
        std: Its standard deviation: one number, or one for each axis.
    """
    authors.import_run(checkpoint, out, layer, activation, end_time, mean, std)
    _wrote(out)
