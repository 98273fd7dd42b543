"""The constants of convchain.h, for the code that writes a CPU module and the code that calls one."""

from enum import IntEnum
from pathlib import Path

HEADER = Path(__file__).with_name("convchain.h")
VERSION = 1
VERSION_KEY = "c_interface"  # in the metadata's `target`. Modules without it run only in TVM

Status = IntEnum(
    "Status",
    "OK BAD_ARGUMENT WRONG_PROCESSOR OUT_OF_MEMORY BUSY BAD_SIZE BAD_BUFFER BAD_PHOTO BAD_THRESHOLD CANNOT_PREPARE "
    "CANNOT_DETECT CANNOT_CLASSIFY",
    start=0,
)
PixelFormat = IntEnum("PixelFormat", "RGB BGR RGBA BGRA GREY", start=0)
# The `letterbox` option that each `convchain_fit` stands for.
FITS = (None, False, True)
