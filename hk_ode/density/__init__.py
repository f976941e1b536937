"""`Density`, which fits a flow to a table in one call."""

from .model import Density

__all__ = ["Density"]
