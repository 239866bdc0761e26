#!/usr/bin/env bash
# Tests other people's envs, each package judging the actions. With --build, only creates the venv.
set -euo pipefail
.ci/overlay others
python=.venvs/others/bin/python
$python -m pip install -q --no-compile --no-warn-conflicts torch==2.13.0 jax==0.10.2 \
  rl4co==0.7.0 envpool==1.2.5 jumanji==1.1.2 open-spiel==2.0.2 JSSEnv==1.1.0 \
  chess chex dacite dm-tree flax gym==0.26.2 jaxtyping jpype1 shimmy
# --no-deps: these pin an old Gymnasium or JAX.
$python -m pip install -q --no-compile --no-deps catanatron-gym==4.0.0 catanatron==3.2.1 jaxmarl==0.2.0 \
  gym-microrts==0.2.0
[ "${1:-}" = --build ] || $python -m pytest -q tests/integration/others
