"""Flags that several commands share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from tyro.conf import FlagCreatePairsOff, OmitArgPrefixes, arg

from .. import plots
from ..inference import Accuracy
from ..storage import runs

Flag = FlagCreatePairsOff[bool]
MaxMisfit = Annotated[
    float, arg(help="Refuse an input this many times as far from its result as a perfect fit is.")
]
Mesh = Annotated[Flag, arg(help="A closed surface for each shape: .ply, .obj, .stl, .glb or .png.")]
ShapesFile = Annotated[
    Path, arg(help="A .npy, .ply or .png file. With {name} in its name, a file for each shape.")
]
Steps = Annotated[
    int | None,
    arg(help="Evaluations of the field per point, such as 16, in place of a full solve."),
]
Truncate = Annotated[
    float | None, arg(help="Keep the points' noise within this many deviations, for fewer strays.")
]
Up = Annotated[plots.Up, arg(help="The axis that points up in a picture.")]


@dataclass(frozen=True)
class _Choice(Accuracy):
    """Which of the run's models to use, and how to solve its flows."""

    best: Flag = False
    """Use the checkpoint with the lowest held-out loss, not the last."""
    checkpoint: int | None = None
    """Use the checkpoint of this step, such as a milestone or an earlier finished model."""
    tolerance: float | None = None
    """The solver's tolerance. Default: 1e-5 (1e-3 in evaluate), or 1e-9 with --float64."""
    float64: bool = False
    """Compute in double precision."""

    def load(self, run: Path) -> runs.Trained:
        return runs.load(run, best=self.best, checkpoint=self.checkpoint)


Choice = OmitArgPrefixes[_Choice]
NEWEST = _Choice()
