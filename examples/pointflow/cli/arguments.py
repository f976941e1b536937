"""Flags that several commands share."""

from dataclasses import dataclass

from tyro.conf import FlagCreatePairsOff

from ..inference import Accuracy

Flag = FlagCreatePairsOff[bool]


@dataclass(frozen=True)
class AccuracyFlags(Accuracy):
    """How flows are solved, whatever solver and precision the run was trained with."""

    tolerance: float | None = None
    """The solver's tolerance. Default: 1e-5, or 1e-9 with --float64."""
    float64: bool = False
    """Compute in double precision."""


DEFAULT_ACCURACY = AccuracyFlags()
