"""Progress bars, on standard error."""

from collections.abc import Iterable

from tqdm import tqdm

from ..progress import T

_LAYOUT = "{percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def track(items: Iterable[T], label: str, count: int) -> Iterable[T]:
    """A bar that appears only if the work takes over a second, and leaves no line behind."""
    return tqdm(items, label, count, leave=False, delay=1)


class TrainingBar:
    """The `progress` function of `train`. It keeps the last record, and closes at a run's end."""

    def __init__(self) -> None:
        self.record: dict[str, float] = {}
        self._bar: tqdm | None = None

    def __call__(self, record: dict[str, float]) -> None:
        self.record, done = record, record["done"]
        if self._bar is not None:
            self._bar.n = done
            shown = [name for name in ("step", "loss", "skipped") if record.get(name)]
            self._bar.set_postfix({name: f"{record[name]:.7g}" for name in shown})
        elif done < 1:
            self._bar = tqdm(total=1, initial=done, bar_format=_LAYOUT, postfix="compiling")
        if done == 1:
            self.close()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
