"""The commands that write a file or a run. Their docstrings are their help."""

from pathlib import Path

from tyro.conf import OmitArgPrefixes

from ..config import Activation, Layer
from ..data import POINTS, read_shapes
from ..errors import UserError, check_positive
from ..inference import Accuracy, Inference, generator, normal
from ..plots import Up
from ..storage import authors, runs
from .arguments import DEFAULT_ACCURACY, AccuracyFlags
from .bars import track
from .codes import read_codes
from .console import wrote
from .output import ARRAY_FILES, CLOUD_FILES, Output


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
    up: Up = "y",
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Generates new shapes.

    Args:
        out: A .npy, .ply or .png file. With {name} in its name, a file for each shape.
        truncate: Keep the points' noise within this many deviations, for fewer stray points.
        truncate_code: The same for the codes' noise, for more typical shapes.
        up: The axis that points up in a picture.
    """
    check_positive(shapes=shapes, points=points, truncate=truncate, truncate_code=truncate_code)
    output = Output.checked(out, CLOUD_FILES, up=up).of(shapes)
    net, rng = _open(run, accuracy), generator(seed)
    output.save_shapes({"samples": net.sample([points] * shapes, rng, truncate, truncate_code)})


def reconstruct(
    run: Path,
    input: Path,
    /,
    out: Path,
    points: int = POINTS,
    truncate: float | None = None,
    seed: int = 0,
    up: Up = "y",
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Encodes shapes and decodes them, to any number of points.

    Args:
        input: A file or a folder of shapes.
        out: A .npy, .ply or .png file. With {name} in its name, a file for each shape.
        truncate: Keep the points' noise within this many deviations, for fewer stray points.
        up: The axis that points up in a picture.
    """
    check_positive(points=points, truncate=truncate)
    output = Output.checked(out, CLOUD_FILES, input, up=up)
    net, rng = _open(run, accuracy), generator(seed)
    shapes = read_shapes(input)
    output = output.of_inputs(shapes, input)
    clouds = [shape.as_cloud(rng) for shape in shapes]
    decoded = net.reconstruct(clouds, [points] * len(clouds), rng, truncate)
    output.save_shapes({"input": clouds, "reconstructions": decoded})


def interpolate(
    run: Path,
    inputs: list[Path],
    /,
    out: Path,
    between: tuple[int, int] = (0, 1),
    frames: int = 8,
    points: int = POINTS,
    seed: int = 0,
    up: Up = "y",
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Turns one shape into another.

    Args:
        inputs: Two files of one shape each, or any files and folders.
        out: A .npy, .ply or .png file. With {name} in its name, a file for each shape.
        between: Which two of the inputs' shapes, counting from 0.
        frames: Shapes to make, both ends included.
        up: The axis that points up in a picture.
    """
    check_positive(frames=frames, points=points)
    output = Output.checked(out, CLOUD_FILES, *inputs, up=up).of(frames)
    net, rng = _open(run, accuracy), generator(seed)
    shapes = [shape for path in inputs for shape in read_shapes(path)]
    if not all(0 <= index < len(shapes) for index in between):
        raise UserError(
            f"cannot go from shape {between[0]} to shape {between[1]}, counting from 0, of "
            f"{len(shapes)}. Give more shapes, or change --between."
        )
    pair = [shapes[index].as_cloud(rng) for index in between]
    path = net.interpolate(pair, frames, normal(rng, (points, 3), None))
    output.save_shapes({"interpolation": path})


def trajectory(
    run: Path,
    /,
    out: Path,
    shapes: int = 4,
    points: int = POINTS,
    seed: int = 0,
    up: Up = "y",
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Draws noise flowing into new shapes, a row for each.

    Args:
        out: A .png file.
        up: The axis that points up in a picture.
    """
    check_positive(shapes=shapes, points=points)
    output = Output.checked(out, (".png",), up=up).of(shapes)
    net, rng = _open(run, accuracy), generator(seed)
    paths = net.trajectories(shapes, points, frames=8, rng=rng)
    output.save_shapes({f"sample {i}": list(path) for i, path in enumerate(paths)})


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
        out: A .npy file, for an array (shapes, code); or a .npz, for each code under its name.
    """
    output = Output.checked(out, ARRAY_FILES, input)
    net, rng = _open(run, accuracy), generator(0)
    shapes = read_shapes(input)
    output = output.of_inputs(shapes, input)
    output.save_arrays(net.encode([shape.as_cloud(rng) for shape in shapes]), by_name=True)


def decode(
    run: Path,
    codes: Path,
    /,
    out: Path,
    points: int = POINTS,
    truncate: float | None = None,
    seed: int = 0,
    up: Up = "y",
    accuracy: OmitArgPrefixes[AccuracyFlags] = DEFAULT_ACCURACY,
) -> None:
    """Turns codes back into shapes.

    Args:
        codes: A .npy or .npz file, as `encode` writes.
        out: A .npy, .ply or .png file. With {name} in its name, a file for each shape.
        truncate: Keep the points' noise within this many deviations, for fewer stray points.
        up: The axis that points up in a picture.
    """
    check_positive(points=points, truncate=truncate)
    output = Output.checked(out, CLOUD_FILES, codes, up=up)
    net, rng = _open(run, accuracy), generator(seed)
    rows, names = read_codes(codes, net.config.code_size)
    output = output.of(len(rows), names)
    noise = [normal(rng, (points, 3), truncate) for _ in rows]
    output.save_shapes({"decoded": net.decode(rows, noise)})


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
            With {name} in its name, a file for each shape.
    """
    output = Output.checked(out, ARRAY_FILES, input)
    net, rng = _open(run, accuracy), generator(0)
    shapes = read_shapes(input)
    output, clouds = output.of_inputs(shapes, input), [shape.points for shape in shapes]
    if output.is_stack and len({len(cloud) for cloud in clouds}) > 1:
        raise UserError(
            "the shapes have different numbers of points, so their scores are not one array. "
            f"Use --out {out.with_suffix('.npz')} for an array of each."
        )
    scores = net.log_prob(clouds, [shape.as_cloud(rng) for shape in shapes])
    output.save_arrays(scores, by_name=False)  # Programs read a .npz of scores as arr_0 and on.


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
    wrote(out)
