"""Pictures of point clouds and of a training log."""

from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy  # which loads its slow subpackages only when they are used

if TYPE_CHECKING:
    from matplotlib.figure import Figure

if not find_spec("matplotlib"):  # now, and not after a long run that ends with a picture
    raise ModuleNotFoundError("No module named 'matplotlib'", name="matplotlib")

Clouds = Sequence[np.ndarray] | np.ndarray

_CELL_INCHES = 2.0
_COLUMNS = 8
_DRAWN_POINTS = 8192


def _figure(**options: Any) -> "Figure":
    from matplotlib.figure import Figure  # slow to import, and most commands draw nothing

    return Figure(**options)


def _draw(figure: "Figure", box: tuple[float, float, float, float], cloud: np.ndarray) -> None:
    """Draws a cloud with y up, filling its cell, with nearer points lighter and on top."""
    view = scipy.spatial.transform.Rotation.from_euler("yx", [-35, 28], degrees=True).as_matrix()
    seen = np.asarray(cloud, np.float64)[:: -(-len(cloud) // _DRAWN_POINTS)] @ view.T
    low, high = np.quantile(seen, [0.002, 0.998], axis=0)  # A stray point must not set the scale.
    seen = (seen - (low + high) / 2) / ((high - low)[:2].max() or 1.0)
    x, y, depth = seen[np.argsort(seen[:, 2])].T
    axes = figure.add_axes(box, xlim=(-0.58, 0.58), ylim=(-0.58, 0.58))
    size = np.clip(5000 / len(seen), 0.6, 8)
    axes.scatter(x, y, s=size, c=depth, cmap="viridis", vmin=-0.45, vmax=0.6, linewidths=0)
    axes.set_axis_off()


def save_clouds(path: str | Path, rows: Mapping[str, Clouds]) -> None:
    """Saves a picture with a labelled row for each entry. Long rows wrap."""
    lines = [
        (label if start == 0 else "", clouds[start : start + _COLUMNS])
        for label, clouds in rows.items()
        for start in range(0, len(clouds), _COLUMNS)
    ]
    margin = 0.2  # In cells, for the labels.
    width, height = margin + max(len(clouds) for _, clouds in lines), len(lines)
    figure = _figure(figsize=(_CELL_INCHES * width, _CELL_INCHES * height))
    for row, (label, clouds) in enumerate(lines):
        bottom = 1 - (row + 1) / height
        middle = (margin / 2 / width, bottom + 0.5 / height)
        figure.text(*middle, label, rotation=90, ha="center", va="center", fontsize=12)
        for column, cloud in enumerate(clouds):
            _draw(figure, ((margin + column) / width, bottom, 1 / width, 1 / height), cloud)
    figure.savefig(path, format="png", dpi=100)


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
    figure.savefig(path, format="png", dpi=90)
