"""Progress bars, on standard error."""

from collections.abc import Iterable

from tqdm import tqdm

from ..progress import T

_LAYOUT = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
_FIGURES = ("step", "loss", "val_loss", "skipped")


def track(items: Iterable[T], label: str, count: int) -> Iterable[T]:
    """Shows a bar only if the work takes over a second, and clears it afterwards."""
    return tqdm(items, label, count, leave=False, delay=1)


class TrainingBar:
    """The `progress` callback of `train`. It keeps the latest metrics, and closes at the end.

    The closing stage gets a bar of its own.
    """

    def __init__(self) -> None:
        self.record: dict[str, float] = {}
        self._bar: tqdm | None = None

    def __call__(self, record: dict[str, float]) -> None:
        self.record |= record
        closing = "closing" in record
        done = record["closing" if closing else "done"]
        if self._bar is not None:
            self._bar.n = done
            shown = [] if closing else [key for key in _FIGURES if self.record.get(key)]
            self._bar.set_postfix({key: f"{self.record[key]:.7g}" for key in shown})
        elif done < 1:
            self._bar = tqdm(total=1, initial=done, bar_format=_LAYOUT, postfix="compiling")
        if done == 1:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None
