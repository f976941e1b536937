"""Using a trained model. Clouds go in and come out as NumPy arrays in the data's own units."""

from .drawing import Drawing, generator, normal
from .model import Encoded, Inference
from .runner import Accuracy, Clouds

__all__ = ["Accuracy", "Clouds", "Drawing", "Encoded", "Inference", "generator", "normal"]
