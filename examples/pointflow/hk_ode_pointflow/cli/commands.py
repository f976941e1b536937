"""The commands that write a file or a run. Their docstrings are their help texts."""

from pathlib import Path

from ..config import Activation, Layer
from ..data import POINTS, read_shapes
from ..errors import UserError, check_positive
from ..inference import MAX_MISFIT, Drawing, Encoded, Inference, generator, remake
from ..storage import authors
from .arguments import NEWEST, Choice, MaxMisfit, Mesh, ShapesFile, Steps, Truncate, Up
from .bars import track
from .codes import read_codes, stamp_of
from .console import wrote
from .output import ARRAY_FILES, CLOUD_FILES, MESH_FILES, Output


def _open(run: Path, model: Choice) -> Inference:
    return Inference(model.load(run), model, track)


def _endings(mesh: bool) -> tuple[str, ...]:
    return MESH_FILES if mesh else CLOUD_FILES


def sample(
    run: Path,
    /,
    out: ShapesFile,
    shapes: int = 8,
    points: int = POINTS,
    truncate: Truncate = None,
    truncate_code: float | None = None,
    steps: Steps = None,
    mesh: Mesh = False,
    category: str | None = None,
    seed: int = 0,
    up: Up = "y",
    model: Choice = NEWEST,
) -> None:
    """Generates new shapes.

    Args:
        run: Folder of the run.
        shapes: Number of shapes to generate.
        points: Number of points per shape.
        truncate_code: Truncate the latent codes' noise at this many standard deviations, for more
            typical shapes.
        category: Category to generate, for a conditional model. Default: any.
        seed: Random seed.
    """
    check_positive(shapes=shapes, truncate_code=truncate_code)
    how = Drawing(points, truncate, steps, mesh)
    output = Output.checked(out, _endings(mesh), up=up).of(shapes)
    net, rng = _open(run, model), generator(seed)
    new = Encoded(net.new_codes([category] * shapes, rng, truncate_code))
    output.save_shapes({"samples": net.draw(new, how, rng)})


def reconstruct(
    run: Path,
    input: Path,
    /,
    out: ShapesFile,
    points: int = POINTS,
    truncate: Truncate = None,
    steps: Steps = None,
    mesh: Mesh = False,
    fit: int = 0,
    max_misfit: MaxMisfit = MAX_MISFIT,
    seed: int = 0,
    up: Up = "y",
    model: Choice = NEWEST,
) -> None:
    """Encodes shapes and decodes them again, with any number of points.

    Args:
        run: Folder of the run.
        input: File or folder of shapes.
        points: Number of points per reconstruction.
        fit: Refine each latent code with this many gradient steps on the model's loss, such as 150.
        seed: Random seed.
    """
    how = Drawing(points, truncate, steps, mesh)
    output = Output.checked(out, _endings(mesh), input, up=up)
    net, shapes = _open(run, model), read_shapes(input)
    output = output.of_inputs(shapes, input)
    clouds, decoded = remake(net, shapes, how, seed, max_misfit, fit=fit)
    output.save_shapes({"input": clouds, "reconstructions": decoded})


def complete(
    run: Path,
    input: Path,
    /,
    out: ShapesFile,
    points: int = POINTS,
    truncate: Truncate = None,
    steps: Steps = None,
    mesh: Mesh = False,
    max_misfit: MaxMisfit = MAX_MISFIT,
    seed: int = 0,
    up: Up = "y",
    model: Choice = NEWEST,
) -> None:
    """Completes partial scans to whole shapes.

    Args:
        run: Folder of the run.
        input: File or folder of partial scans. Each must be positioned as its whole shape would be
            in the training data.
        points: Number of points per completed shape.
        seed: Random seed.
    """
    how = Drawing(points, truncate, steps, mesh)
    output = Output.checked(out, _endings(mesh), input, up=up)
    net, shapes = _open(run, model), read_shapes(input)
    output = output.of_inputs(shapes, input)
    parts, wholes = remake(net, shapes, how, seed, max_misfit, partial=True)
    output.save_shapes({"input": parts, "completions": wholes}, shared_frame=True)


