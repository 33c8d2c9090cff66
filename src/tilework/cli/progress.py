"""Shows on a terminal how far compiling has come, in a line that is wiped when it is done."""

import logging
import sys

from tilework.cli.output import note


class _Progress(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._width = 0

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "kernels"):
            done, total = record.kernels
            self.show(record.getMessage() if done < total else "")
        elif record.levelno >= logging.WARNING:
            # With a handler in place, Python no longer prints these itself.
            self.show("")
            note(record.getMessage())

    def show(self, text: str) -> None:
        if text or self._width:
            print(f"\r{text:{self._width}}\r", end="", file=sys.stderr, flush=True)
        self._width = len(text)


_handler = _Progress()


def show_progress() -> None:
    if sys.stderr and sys.stderr.isatty():
        logger = logging.getLogger("tilework")
        logger.setLevel(logging.INFO)
        logger.addHandler(_handler)


def end_progress() -> None:
    """Before an error, or a display of the command's own."""
    _handler.show("")
    logging.getLogger("tilework").removeHandler(_handler)
