"""The PointFlow networks: an encoder, a flow over latent codes, and a conditional point flow.

Clouds are `(shapes, points, 3)` in normalised units and codes `(shapes, code_size)`. Everything
is computed in the dtype of the inputs and parameters.
"""

from .flow import Flow
from .pointflow import PointFlow, Weights, apply, draw_weights, initial_weights, transform

__all__ = ["Flow", "PointFlow", "Weights", "apply", "draw_weights", "initial_weights", "transform"]
