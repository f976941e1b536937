"""Reads arrays and data frames as float64 matrices, and rejects data that has no density."""

import numbers
from collections.abc import Hashable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

MAX_COLUMNS = 256  # The exact divergence takes one pass through the field for each column.
MAX_CELLS = 250_000_000


class Columns(NamedTuple):
    """The columns of a table. Those of an array are numbered from 0."""

    names: tuple[Hashable, ...]
    of_frame: bool


class Table(NamedTuple):
    """A table's cells, with NaN for missing ones. Only a data frame has an `index`."""

    values: np.ndarray
    columns: Columns
    index: Any


def read_for_fit(data: Any, role: str) -> Table:
    """Reads and validates every column. `role` is "table" or "context", for error messages."""
    frame, of_frame = _as_frame(data, role, one_row=False)
    if not 0 < frame.shape[1] <= MAX_COLUMNS or not 0 < frame.size <= MAX_CELLS:
        raise ValueError(
            f"The {role} has {len(frame):,} rows and {frame.shape[1]:,} columns. Density takes 1 "
            f"to {MAX_COLUMNS} columns and 1 to {MAX_CELLS:,} cells, with one row for each "
            "observation. Transpose it, or select columns or rows."
        )
    columns = Columns(tuple(_plain_name(name, role) for name in frame.columns), of_frame)
    values = _as_floats(_select(frame, columns, role), role)
    for name, column in zip(columns.names, values.T, strict=True):
        if (bad := ~np.isfinite(column)).any():
            raise ValueError(
                f"Column {name!r} of the {role} is missing or infinite in {bad.sum():,} row(s), "
                f"first in row {frame.index[bad.argmax()]}. Drop those rows, or fill them in."
            )
        if column.min() == column.max():
            raise ValueError(
                f"Column {name!r} of the {role} is constant, at {column[0]}, so there is nothing "
                "to learn from it. Leave it out."
            )
    return Table(values, columns, frame.index if of_frame else None)


def read(data: Any, columns: Columns, role: str) -> Table:
    """Reads a fitted model's `columns`, by name if both sides have names and else by position."""
    count = len(columns.names)
    frame, of_frame = _as_frame(data, role, one_row=count > 1)
    is_named = of_frame and (count > 1 or data.ndim > 1 or data.name is not None)
    if (is_named and columns.of_frame) or set(frame.columns) == set(columns.names):
        frame = _select(frame, columns, role) if of_frame else frame
    elif frame.shape[1] != count:
        raise ValueError(
            f"The {role} has shape {np.shape(data)}, but needs one row for each observation and "
            f"the {count} column(s) that the model was fitted to: {list(columns.names)}."
        )
    return Table(_as_floats(frame, role), columns, frame.index if of_frame else None)


def check_pairing(table: Table, context: Table) -> None:
    """Checks that rows can be paired by position. Two data frames must have the same index."""
    if len(context.values) != len(table.values):
        raise ValueError(
            f"The table has {len(table.values):,} rows, but the context has "
            f"{len(context.values):,}. Give one row of context for each row of the table."
        )
    if not (table.index is None or context.index is None or table.index.equals(context.index)):
        raise ValueError(
            "The table and the context have different indices. Pass context.loc[table.index] to "
            "pair rows by label, or context.set_axis(table.index) to pair them by position."
        )


def _as_frame(data: Any, role: str, one_row: bool) -> tuple[Any, bool]:
    """Returns `data` as a data frame, and whether it had labels.

    A vector becomes one column, or one row if `one_row` is set.
    """
    import pandas as pd

    if isinstance(data, pd.DataFrame):
        return data, True
    if isinstance(data, pd.Series):
        return (data.to_frame().T if one_row else data.to_frame()), True
    # As an array, another library's frame would lose its names, and be matched by position.
    array = None if hasattr(data, "columns") else np.asanyarray(data)
    if array is None or array.dtype.names or (array.ndim == 0 and array.dtype.kind in "OUS"):
        raise TypeError(
            f"The {role} must be a plain array or a pandas data frame, not this "
            f"{type(data).__name__}. Convert it to one of those."
        )
    if array.ndim > 2:
        raise ValueError(f"The {role} has shape {array.shape}. Reshape it to (rows, columns).")
    if array.dtype.kind in "US":  # One string in a list makes NumPy convert its numbers too.
        array = np.asarray(data, object)
    if array.ndim < 2:
        array = array.reshape((1, -1) if one_row else (-1, 1))
    return pd.DataFrame(array, copy=False), False


def _plain_name(name: Any, role: str) -> Hashable:
    """Converts a column name to a type that a model file can store."""
    if isinstance(name, tuple):
        return tuple(_plain_name(part, role) for part in name)
    name = name.item() if isinstance(name, np.number | np.str_ | np.bool_) else name
    if not isinstance(name, str | int | float) or name != name:
        raise TypeError(
            f"The name of column {name!r} of the {role} is not a string, a number or a tuple of "
            "those. Rename it, as with frame.rename(columns=str)."
        )
    return name


def _select(frame: Any, columns: Columns, role: str) -> Any:
    labels = list(frame.columns)
    if missing := [name for name in columns.names if name not in labels]:
        raise ValueError(
            f"The {role} lacks the column(s) {missing}, which the model was fitted to. Add them, "
            f"or rename its own: {labels}."
        )
    for name in columns.names:
        if labels.count(name) > 1:
            raise ValueError(f"The {role} has several columns named {name!r}. Rename or drop one.")
    places = [labels.index(name) for name in columns.names]
    return frame if places == list(range(len(labels))) else frame.iloc[:, places]


def _as_floats(frame: Any, role: str) -> np.ndarray:
    values = np.empty(frame.shape, order="F")
    for i, (name, column) in enumerate(frame.items()):
        if fault := _fault(column, role):
            raise TypeError(f"Column {name!r} of the {role} {fault}")
        values[:, i] = column.to_numpy(float, na_value=np.nan)
    return values


def _fault(column: Any, role: str) -> str | None:
    """Returns why a column cannot be read as real numbers and how to fix it, or else `None`."""
    kind = column.dtype.kind
    if column.dtype.name == "category":
        return "is categorical. Leave it out, or pass pandas.get_dummies of it as the context."
    if kind == "b" and role == "table":
        return "is Boolean. Pass it as the context, or convert it with astype(int)."
    if kind in "mM":
        return "holds dates or durations. Convert it to numbers in your unit, such as seconds."
    if kind not in "fiub":
        for row, cell in column.dropna().items():
            if not isinstance(cell, numbers.Real | Decimal | np.bool_):
                return (
                    f"holds {cell!r} in row {row}, which is not a real number. Leave the column "
                    "out, or convert it, as with pandas.to_numeric(column, errors='coerce')."
                )
    return None
