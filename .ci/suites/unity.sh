#!/usr/bin/env bash
# The Unity adapter on the real mlagents_envs classes, installed as docs/unity.md says.
set -euo pipefail
.ci/overlay unity
.venvs/unity/bin/pip install -q --no-warn-conflicts -e ".[unity,onnx]"
.venvs/unity/bin/pip install -q --no-deps --ignore-requires-python mlagents-envs==1.1.0
.venvs/unity/bin/python -m pytest -q -W ignore::DeprecationWarning tests/integration/unity
