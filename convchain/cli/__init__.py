"""The `convchain` command: arguments in, an API call, Rich output. Heavy imports wait until they are needed."""

import signal
import sys

from convchain.cli.commands import app
from convchain.cli.display import show_error
from convchain.errors import ConvchainError


def main() -> None:
    for ending in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(ending) != signal.SIG_IGN:  # as under nohup
            signal.signal(ending, lambda number, _: sys.exit(128 + number))  # so that temporary files go
    try:
        app()
    except ConvchainError as error:
        show_error(str(error))
        sys.exit(1)
    except MemoryError:
        show_error("Out of memory. Try a smaller --size or --batch.")
        sys.exit(1)
