#!/usr/bin/env bash
# Trains on CUDA if there is a GPU, and else on a stand-in with CUDA's rules. That changes torch for
# the whole process, so these tests get one of their own.
set -euo pipefail
.venv/bin/python -m pytest -q tests/integration/devices "$@"
