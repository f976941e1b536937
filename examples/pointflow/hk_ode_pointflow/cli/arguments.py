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
    float,
    arg(
        help="Reject an input whose distance to its result is more than this multiple of the "
        "distance for a perfect fit."
    ),
]
Mesh = Annotated[
    Flag, arg(help="Output a closed mesh per shape, as .ply, .obj, .stl, .glb or .png.")
]
ShapesFile = Annotated[
    Path,
    arg(
        help="Output file: .npy, .ply or .png. Put {name} in its name to write one file per shape."
    ),
]
Steps = Annotated[
    int | None,
    arg(help="Decode with this many Euler steps, such as 16, instead of an adaptive solve."),
]
Truncate = Annotated[
    float | None,
    arg(help="Truncate the points' noise at this many standard deviations, for fewer outliers."),
]
Up = Annotated[plots.Up, arg(help="Axis that points up in a .png output.")]


@dataclass(frozen=True)
class _Choice(Accuracy):
    """Which checkpoint of the run to use, and how to solve its flows."""

    best: Flag = False
    """Use the checkpoint with the lowest held-out reconstruction loss instead of the newest."""
    checkpoint: int | None = None
    """Use the checkpoint of this step, such as a milestone or an earlier finished model."""
    tolerance: float | None = None
    """Tolerance of the ODE solver. Default: 1e-5 (1e-3 in evaluate), or 1e-9 with --float64."""
    float64: bool = False
    """Compute in double precision."""

    def load(self, run: Path) -> runs.Trained:
        return runs.load(run, best=self.best, checkpoint=self.checkpoint)


Choice = OmitArgPrefixes[_Choice]
NEWEST = _Choice()
