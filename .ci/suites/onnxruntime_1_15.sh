#!/usr/bin/env bash
# Tests the Godot export on the onnxruntime version in Godot's plugin, which needs NumPy 1.
set -euo pipefail
.ci/overlay onnxruntime_1_15
python=.venvs/onnxruntime_1_15/bin/python
$python -m pip install -q --no-deps --no-compile onnxruntime==1.15.1 numpy==1.26.4 ml_dtypes==0.5.4
$python -m pytest -q tests/integration/onnxruntime_1_15
