"""How a command starts, and how it ends: on a refusal, a signal, or output that cannot be written."""

import atexit
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from convchain.errors import ConvchainError
from convchain.terminal.display import show_error


def set_up_process() -> None:
    """Settings for the whole process, which a command may make and the library must not."""
    # Pillow warns of flaws that it reads past, such as a bad EXIF record, and names no file.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # NumPy's idle threads then spin for 2**20 cycles, and not for a tenth of a second on cores that the network needs.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")
    atexit.register(gc.freeze)  # Python's last search for cycles frees only what the system is about to


@contextmanager
def exiting_cleanly() -> Iterator[None]:
    try:
        with _exiting_on_signals(), _checked_output():
            yield
    except ConvchainError as error:
        show_error(str(error))
        sys.exit(1)
    except ModuleNotFoundError as error:  # in the small install, which only runs CPU modules
        package = "protobuf" if str(error.name).startswith("google") else error.name
        show_error(f"This needs {package}, which is not installed. Install convchain with its dependencies.")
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
