#!/usr/bin/env bash
# Tests SMARTS 2.0.1, headless. No test starts SUMO or Envision, so nothing listens on a port.
set -euo pipefail
.ci/overlay smarts
.venvs/smarts/bin/python -m pip install -q "smarts[gymnasium,sumo,envision]==2.0.1"
.venvs/smarts/bin/python -m pytest -q tests/integration/smarts
