#!/usr/bin/env bash
# Reruns the fast tests on the TorchRL version that BenchMARL needs.
set -euo pipefail
.ci/overlay torchrl-0.11
.venvs/torchrl-0.11/bin/pip install -q "torchrl==0.11.*" "tensordict==0.11.*"
.venvs/torchrl-0.11/bin/python -m pytest -q -m "not slow" "$@"
