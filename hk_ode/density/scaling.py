"""An invertible map, fitted and applied in float64, that brings rows close to standard normal."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

FIELD_RANGE = 8.0  # `ResidualField` saturates beyond this many standard deviations.
# Beyond this many standard deviations, where a normal has almost no mass, scaling is logarithmic.
_TAIL = 6.0
_QUANTILES = (np.arange(64) + 0.5) / 64
_LINEAR_WIDTH = 1e9  # Over a column's range, a warp this many times as wide is linear in float64.


class Warp(NamedTuple):
    """`(asinh((x - centre) / width) - mean) / std` for each column: Johnson's S_U transform.

    The transform is linear within `width` of the centre and logarithmic beyond. It therefore
    compresses both tails or, with the centre at one end of the data, removes skew. Below `low` and
    above `high` it is extrapolated linearly.
    """

    centre: np.ndarray
    width: np.ndarray
    mean: np.ndarray
    std: np.ndarray
    low: np.ndarray
    high: np.ndarray

    def forward(self, x: np.ndarray) -> np.ndarray:
        u = _finite((x - self.centre) / self.width)
        inner = np.clip(u, *self._ends())
        return _finite(
            (np.arcsinh(inner) + (u - inner) / np.hypot(1, inner) - self.mean) / self.std
        )

    def inverse(self, z: np.ndarray) -> np.ndarray:
        angle, inner = self._angles(z)
        beyond = np.where(angle == inner, 0, (angle - inner) * _finite(np.cosh(inner)))
        return _finite((np.sinh(inner) + beyond) * self.width + self.centre)

    def log_det(self, z: np.ndarray) -> np.ndarray:
        """Computes the log-determinant of `forward` for each row, from its result `z`."""
        _, angle = self._angles(z)
        return -np.sum(np.logaddexp(angle, -angle) + np.log(self.width * self.std / 2), 1)

    def _ends(self) -> np.ndarray:
        return (np.array([self.low, self.high]) - self.centre) / self.width

    def _angles(self, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns `z` before standardisation, and that value clipped to the `asinh` segment."""
        angle = z * self.std + self.mean
        return angle, np.clip(angle, *np.arcsinh(self._ends()))


class Scaling(NamedTuple):
    """Warps the columns, removes their regression on the context, decorrelates, and warps again.

    A final step compresses the far tails, so that an outlier costs tens of nats instead of
    thousands.

    Attributes:
        first: the warp of the columns.
        regressors: the warp of the context for the regression.
        slopes: the regression's coefficients, with the intercept first.
        whitening: the triangular matrix that decorrelates the residuals.
        last: the warp of the result.
        features: the warp of the context for the field.
    """

    first: Warp
    regressors: Warp
    slopes: np.ndarray
    whitening: np.ndarray
    last: Warp
    features: Warp

    def forward(self, x: np.ndarray, context: np.ndarray) -> np.ndarray:
        z = self.last.forward((self.first.forward(x) - self._expected(context)) @ self.whitening)
        return _in_tails(np.arcsinh, z)

    def log_det(self, x: np.ndarray, z: np.ndarray) -> np.ndarray:
        """Computes the log-determinant of `forward` for each row, from its input and output."""
        linear = np.log(np.abs(np.diag(self.whitening))).sum()
        beyond = z - np.clip(z, -_TAIL, _TAIL)
        tails = np.sum(np.log(2) - np.logaddexp(beyond, -beyond), 1)
        last = self.last.log_det(_in_tails(np.sinh, z))
        return self.first.log_det(self.first.forward(x)) + linear + last + tails

    def inverse(self, z: np.ndarray, context: np.ndarray) -> np.ndarray:
        residuals = self.last.inverse(_in_tails(np.sinh, z)) @ np.linalg.inv(self.whitening)
        return self.first.inverse(residuals + self._expected(context))

    def _expected(self, context: np.ndarray) -> np.ndarray:
        return self.slopes[0] + self.regressors.forward(context) @ self.slopes[1:]


def fit_scaling(x: np.ndarray, context: np.ndarray, open_end: np.ndarray) -> Scaling:
    """Fits the map with and without warps before the regression, and returns the most likely fit.

    Warping first keeps heavy tails from leaking into other columns, but distorts linear relations.
    `open_end` marks the columns that were bounded on one side and have been log-transformed. It is
    1 if the upper end is unbounded, -1 if the lower end is, and 0 for all other columns.
    """
    features = _plain_warp(context, 1)
    choices = [_plain_warp(context, _LINEAR_WIDTH), features] if context.size else [features]
    # Outside the range of the data, only the last warp is logarithmic. Two nested logarithms would
    # give astronomically large samples.
    bent = _fit_warp(x, open_end)._replace(low=x.min(0), high=x.max(0))
    candidates = [
        _complete(first, regressors, features, x, context, open_end)
        for first in (_plain_warp(x, _LINEAR_WIDTH), bent)
        for regressors in choices
    ]

    def likelihood(scaling: Scaling) -> float:
        z = scaling.forward(x, context)
        return np.mean(scaling.log_det(x, z) - np.sum(np.minimum(z**2, FIELD_RANGE**2), 1) / 2)

    return max(candidates, key=likelihood)


