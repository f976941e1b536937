"""Flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, arg

from .. import plots
from ..inference import Accuracy

Flag = FlagCreatePairsOff[bool]
Best = Annotated[Flag, arg(help="Use the checkpoint with the lowest held-out loss, not the last.")]
Mesh = Annotated[Flag, arg(help="A closed surface for each shape: .ply, .obj, .stl, .glb or .png.")]
ShapesFile = Annotated[
    Path, arg(help="A .npy, .ply or .png file. With {name} in its name, a file for each shape.")
]
Steps = Annotated[
    int | None, arg(help="Evaluations of the field a point, such as 16, in place of a full solve.")
]
Truncate = Annotated[
    float | None, arg(help="Keep the points' noise within this many deviations, for fewer strays.")
]
Up = Annotated[plots.Up, arg(help="The axis that points up in a picture.")]


@dataclass(frozen=True)
class AccuracyFlags(Accuracy):
    """How flows are solved, whatever solver and precision the run was trained with."""

    tolerance: float | None = None
    """The solver's tolerance. Default: 1e-5 (1e-3 in evaluate), or 1e-9 with --float64."""
    float64: bool = False
    """Compute in double precision."""


DEFAULT_ACCURACY = AccuracyFlags()
