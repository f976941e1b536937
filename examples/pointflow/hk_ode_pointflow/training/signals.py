"""Lets training finish and save its step when the process is asked to end."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class Interrupted(KeyboardInterrupt):
    """Training got SIGINT or SIGTERM, and has saved its last step."""

    def __init__(self, signal_number: int, step: int):
        super().__init__(f"training stopped after step {step}, and can be resumed")
        self.signal_number, self.step = signal_number, step


@contextlib.contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Records SIGINT and SIGTERM for the loop to act on. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Only the main thread may set handlers, and one that was set outside Python, for which
    # `getsignal` gives None, could not be put back.
    main = threading.current_thread() is threading.main_thread()
    numbers = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) is not None]
    previous = {number: signal.signal(number, note) for number in numbers if main}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
