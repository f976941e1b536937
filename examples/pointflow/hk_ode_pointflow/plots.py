"""Pictures of point clouds, of meshes and of a training log."""

import warnings
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

from .atomic import replacing
from .errors import UserError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from trimesh import Trimesh

if not find_spec("matplotlib"):  # fail now, rather than when a long run ends with a plot
    raise ModuleNotFoundError("No module named 'matplotlib'", name="matplotlib")

Shapes = Sequence[Any] | np.ndarray  # each an array (n, 3) or a `trimesh.Trimesh`
Up = Literal["x", "y", "z", "-x", "-y", "-z"]

_CELL_INCHES = 2.0
_COLUMNS = 8
_DRAWN_POINTS = 8192
_NAME_LENGTH = 28
# Rotations about x, y and z, in degrees, that take each axis to y. Swapping axes would mirror.
_UPRIGHT = {
    "x": (0, 0, 90),
    "y": (0, 0, 0),
    "z": (-90, 0, 0),
    "-x": (0, 0, -90),
    "-y": (180, 0, 0),
    "-z": (90, 0, 0),
}
_LIGHT = np.array([-0.36, 0.48, 0.8])


def _figure(**options: Any) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and most commands draw nothing

    return Figure(**options)


def _seen(shape: "np.ndarray | Trimesh", up: Up) -> np.ndarray:
    """A cloud's points (n, 3) or a mesh's triangles (n, 3, 3), in view space: right, up, near."""
    turn = scipy.spatial.transform.Rotation.from_euler
    view = turn("yx", [-35, 28], degrees=True) * turn("xyz", _UPRIGHT[up], degrees=True)
    drawn = getattr(shape, "triangles", None)
    if drawn is None:
        drawn = np.asarray(shape)[:: -(-len(np.asarray(shape)) // _DRAWN_POINTS)]
    return np.asarray(drawn, np.float64) @ view.as_matrix().T


def _bounds(seen: np.ndarray) -> np.ndarray:
    """The corners of the box to show, ignoring outliers."""
    if seen.ndim == 3:
        return np.quantile(seen, [0, 1], axis=(0, 1))
    return np.quantile(seen, [0.002, 0.998], axis=0)


def _draw(axes: "Axes", seen: np.ndarray, framed: Sequence[np.ndarray]) -> None:
    """Draws a shape, scaled so that the `framed` shapes fill the cell. Nearer parts are on top."""
    from matplotlib.collections import PolyCollection

    low, high = np.quantile([_bounds(other) for other in framed], [0, 1], axis=(0, 1))
    seen = (seen - (low + high) / 2) / ((high - low)[:2].max() or 1.0)
    if seen.ndim == 2:
        x, y, depth = seen[np.argsort(seen[:, 2])].T
        size = np.clip(5000 / len(seen), 0.6, 8)
        axes.scatter(x, y, s=size, c=depth, cmap="viridis", vmin=-0.45, vmax=0.6, linewidths=0)
        return
    seen = seen[np.argsort(seen[..., 2].sum(axis=1))]
    normals = np.cross(seen[:, 1] - seen[:, 0], seen[:, 2] - seen[:, 0])
    normals *= np.sign(normals[:, 2:]) / (np.linalg.norm(normals, axis=1, keepdims=True) + 1e-30)
    colours = np.outer(0.3 + 0.7 * np.clip(normals @ _LIGHT, 0, 1), [0.5, 0.75, 0.88])
    # Edges in the faces' colours close the seams between them.
    axes.add_collection(
        PolyCollection(seen[..., :2], facecolors=colours, edgecolors=colours, linewidths=0.3)
    )


def save_clouds(
    path: str | Path,
    rows: Mapping[str, Shapes],
    *,
    up: Up = "y",
    names: Sequence[str] = (),
    shared_frame: bool = False,
) -> None:
    """Saves a picture with a labelled row for each entry, of clouds or meshes. Long rows wrap.

    Args:
      up: The axis that points up.
      names: A heading for each column.
      shared_frame: Draw a column's shapes with one centre and scale. Otherwise each fills its cell.
    """
    if up not in _UPRIGHT:
        raise UserError(f"`up=` is {up!r}, but must be one of {', '.join(_UPRIGHT)}.")
    seen = {label: [_seen(shape, up) for shape in shapes] for label, shapes in rows.items()}
    lines = [(label, start) for label in seen for start in range(0, len(seen[label]), _COLUMNS)]
    if by_column := bool(names or shared_frame):  # then a column's shapes stay together
        lines.sort(key=lambda line: line[1])
    margin = 0.2  # In cells, for the labels.
    width, height = margin + min(_COLUMNS, max(map(len, seen.values()))), len(lines)
    # Older Matplotlib makes 1639 pixels of 16.4 inches, but 1640 of the next float.
    inches = np.nextafter(_CELL_INCHES * np.array([width, height]), np.inf)
    figure = _figure(figsize=inches)
    for row, (label, start) in enumerate(lines):
        bottom = 1 - (row + 1) / height
        if start == 0 or by_column:
            middle = (margin / 2 / width, bottom + 0.5 / height)
            figure.text(*middle, label, rotation=90, ha="center", va="center", fontsize=12)
        for index, shape in enumerate(seen[label][start : start + _COLUMNS], start):
            box = ((margin + index - start) / width, bottom, 1 / width, 1 / height)
            axes = figure.add_axes(box, xlim=(-0.58, 0.58), ylim=(-0.58, 0.58))
            axes.set_axis_off()
            column = [shapes[index] for shapes in seen.values() if index < len(shapes)]
            _draw(axes, shape, column if shared_frame else [shape])
            if names and shape is column[0]:
                heading = _shortened(names[index])
                axes.text(0, 0.57, heading, ha="center", va="top", size=8, parse_math=False)
    with warnings.catch_warnings(), replacing(Path(path)) as file:
        # A letter that the font lacks is drawn as a box.
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure.savefig(file, format="png", dpi=100)


def _shortened(name: str) -> str:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    return name if len(name) <= _NAME_LENGTH else f"{name[:8]}…{name[9 - _NAME_LENGTH :]}"


def save_curves(path: str | Path, records: Sequence[Mapping]) -> None:
    """Saves a panel for each numeric key of the log's records, against their "step"."""
    curves: dict[str, list[tuple[float, float]]] = {}
    for index, record in enumerate(records):
        for key, value in record.items():
            if key != "step" and isinstance(value, int | float):
                curves.setdefault(key, []).append((record.get("step", index), value))
    columns = 3
    rows = max(1, -(-len(curves) // columns))
    figure = _figure(figsize=(4 * columns, 2.8 * rows), layout="constrained")
    for index, (key, curve) in enumerate(curves.items()):
        axes = figure.add_subplot(rows, columns, index + 1, title=key, xlabel="step")
        axes.plot(*np.transpose(curve), linewidth=1, marker="." if len(curve) < 50 else None)
        axes.grid(alpha=0.3)
    with replacing(Path(path)) as file:
        figure.savefig(file, format="png", dpi=90)
