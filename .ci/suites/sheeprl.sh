#!/usr/bin/env bash
# Compares select_observations with SheepRL's own make_env.
set -euo pipefail
.ci/overlay sheeprl
python=.venvs/sheeprl/bin/python
# --no-deps: its requirements would shadow the OpenCV and pygame in .venv.
$python -m pip install -q --no-compile --no-deps sheeprl==0.8.4
$python -m pip install -q --no-compile --no-warn-conflicts torch==2.13.0 \
  "hydra-core>=1.3.2,<1.4" "lightning>=2.6.1" python-dotenv torchmetrics
$python -m pytest -q tests/integration/sheeprl
