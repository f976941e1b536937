"""A run's logs: `log.jsonl`, the plot of the curves, and optionally TensorBoard."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from .. import plots
from ..atomic import replace_text
from ..errors import require


class TrainingLog:
    """Averages the steps' metrics into records. Opening it drops the records after `step`."""

    def __init__(self, run: Path, step: int, tensorboard: bool):
        self._file = run / "log.jsonl"
        self._pending: defaultdict[str, list[float]] = defaultdict(list)
        self._records: list[dict[str, float]] = []
        if self._file.exists():
            for line in self._file.read_text(errors="replace").splitlines():
                with contextlib.suppress(ValueError, KeyError, TypeError):  # a truncated line
                    if (record := json.loads(line))["step"] <= step:
                        self._records.append(record)
        replace_text(self._file, "".join(f"{json.dumps(r)}\n" for r in self._records))
        self._board = None
        if tensorboard:
            writer = require("tensorboardX", "tensorboard").SummaryWriter
            self._board = writer(str(run / "tensorboard"), purge_step=step + 1)

    def add(self, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            self._pending[name].append(float(value))

    def write(self, step: int, seconds: float, skipped: int) -> dict[str, float]:
        """Records the mean of what was added since the last record."""
        figures = {name: fmean(values) for name, values in self._pending.items()}
        self._pending.clear()
        record = {"step": step, **figures, "seconds": round(seconds, 2), "skipped": skipped}
        self._records.append(record)
        with self._file.open("a") as stream:
            stream.write(f"{json.dumps(record)}\n")
        if self._board:
            for name, value in figures.items():
                self._board.add_scalar(name, value, step)
        return record

    def close(self) -> None:
        if self._board:
            self._board.close()
        plots.save_curves(self._file.with_name("curves.png"), self._records)
