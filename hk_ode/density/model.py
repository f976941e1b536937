"""The public `Density` class."""

import os
import sys
import warnings
from collections.abc import Hashable, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np

from ..flows.checks import check_count
from . import storage, tables, training
from .fitted import Fitted
from .preparation import prepare
from .support import find_support, read_bounds


class Density:
    """A distribution over the rows of a table, fitted in one call. It needs the `fit` extra.

    `fit` scales the columns and trains a `CNF` on them by flow matching. Use it outside any Haiku
    or JAX transform. A table is a pandas data frame, whose columns are matched by name, or an
    array.

    >>> import hk_ode, numpy as np
    >>> table = np.random.default_rng(0).lognormal(size=(1000, 2))
    >>> model = hk_ode.Density(bounds={0: (0, None)}).fit(table)  # doctest: +SKIP
    >>> model.log_prob(model.sample(5)).shape  # doctest: +SKIP
    (5,)

    Args:
        bounds: `(low, high)` for any of the columns, keyed by name or, for an array, by column
            number. `None` means no bound. The density is 0 outside the bounds, and samples lie
            within them.
    """

    def __init__(self, bounds: Mapping[Any, tuple[float | None, float | None]] | None = None):
        if missing := [name for name in ("optax", "pandas", "tqdm") if not find_spec(name)]:
            raise ImportError(
                f"hk_ode.Density needs {', '.join(missing)}. In the hk_ode source folder, run: "
                'pip install ".[fit]"'
            )
        self._bounds = read_bounds({} if bounds is None else bounds)
        self._fitted: Fitted | None = None

    def fit(
        self,
        table: Any,
        context: Any = None,
        minutes: float | None = None,
        *,
        steps: int | None = None,
        seed: int = 0,
        progress: bool = True,
    ) -> Self:
        """Fits the model from scratch, and returns it.

        Training stops early once the held-out loss stops improving. If a fit fails or is
        interrupted, a previously fitted model is left unchanged. An interrupted first fit keeps the
        best model so far.

        Args:
            table: real numbers of shape `(rows, columns)`. A vector is treated as one column.
            context: a table with the same number of rows, on which the distribution is conditioned.
            minutes: the limit on wall-clock time, including compilation. The default is 2, or no
                limit if `steps` is given.
            steps: the maximum number of training steps. Without `minutes`, the result is
                reproducible.
            seed: the random seed for the held-out split, the initial parameters and the batches.
            progress: whether to show a progress bar, and notes on the columns, on standard error.
        """
        from tqdm.auto import tqdm

        budget = training.Budget.from_now(minutes, steps)
        rng = np.random.default_rng(check_count("seed", seed, 0))
        data = tables.read_for_fit(table, "table")
        given = _no_context(len(data.values))
        if context is not None:
            given = tables.read_for_fit(context, "context")
            tables.check_pairing(data, given)
        support, notes = find_support(data, self._bounds)
        rows, held_out, scaling, full_scaling, outliers = prepare(
            data, given.values, support, budget.deadline, rng
        )
        if outliers:
            notes.append(f"{outliers:,} row(s) lie far from the rest, and are not trained on.")
        for note in notes if progress else ():
            print(note, file=sys.stderr)

        network = training.choose_network(len(data.columns.names))
        best = plain = Fitted(data.columns, given.columns, support, full_scaling, network, {})
        layout, report = "{desc} {bar} {elapsed}", None
        try:
            with (
                jax.enable_x64(False),
                tqdm(desc="Compiling", total=1, bar_format=layout, disable=not progress) as bar,
            ):
                for report in training.train(network, rows, held_out, budget, rng):
                    if report.params:
                        best = plain._replace(scaling=scaling, params=report.params)
                    status = f"Step {report.step:,}, held-out loss {report.loss:.4f}"
                    bar.set_description_str(status, refresh=False)
                    bar.update(report.fraction - bar.n)
                bar.update(1 - bar.n if report else 0)
        except KeyboardInterrupt:
            self._fitted = self._fitted or best
            raise
        self._fitted = best
        if report is None:
            warnings.warn(
                "hk_ode: the time ran out before training began, so the model is only a normal "
                "distribution of the scaled columns. Give fit more minutes.",
                stacklevel=2,
            )
        return self

    def log_prob(self, table: Any, *, context: Any = None) -> Any:
        """Returns the log-density of each row, in the units of the data.

        The result is a series if `table` is a data frame, and an array otherwise. It is minus
        infinity for a row outside the bounds, and NaN for a row with a missing value.

        Args:
            table: the rows to evaluate, with the columns that the model was fitted to. A data frame
                may have these columns in any order, and may have other columns too.
            context: for a conditional model, one row per row of the table, or a single row that
                applies to all.
        """
        import pandas as pd

        fitted = self._require_fit()
        data, given = tables.read(table, fitted.columns, "table"), self._read_context(context)
        if len(given.values) != 1:
            tables.check_pairing(data, given)
        result = fitted.log_prob(data.values, _repeated(given, len(data.values)))
        return result if data.index is None else pd.Series(result, data.index, name="log_prob")

    def sample(self, n: int, seed: int = 0, *, context: Any = None) -> Any:
        """Draws `n` rows, as a data frame if the model was fitted to one and otherwise as an array.

        Args:
            n: how many rows to draw.
            seed: the same seed gives the same rows.
            context: for a conditional model, `n` rows or a single row that applies to all. If it is
                a data frame of `n` rows, the samples take its index.
        """
        import pandas as pd

        fitted, n = self._require_fit(), check_count("n", n, 0)
        names, given = fitted.columns.names, self._read_context(context)
        if len(given.values) not in (1, n):
            raise ValueError(
                f"The context has {len(given.values):,} rows. Give one row for all {n:,} samples, "
                "or one for each."
            )
        if (bad := ~np.isfinite(given.values).all(0)).any():
            raise ValueError(
                f"Column {given.columns.names[bad.argmax()]!r} of the context has a missing or "
                "infinite cell. Drop that row, or fill it in."
            )
        noise = np.random.default_rng(check_count("seed", seed, 0)).normal(size=(n, len(names)))
        x = fitted.from_noise(noise, _repeated(given, n))
        index = given.index if len(given.values) == n else None
        return pd.DataFrame(x, index, pd.Index(list(names))) if fitted.columns.of_frame else x

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the model to a single file, without pickle. Every later release can load it."""
        storage.write(self._require_fit(), Path(path))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Reads a model that `save` wrote."""
        fitted = storage.read(Path(path))
        pairs = zip(fitted.columns.names, fitted.support.low, fitted.support.high, strict=True)
        bounds: dict[Hashable, Any] = {
            name: (low, high) for name, low, high in pairs if np.isfinite([low, high]).any()
        }
        model = cls(bounds)
        model._fitted = fitted
        return model

    def _require_fit(self) -> Fitted:
        if self._fitted is None:
            raise RuntimeError(
                "This Density is not fitted. Call fit(table), or Density.load(path)."
            )
        return self._fitted

    def _read_context(self, context: Any) -> tables.Table:
        columns = self._require_fit().context_columns
        if context is None and columns.names:
            raise ValueError(
                f"The model was fitted with a context of the columns {list(columns.names)}. "
                "Pass context=."
            )
        if context is not None and not columns.names:
            raise ValueError(
                "The model was fitted without a context. Leave context= out, or fit it with one."
            )
        return _no_context(1) if context is None else tables.read(context, columns, "context")


def _no_context(rows: int) -> tables.Table:
    return tables.Table(np.empty((rows, 0)), tables.Columns((), False), None)


def _repeated(context: tables.Table, rows: int) -> np.ndarray:
    return np.broadcast_to(context.values, (rows, context.values.shape[1]))
