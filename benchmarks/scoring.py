"""Measures the errors of the accuracy sweeps in tolerances, and counts their outcomes."""

import collections
from typing import Any

import jax
import numpy as np
import report

WRONG = 1000  # Tolerances.


def distance(result: Any, exact: Any, tolerance: float) -> float:
    """The worst entry's error, in `tolerance * (1 + |exact|)`. It is NaN if any is not finite.

    The gradient of a shared matrix sums over rows, so it is measured against its largest entry.
    """

    def worst(path: Any, got: Any, want: Any) -> float:
        shared = any(getattr(key, "key", None) == "net" for key in path)
        size = np.abs(want).max() if shared else np.abs(want)
        errors = np.abs(np.asarray(got) - want) / (tolerance * (1 + size))
        return errors.max() if np.isfinite(errors).all() else np.nan

    return float(np.max(jax.tree.leaves(jax.tree.map_with_path(worst, result, exact))))


def outcome(row: dict[str, Any]) -> str:
    errors = row["value"], row["gradient"]
    if any(error > WRONG for error in errors):
        return "silently wrong"
    return "fails openly" if np.isnan(errors).any() else "right"


def summary(results: list[dict[str, Any]]) -> report.Tables:
    """Counts for well-conditioned problems, and for the others."""
    tables: report.Tables = collections.defaultdict(list)
    groups = collections.defaultdict(list)
    for row in results:
        title = "well-conditioned" if row["condition"] <= WRONG else "ill-conditioned"
        groups[title, row["solver"]].append(row)
    for (title, name), rows in groups.items():
        counts = collections.Counter(map(outcome, rows))
        line = {"solver": name} | {
            o: counts[o] for o in ("right", "fails openly", "silently wrong")
        }
        for part in "value", "gradient":
            errors = [row[part] for row in rows if not np.isnan(row[part])] or [np.nan]
            line |= {f"{part}: median": np.median(errors), f"{part}: worst": np.max(errors)}
        tables[title].append(line)
    return tables
