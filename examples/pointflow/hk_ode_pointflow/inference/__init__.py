"""Using a trained model. Clouds go in and come out as NumPy arrays in the data's own units."""

from .drawing import Drawing, generator
from .model import Encoded, Inference
from .remaking import MAX_MISFIT, remake
from .runner import Accuracy, Clouds

__all__ = [
    "MAX_MISFIT",
    "Accuracy",
    "Clouds",
    "Drawing",
    "Encoded",
    "Inference",
    "generator",
    "remake",
]
