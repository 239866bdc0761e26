#!/usr/bin/env bash
# BenchMARL 1.5.2 runs on TorchRL 0.11 only. --no-deps stops it from installing another torch.
# With --build, only creates the venv.
set -euo pipefail
.ci/overlay benchmarl
python=.venvs/benchmarl/bin/python
$python -m pip install -q --no-deps torchrl==0.11.1 tensordict==0.11.0 benchmarl==1.5.2
$python -m pip install -q --no-warn-conflicts hydra-core tqdm importlib_metadata orjson
[ "${1:-}" = --build ] || $python -m pytest -q tests/integration/benchmarl
