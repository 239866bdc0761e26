"""Imports onnxruntime with its telemetry off."""

import os
from types import ModuleType

from torchspecs._extras import require


def quiet_onnxruntime() -> ModuleType:
    """The module, which would otherwise report each session to its makers."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read once, as the runtime starts.
    runtime = require("onnxruntime", "onnx")
    runtime.disable_telemetry_events()  # The program may have started it before.
    return runtime
