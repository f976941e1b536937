"""Turns a table into scaled rows to train on and to hold out."""

from time import monotonic
from typing import NamedTuple

import numpy as np

from .fitted import CHUNK
from .scaling import REACH, Scaling, check_independent, fit_scaling
from .support import Support
from .tables import Table
from .training import Rows

_MOST_HELD_OUT = 4096


class Prepared(NamedTuple):
    """The rows for the flow, and two scalings.

    Attributes:
        rows: to train on.
        held_out: to judge the training by.
        scaling: what made both. It has not seen the held-out rows.
        scaling_of_all: fitted to the held-out rows too, for a model that needs no flow.
        outliers: how many rows were too far out for either use.
    """

    rows: Rows
    held_out: Rows
    scaling: Scaling
    scaling_of_all: Scaling
    outliers: int


@np.errstate(all="ignore")
def prepare(
    table: Table, context: np.ndarray, support: Support, deadline: float, rng: np.random.Generator
) -> Prepared:
    """It scales rows, in random order, for at most half of the time up to the `deadline`."""
    halfway = (monotonic() + deadline) / 2
    x, names = table.values, table.columns.names
    if len(x) < (least := 20 + 2 * (x.shape[1] + context.shape[1])):
        raise ValueError(
            f"The table has {len(x)} rows, but its columns and the context's need at least "
            f"{least}. Give more rows or fewer columns."
        )
    order, held = rng.permutation(len(x)), min(len(x) // 10, _MOST_HELD_OUT)

    def unbounded(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return support.unbound(support.spread(x[rows], rng))[0], context[rows]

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
        """Leaves out the outliers that the field cannot see, which would swamp the loss."""
        result = Rows(*(np.empty((len(rows), a.shape[1]), np.float32) for a in (x, context)))
        count = 0
        for start in range(0, len(rows), CHUNK):
            free, given = unbounded(rows[start : start + CHUNK])
            z = scaling.forward(free, given)
            kept = (np.abs(z) < REACH).all(1)
            outliers.append(np.sum(~kept))
            place = slice(count, count := count + kept.sum())
            result.z[place], result.context[place] = z[kept], scaling.features.forward(given[kept])
            if monotonic() > halfway:
                break
        return Rows(result.z[:count], result.context[:count])

    of_all = scaling if len(x) > len(sample) else fit_scaling(free, given, open_end)
    return Prepared(scaled(order[held:]), scaled(order[:held]), scaling, of_all, sum(outliers))
