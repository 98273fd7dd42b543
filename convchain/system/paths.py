"""Tells a file that is absent from one that cannot be reached. `Path.exists` says False for both."""

import errno
from pathlib import Path

from convchain.errors import file_errors

_ABSENT = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL)  # the last: a name that Windows forbids


def is_present(path: Path, follow_links: bool = False) -> bool:
    """A broken link is present, so that reading it fails. Raises ConvchainError where the system will not say."""
    with file_errors("read", path):
        try:
            path.stat(follow_symlinks=follow_links)
        except ValueError:  # a NUL in the name
            return False
        except OSError as error:
            if error.errno in _ABSENT:
                return False
            raise
    return True
