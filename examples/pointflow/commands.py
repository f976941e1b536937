"""The commands that write a file or a run. Their docstrings are their help."""

import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from tyro.conf import OmitArgPrefixes

from . import authors, plots, runs
from .arguments import POINTS, as_cloud, check_output, check_positive, generator
from .config import Activation, Config, Layer
from .data import Shape, read_shapes, write_clouds
from .errors import UserError
from .inference import USUAL, Accuracy, Clouds, Inference, normal
from .normalisation import Normalisation
from .torch_file import read_state_dict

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


def save_overview(path: Path, trained: runs.Trained, shapes: Sequence[Shape]) -> None:
    """A picture of the first shapes, their reconstructions and new samples."""
    net, rng = Inference(trained), generator(0)
    clouds = [as_cloud(shape, rng, POINTS) for shape in shapes[:8]]
    counts = [POINTS] * len(clouds)
    rows = {"data": clouds, "reconstructions": net.reconstruct(clouds, counts, rng)}
    if net.has_prior:
        rows["new samples"] = net.sample(counts, rng)
    plots.save_clouds(path, rows)


def sample(
    run: Path,
    /,
    out: Path,
    shapes: int = 8,
    points: int = POINTS,
    truncate: float | None = None,
    truncate_code: float | None = None,
    seed: int = 0,
    accuracy: OmitArgPrefixes[Accuracy] = USUAL,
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
    net, rng = Inference(runs.load(run), accuracy), generator(seed)
    codes = net.new_codes(shapes, rng, truncate_code)
    noise = list(normal(rng, (shapes, points, 3), truncate))
    _save(out, {"samples": net.decode(codes, noise)})


def reconstruct(
    run: Path,
    input: Path,
    /,
    out: Path,
    points: int = POINTS,
    truncate: float | None = None,
    seed: int = 0,
    accuracy: OmitArgPrefixes[Accuracy] = USUAL,
) -> None:
    """Encodes shapes and decodes them, to any number of points.

    Args:
        input: A file or a folder of shapes.
        out: A .npy, .ply or .png file.
        truncate: Keep the points' noise within this many deviations, for fewer stray points.
    """
    check_positive(points=points, truncate=truncate)
    check_output(out, _CLOUD_FILES, input)
    net, rng = Inference(runs.load(run), accuracy), generator(seed)
    clouds = [as_cloud(shape, rng) for shape in read_shapes(input)]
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
    accuracy: OmitArgPrefixes[Accuracy] = USUAL,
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
    net, rng = Inference(runs.load(run), accuracy), generator(seed)
    shapes = [shape for path in inputs for shape in read_shapes(path)]
    if not all(0 <= index < len(shapes) for index in between):
        raise UserError(
            f"cannot go from shape {between[0]} to shape {between[1]}, counting from 0, of "
            f"{len(shapes)}. Give more shapes, or change --between."
        )
    pair = [as_cloud(shapes[index], rng) for index in between]
    _save(out, {"interpolation": net.interpolate(pair, frames, normal(rng, (points, 3), None))})


def trajectory(
    run: Path,
    /,
    out: Path,
    shapes: int = 4,
    points: int = POINTS,
    seed: int = 0,
    accuracy: OmitArgPrefixes[Accuracy] = USUAL,
) -> None:
    """Draws noise flowing into new shapes, a row for each.

    Args:
        out: A .png file.
    """
    check_positive(shapes=shapes, points=points)
    check_output(out, (".png",))
    _check_clouds_fit(out, shapes)
    net, rng = Inference(runs.load(run), accuracy), generator(seed)
    codes, frames = net.new_codes(shapes, rng), 8
    paths = net.decode(codes, list(normal(rng, (shapes, points, 3), None)), frames=frames)
    shown = np.linspace(0, paths[0].shape[1] - 1, frames).round().astype(int)  # Of all blocks'.
    _save(out, {f"sample {i}": [path[:, t] for t in shown] for i, path in enumerate(paths)})


def encode(
    run: Path, input: Path, /, out: Path, accuracy: OmitArgPrefixes[Accuracy] = USUAL
) -> None:
    """Writes each shape's mean code.

    Args:
        input: A file or a folder of shapes.
        out: A .npy file, for an array (shapes, code).
    """
    check_output(out, (".npy",), input)
    net, rng = Inference(runs.load(run), accuracy), generator(0)
    codes = net.encode([as_cloud(shape, rng) for shape in read_shapes(input)])
    with out.open("wb") as file:
        np.save(file, codes)
    _wrote(out)


def score(
    run: Path, input: Path, /, out: Path, accuracy: OmitArgPrefixes[Accuracy] = USUAL
) -> None:
    """Writes the exact log-density of each point, given its shape's mean code.

    Args:
        input: A file or a folder of shapes. Of a mesh, the vertices are scored.
        out: A .npy file, for an array (shapes, points); or a .npz, for an array of each shape.
    """
    check_output(out, (".npy", ".npz"), input)
    net, rng = Inference(runs.load(run), accuracy), generator(0)
    shapes = read_shapes(input)
    clouds, stacked = [shape.points for shape in shapes], out.suffix.lower() == ".npy"
    if stacked and len({len(cloud) for cloud in clouds}) > 1:
        raise UserError(
            "the shapes have different numbers of points, so their scores are not one array. "
            f"Use --out {out.with_suffix('.npz')} for an array of each."
        )
    scores = net.log_prob(clouds, [as_cloud(shape, rng) for shape in shapes])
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
    if len(std) not in (1, 3) or min(std) <= 0 or not all(map(math.isfinite, mean + std)):
        raise UserError("--mean takes three finite numbers, and --std one or three above 0.")
    runs.check_vacant(out)
    config, params, state = authors.convert(
        read_state_dict(checkpoint), layer, activation, end_time
    )
    units = Normalisation(mean, std * (3 // len(std)), per_axis=len(std) == 3)
    runs.create(out, runs.Trained(Config(model=config), params, state, units))
    _wrote(out)