def interpolate(
    run: Path,
    inputs: list[Path],
    /,
    out: ShapesFile,
    between: tuple[int, int] = (0, 1),
    frames: int = 8,
    points: int = POINTS,
    steps: Steps = None,
    mesh: Mesh = False,
    seed: int = 0,
    up: Up = "y",
    model: Choice = NEWEST,
) -> None:
    """Interpolates between two shapes.

    Args:
        run: Folder of the run.
        inputs: Two files of one shape each, or any files and folders of shapes.
        between: Indices of the two input shapes to interpolate between, counting from 0.
        frames: Number of shapes to output, including both ends.
        points: Number of points per shape.
        seed: Random seed.
    """
    check_positive(frames=frames)
    how = Drawing(points, None, steps, mesh)
    output = Output.checked(out, _endings(mesh), *inputs, up=up).of(frames)
    net, rng = _open(run, model), generator(seed)
    shapes = [shape for path in inputs for shape in read_shapes(path)]
    if not all(0 <= index < len(shapes) for index in between):
        raise UserError(
            f"cannot interpolate between shapes {between[0]} and {between[1]}, counting from 0, of "
            f"{len(shapes)}. Give more shapes, or change --between."
        )
    path = net.interpolate(net.clouds_of([shapes[index] for index in between], rng), frames)
    output.save_shapes({"interpolation": net.draw(path, how, rng, same_noise=True)})


def trajectory(
    run: Path,
    /,
    out: Path,
    shapes: int = 4,
    points: int = POINTS,
    seed: int = 0,
    up: Up = "y",
    model: Choice = NEWEST,
) -> None:
    """Plots the flow from noise to new shapes, one row per shape.

    Args:
        run: Folder of the run.
        out: Output .png file.
        shapes: Number of shapes to generate.
        points: Number of points per shape.
        seed: Random seed.
    """
    check_positive(shapes=shapes, points=points)
    output = Output.checked(out, (".png",), up=up).of(shapes)
    net, rng = _open(run, model), generator(seed)
    paths = net.trajectories(shapes, points, frames=8, rng=rng)
    output.save_shapes({f"sample {i}": list(path) for i, path in enumerate(paths)})


def encode(
    run: Path,
    input: Path,
    /,
    out: Path,
    model: Choice = NEWEST,
) -> None:
    """Writes each shape's latent code (the encoder's mean).

    Args:
        run: Folder of the run.
        input: File or folder of shapes.
        out: Output file: .npy for one array (shapes, code), or .npz for each code under its shape's
            name.
    """
    output = Output.checked(out, ARRAY_FILES, input)
    net, rng = _open(run, model), generator(0)
    shapes = read_shapes(input)
    output = output.of_inputs(shapes, input)
    codes = net.encode(net.clouds_of(shapes, rng)).codes
    output.save_arrays(codes, by_name=True, note=stamp_of(net.trained))


def decode(
    run: Path,
    codes: Path,
    /,
    out: ShapesFile,
    points: int = POINTS,
    truncate: Truncate = None,
    steps: Steps = None,
    mesh: Mesh = False,
    seed: int = 0,
    up: Up = "y",
    model: Choice = NEWEST,
) -> None:
    """Decodes latent codes to shapes.

    Args:
        run: Folder of the run.
        codes: A .npy or .npz file of codes, as written by `encode`.
        points: Number of points per shape.
        seed: Random seed.
    """
    how = Drawing(points, truncate, steps, mesh)
    output = Output.checked(out, _endings(mesh), codes, up=up)
    net, rng = _open(run, model), generator(seed)
    rows, names = read_codes(codes, net.trained)
    output = output.of(len(rows), names)
    output.save_shapes({"decoded": net.draw(Encoded(rows), how, rng)})


def score(
    run: Path,
    input: Path,
    /,
    out: Path,
    model: Choice = NEWEST,
) -> None:
    """Writes the exact log-density of each point, given its shape's mean latent code.

    Args:
        run: Folder of the run.
        input: File or folder of shapes. For a mesh, the vertices are scored.
        out: Output file: .npy for one array (shapes, points), or .npz for one array per shape. Put
            {name} in its name to write one file per shape.
    """
    output = Output.checked(out, ARRAY_FILES, input)
    net, rng = _open(run, model), generator(0)
    shapes = read_shapes(input)
    output, clouds = output.of_inputs(shapes, input), [shape.points for shape in shapes]
    if output.is_stack and len({len(cloud) for cloud in clouds}) > 1:
        raise UserError(
            "the shapes have different numbers of points, so their scores do not fit one array. "
            f"Use --out {out.with_suffix('.npz')} for one array per shape."
        )
    scores = net.log_prob(clouds, net.encode(net.clouds_of(shapes, rng, lenient=True)))
    output.save_arrays(scores, by_name=False)  # Programs read these as arr_0, arr_1, ...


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
    """Creates a run from a checkpoint of the PointFlow authors' implementation.

    The options supply the settings that such a checkpoint does not store.

    Args:
        checkpoint: PyTorch checkpoint file.
        out: New folder for the run.
        layer: Layer type of the vector fields. Needed only for concatscale and scale; the other
            types are detected from the file.
        activation: Activation function of the vector fields.
        end_time: End time T of the flows, if the checkpoint has no learned one.
        mean: Mean of the training set.
        std: Standard deviation of the training set: one number, or one per axis.
    """
    authors.import_run(checkpoint, out, layer, activation, end_time, mean, std)
    wrote(out)
