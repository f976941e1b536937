"""A fitted distribution over float64 rows: bounds, then scaling, then the flow."""

from typing import NamedTuple

import haiku as hk
import numpy as np

from . import flow
from .scaling import Scaling
from .support import Support
from .tables import Columns

CHUNK = 16_384  # NumPy works on this many rows at a time, which bounds its temporary arrays.


class Fitted(NamedTuple):
    """Everything that `fit` learns. An unconditional model has a context with zero columns."""

    columns: Columns
    context_columns: Columns
    support: Support
    scaling: Scaling
    network: flow.Network
    params: hk.Params

    @np.errstate(all="ignore")
    def log_prob(self, x: np.ndarray, context: np.ndarray) -> np.ndarray:
        """Returns each row's log-density. Rows with missing or impossible values are not solved."""
        undefined = np.isnan(x).any(1) | ~np.isfinite(context).all(1)
        result = np.where(undefined, np.nan, -np.inf)
        for start in range(0, len(x), CHUNK):
            rows = slice(start, start + CHUNK)
            free, log_det = self.support.unbound(self.support.off_bounds(x[rows]))
            z = self.scaling.forward(free, context[rows])
            log_det += self.scaling.log_det(free, z)
            good = ~undefined[rows] & np.isfinite(free).all(1) & np.isfinite(z).all(1)
            if good.any():
                features = self.scaling.features.forward(context[rows][good])
                density = flow.log_prob(self.network, self.params, z[good], features)
                result[rows][good] = density + log_det[good]
        return result

    @np.errstate(over="ignore")
    def from_noise(self, noise: np.ndarray, context: np.ndarray) -> np.ndarray:
        result = np.empty_like(noise)
        for start in range(0, len(noise), CHUNK):
            rows = slice(start, start + CHUNK)
            features = self.scaling.features.forward(context[rows])
            z = flow.from_noise(self.network, self.params, noise[rows], features)
            result[rows] = self.support.bound(self.scaling.inverse(z, context[rows]))
        return result
