"""Writes the benchmark's tables, JSON and plot."""

import json
from pathlib import Path
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

Tables = dict[str, list[dict[str, Any]]]


def markdown(tables: Tables) -> str:
    def cell(value: Any) -> str:
        return f"{float(f'{value:.3g}'):g}" if isinstance(value, float) else str(value)

    lines = []
    for title, rows in tables.items():
        columns = list(dict.fromkeys(name for row in rows for name in row))
        grid = [
            columns,
            ["---"] * len(columns),
            *([cell(row.get(c, "")) for c in columns] for row in rows),
        ]
        lines += [f"### {title}", "", *("| " + " | ".join(cells) + " |" for cells in grid), ""]
    return "\n".join(lines)


def write(folder: Path, tables: Tables, sweeps: Tables) -> None:
    (folder / "benchmark.md").write_text(markdown(tables))
    (folder / "benchmark.json").write_text(
        json.dumps({"tables": tables, "sweeps": sweeps}, indent=1)
    )
    if not sweeps:
        return
    figure = Figure(figsize=(3.6 * max(len(sweeps), 2), 4), layout="constrained")
    colours: dict[str, Any] = {}
    palette = colormaps["tab20"]([*range(0, 20, 2), *range(1, 20, 2)])  # Dark, then light.
    lines = {}
    for axes, (workload, rows) in zip(
        figure.subplots(1, len(sweeps), sharey=True, squeeze=False)[0], sweeps.items(), strict=True
    ):
        for family in dict.fromkeys((row["library"], row["solver"]) for row in rows):
            points = sorted(
                (row["tolerance"], row["seconds"], row["error / allowed"])
                for row in rows
                if (row["library"], row["solver"]) == family
            )
            colour = colours.setdefault(family[0], palette[len(colours)])
            (lines[family[0]],) = axes.loglog(
                *list(zip(*points, strict=True))[1:], "o-", color=colour, ms=4
            )
        axes.axhline(1, color="grey", linestyle=":")
        for axis in axes.xaxis, axes.yaxis:
            axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
            axis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelbottom=False, labelleft=False)
        axes.set(title=workload, xlabel="seconds", ylabel="error / allowed")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4)
    figure.savefig(folder / "benchmark.png", dpi=90)
