"""Runs a command on the emulated GPU: python -m tests.emit.tvm.cuda.emulator --arch 87 convchain run model.so ..."""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.emit.tvm.cuda.emulator import Emulator

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--arch", default="90", help="or several GPUs, such as 86,90")
parser.add_argument("--sanitize", action="store_true", help="run under AddressSanitizer, which is far slower")
parser.add_argument("command", nargs=argparse.REMAINDER)
options = parser.parse_args()
with tempfile.TemporaryDirectory() as folder:
    environment = Emulator(Path(folder)).environment(options.arch, options.sanitize)
    sys.exit(subprocess.run(options.command, env=environment, check=False).returncode)
