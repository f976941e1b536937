"""Turns a table into scaled rows to train on and to hold out."""

from time import monotonic
from typing import NamedTuple

import numpy as np

from .fitted import CHUNK
from .scaling import FIELD_RANGE, Scaling, check_independent, fit_scaling
from .support import Support
from .tables import Table
from .training import Rows

_MAX_HELD_OUT = 4096


class Prepared(NamedTuple):
    """The rows for the flow, and two scalings.

    Attributes:
        rows: the training rows.
        held_out: the validation rows.
        scaling: the scaling that was applied to both sets. It is fitted without the held-out rows.
        full_scaling: a scaling that is also fitted to the held-out rows, for a model with no flow.
        outliers: the number of rows that were dropped from both sets as outliers.
    """

    rows: Rows
    held_out: Rows
    scaling: Scaling
    full_scaling: Scaling
    outliers: int


@np.errstate(all="ignore")
def prepare(
    table: Table, context: np.ndarray, support: Support, deadline: float, rng: np.random.Generator
) -> Prepared:
    """Splits and scales the rows, in random order, for at most half the time until `deadline`."""
    halfway = (monotonic() + deadline) / 2
    x, names = table.values, table.columns.names
    if len(x) < (min_rows := 20 + 2 * (x.shape[1] + context.shape[1])):
        raise ValueError(
            f"The table has {len(x)} rows, but at least {min_rows} are needed to fit this many "
            "columns, including any context columns. Use more rows or fewer columns."
        )
    order, held = rng.permutation(len(x)), min(len(x) // 10, _MAX_HELD_OUT)

    def unbounded(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return support.unbound(support.dequantize(x[rows], rng))[0], context[rows]

    sample = order[: held + CHUNK]
    try:
        check_independent(x[sample], context[sample], names)
    except ValueError:  # A column that seldom varies can be constant in the sample.
        check_independent(x, context, names)
    free, given = unbounded(sample)
    check_independent(free, given, names)  # A product of positive columns is now a sum.
    open_end = np.isfinite(support.low).astype(int) - np.isfinite(support.high)
    scaling = fit_scaling(free[held:], given[held:], open_end)

    outliers: list[int] = []

    def scaled(rows: np.ndarray) -> Rows:
        """Scales rows, and drops outliers beyond the field's range, which would swamp the loss."""
        result = Rows(*(np.empty((len(rows), a.shape[1]), np.float32) for a in (x, context)))
        count = 0
        for start in range(0, len(rows), CHUNK):
            free, given = unbounded(rows[start : start + CHUNK])
            z = scaling.forward(free, given)
            kept = (np.abs(z) < FIELD_RANGE).all(1)
            outliers.append(np.sum(~kept))
            place = slice(count, count := count + kept.sum())
            result.z[place], result.context[place] = z[kept], scaling.features.forward(given[kept])
            if monotonic() > halfway:
                break
        return Rows(result.z[:count], result.context[:count])

    full_scaling = scaling if len(x) > len(sample) else fit_scaling(free, given, open_end)
    return Prepared(
        scaled(order[held:]), scaled(order[:held]), scaling, full_scaling, sum(outliers)
    )