def check_independent(x: np.ndarray, context: np.ndarray, names: Sequence[Hashable]) -> None:
    """Rejects a column that is collinear with the context and earlier columns, up to rounding."""
    both = np.hstack([context, x])
    centre, scale = _centre_and_scale(both)
    is_single = (both == both.astype(np.float32)).all(0) & (both != both.round()).any(0)
    precision = np.where(is_single, np.finfo(np.float32).eps, 100 * np.finfo(float).eps)
    # Weighting the rows preserves every linear relation, and stops an outlier from creating a
    # spurious one.
    weights = _weights(both)
    rounding = np.linalg.norm(weights * both / scale, axis=0) * precision
    design, rest = np.split(weights * _with_ones((both - centre) / scale), [-x.shape[1]], 1)
    residuals = rest - design @ np.linalg.lstsq(design, rest)[0]
    unexplained = np.abs(np.diag(np.linalg.qr(residuals, "r")))
    if (fixed := unexplained <= rounding[-x.shape[1] :]).any():
        raise ValueError(
            f"Column {names[fixed.argmax()]!r} is collinear with the columns before it"
            f"{' and the context' if context.size else ''}: they determine its value, so the table "
            "has no density. Leave it out, and compute it from the others."
        )


def _complete(
    first: Warp,
    regressors: Warp,
    features: Warp,
    x: np.ndarray,
    context: np.ndarray,
    open_end: np.ndarray,
) -> Scaling:
    """Fits the rest of the map by least squares, reweighted so that outliers count for little."""
    warped, design = first.forward(x), _with_ones(regressors.forward(context))
    weights = initial = _weights(np.hstack([warped, design]))
    for _ in range(3):
        slopes = np.linalg.lstsq(weights * design, weights * warped)[0]
        residuals = warped - design @ slopes
        root = np.linalg.qr(weights * residuals / np.linalg.norm(weights), "r")
        whitening = np.triu(np.linalg.inv(root)) * np.sign(np.diag(root))
        weights = np.minimum(initial, _weights(residuals @ whitening))
    last = _fit_warp(residuals @ whitening, open_end)
    # A regression with k coefficients has larger residuals on new rows than on its n training rows.
    n, k = len(x), design.shape[1] + np.arange(x.shape[1])
    last = last._replace(std=last.std * n / (n - k))
    return Scaling(first, regressors, slopes, whitening, last, features)


def _fit_warp(x: np.ndarray, open_end: np.ndarray) -> Warp:
    fits = [(*_fit_column(*pair), -np.inf, np.inf) for pair in zip(x.T, open_end, strict=True)]
    return Warp(*np.array(fits).T)


def _fit_column(x: np.ndarray, open_end: int) -> tuple[float, float, float, float]:
    """Finds the warp whose output is closest to normal, by maximising entropy at unit variance.

    The entropy is estimated from the spacings of quantiles (Vasicek 1976), which are robust to
    outliers. Even the widest warp compresses far outliers. It is kept unless another warp improves
    on it by more than the Bayesian information criterion's penalty for two parameters.
    """
    points = np.quantile(x, _QUANTILES)
    inner = np.quantile(x, np.array([4, 3, 5, 2, 6, 1, 7]) / 8)
    span = np.ptp(points) or np.ptp(x)
    widths, centres = np.meshgrid(2 * span / 2.0 ** np.arange(48), [*inner, x.min(), x.max()])
    widths, centres = widths.reshape(-1, 1), centres.reshape(-1, 1)
    z = np.arcsinh((points - centres) / widths)
    spacings = np.diff(z)[:, np.diff(points) > 0] / z.std(1, keepdims=True)
    entropy = np.nan_to_num(np.log(spacings).sum(1), nan=-np.inf) / len(points)
    # The quantiles cannot resolve a warp that is narrower than the gap around its centre.
    gaps = np.abs(points - centres)
    entropy[widths[:, 0] < np.where(gaps > 0, gaps, np.inf).min(1)] = -np.inf
    if open_end:  # A second logarithm on that side would give astronomically large samples.
        end = x.max() if open_end > 0 else x.min()
        entropy[1:][((centres != end) | (widths < span / 4))[1:, 0]] = -np.inf
    best = entropy.argmax() if entropy.max() > entropy[0] + np.log(len(x)) / len(x) else 0
    return centres[best, 0], widths[best, 0], z[best].mean(), z[best].std()


def _plain_warp(x: np.ndarray, width: float) -> Warp:
    """Returns a robust standardisation that turns logarithmic at `width` standard deviations."""
    centre, scale = _centre_and_scale(x)
    rest = (np.full_like(scale, value) for value in (0, 1 / width, -np.inf, np.inf))
    return Warp(centre, width * scale, *rest)


def _centre_and_scale(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's median, and a scale from the median of nonzero absolute deviations."""
    centre = np.median(x, 0)
    distances = [column[column > 0] for column in np.abs(x - centre).T]
    return centre, np.array([1.4826 * np.median(d) if d.size else 1.0 for d in distances])


def _weights(x: np.ndarray) -> np.ndarray:
    """Returns a weight per row, which is 1 unless an entry is an outlier in its column."""
    centre, scale = _centre_and_scale(x)
    distance = np.abs((x - centre) / scale).max(1, keepdims=True)
    return np.maximum(2 * distance / FIELD_RANGE, 1) ** -2


def _in_tails(fn: np.ufunc, z: np.ndarray) -> np.ndarray:
    inner = np.clip(z, -_TAIL, _TAIL)
    return inner + _finite(fn(z - inner))


def _with_ones(x: np.ndarray) -> np.ndarray:
    return np.hstack([np.ones((len(x), 1)), x])


def _finite(x: np.ndarray) -> np.ndarray:
    return np.clip(x, np.finfo(float).min, np.finfo(float).max)
