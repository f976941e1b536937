"""The support of each column: its bounds and, if its values are discrete, their grid."""

import numbers
from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import haiku as hk
import jax
import numpy as np

from ..flows import Logit
from .blocks import in_blocks
from .tables import Table

Bounds = dict[Hashable, tuple[float, float]]


def read_bounds(bounds: Any) -> Bounds:
    """Checks a user's bounds, and puts infinities in place of `None`."""
    if not isinstance(bounds, Mapping):
        raise TypeError(
            "bounds must map columns' names, or an array's column numbers, to pairs, as in "
            f"{{'price': (0, None)}}. It is {bounds!r}."
        )
    result: Bounds = {}
    for name, pair in bounds.items():
        ends = list(pair) if np.iterable(pair) else []
        if len(ends) == 2:
            ends = [-np.inf if ends[0] is None else ends[0], np.inf if ends[1] is None else ends[1]]
        real = len(ends) == 2 and all(isinstance(end, numbers.Real) for end in ends)
        if not real or not ends[0] < ends[1]:
            raise ValueError(
                f"The bounds of column {name!r} must be a pair of numbers (low, high) with "
                f"low < high, and None for no bound. They are {pair!r}."
            )
        result[name] = float(ends[0]), float(ends[1])
    return result


class Support(NamedTuple):
    """The bounds and grids of a table. Each attribute has one entry per column.

    Attributes:
        low: the lower bound.
        high: the upper bound.
        step: the grid spacing, or 0 for a continuous column.
        low_cell: the width of the cell over which a value on the lower bound is dequantised.
        high_cell: the width of the corresponding cell at the upper bound.
    """

    low: np.ndarray
    high: np.ndarray
    step: np.ndarray
    low_cell: np.ndarray
    high_cell: np.ndarray

    def dequantize(self, x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Dequantises each value uniformly over the part of its cell that is within the bounds."""
        start = np.where(
            x == self.high, x - self.high_cell, np.maximum(x - self.step / 2, self.low)
        )
        end = np.where(x == self.low, x + self.low_cell, np.minimum(x + self.step / 2, self.high))
        return start + (end - start) * rng.random(x.shape)

    def off_bounds(self, x: np.ndarray) -> np.ndarray:
        """Moves values that lie between a bound and the midpoint of its cell to that midpoint.

        `Logit` maps a bound to infinity, and the data say nothing about the density so close to it.
        """
        inner = np.clip(x, self.low + self.low_cell / 2, self.high - self.high_cell / 2)
        return np.where((x < self.low) | (x > self.high), x, inner)

    def unbound(self, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Maps rows to unbounded space, and also returns the log-determinants."""
        return self._through_logit(x, reverse=False)

    def bound(self, z: np.ndarray) -> np.ndarray:
        return self._through_logit(z, reverse=True)[0]

    def _through_logit(self, x: np.ndarray, reverse: bool) -> tuple[np.ndarray, np.ndarray]:
        bounded = np.isfinite([self.low, self.high]).any(0)
        if not bounded.any():
            return x, np.zeros(len(x))
        z, logit = x.copy(), partial(_logit, self.low[bounded], self.high[bounded], reverse=reverse)
        z[:, bounded], log_det = in_blocks(logit, 1024, x[:, bounded])
        return z, log_det.sum(1)


@partial(jax.jit, static_argnames="reverse")
def _logit(low: jax.Array, high: jax.Array, x: jax.Array, reverse: bool) -> Any:
    return hk.transform(lambda: Logit(low, high).transform(x, reverse=reverse)).apply({}, None)


def find_support(table: Table, bounds: Bounds) -> tuple[Support, list[str]]:
    """Finds each column's support, and returns notes for the user on any dequantisation."""
    names = table.columns.names
    if unknown := [name for name in bounds if name not in names]:
        raise ValueError(
            f"There are bounds for {unknown}, but the table's columns are {list(names)}. Correct "
            "or remove those bounds. Bounds cannot be set for the columns of a context."
        )
    entries, notes = [], []
    for name, column in zip(names, table.values.T, strict=True):
        low, high = bounds.get(name, (-np.inf, np.inf))
        values, counts = np.unique(column, return_counts=True)
        if (outside := (values < low) | (values > high)).any():
            raise ValueError(
                f"Column {name!r} is outside its bounds, {low} to {high}, in "
                f"{counts[outside].sum():,} row(s), as at {values[outside][0]}. Drop those rows, "
                "or widen the bounds."
            )
        step = _grid_step(values, counts)
        if step:
            notes.append(
                f"Column {name!r} is taken to lie on a grid of step {step:.4g}, so each value is "
                "spread over its cell."
            )
        cells = []
        for bound, end, inner in (low, 0, 1), (high, -1, -2):
            on_bound = not step and values[end] == bound
            gap = step or abs(values[inner if on_bound else end] - bound)
            cells.append(gap / 2 if np.isfinite(bound) else 0)
            if on_bound:
                notes.append(
                    f"Column {name!r} is on its bound, {bound}, in {counts[end]:,} row(s). Those "
                    f"are spread over a cell of width {cells[-1]:.4g}."
                )
        entries.append((low, high, step, *cells))
    return Support(*np.array(entries).T), notes


def _grid_step(values: np.ndarray, counts: np.ndarray) -> float:
    """Returns the grid spacing of a column, or 0 unless most rows have a repeated value.

    The spacing is the most common gap between neighbouring values, weighted by their row counts.
    Unlike a greatest common divisor, it is robust to rounding errors and to a few values off the
    grid.
    """
    if 2 * np.sum(counts == 1) >= counts.sum():
        return 0.0
    gaps = np.diff(values)
    classes = np.round(100 * np.log(gaps))  # Gaps within 1% of each other count as equal.
    kinds, members = np.unique(classes, return_inverse=True)
    rows = np.bincount(members, np.minimum(counts[:-1], counts[1:]))
    return float(np.median(gaps[classes == kinds[rows.argmax()]]))
