"""How a command ends: on a refusal, a signal, or output that cannot be written."""

import io
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from convchain.errors import ConvchainError
from convchain.terminal.display import show_error


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    try:
        with _exiting_on_signals(), _checked_output():
            yield
    except ConvchainError as error:
        show_error(str(error))
        sys.exit(1)
    except MemoryError:
        show_error("Out of memory. Try a smaller --size or --batch.")
        sys.exit(1)


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """By an exception, so that temporary files go. A signal that is ignored, as under nohup, stays so."""
    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]  # Windows: no SIGHUP
    numbers = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    earlier = {number: signal.signal(number, lambda caught, _: sys.exit(128 + caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in earlier.items():  # or a late signal would raise inside Python's own shutdown
            signal.signal(number, handler)


@contextmanager
def _checked_output() -> Iterator[None]:
    """Standard output may lack a letter in its encoding, or lie on a full disk."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        yield
        return
    sys.stdout.reconfigure(errors="backslashreplace")
    try:
        try:
            yield
        finally:
            sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it ends
        raise ConvchainError(str(error) if error.filename else f"Cannot write the output: {error.strerror}.") from error
