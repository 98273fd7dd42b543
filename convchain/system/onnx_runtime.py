"""Imports ONNX Runtime without its telemetry, unless the user has set that variable.

Besides reporting to Microsoft, the telemetry has a thread for which a forked child would wait forever as it exits.
"""

import os

from convchain.system.environment import environment

with environment(ORT_DISABLE_TELEMETRY=os.environ.get("ORT_DISABLE_TELEMETRY", "1")):
    import onnxruntime

__all__ = ["onnxruntime"]
