#!/usr/bin/env bash
# Runs the fast tests and the demo on the lowest versions that pyproject.toml admits, Python's too.
# torch comes from conda-forge, whose CPU build is 90 MB. PyPI's needs several GB of CUDA.
set -euo pipefail
prefix=$PWD/.venvs/lowest
pins=$(.venv/bin/python .ci/lowest.py)
python=$(sed -n 's/^requires-python = ">=\(.*\)"/\1/p' pyproject.toml)
torch=$(sed -n 's/^torch==//p' <<< "$pins")
rm -rf "$prefix"
micromamba create -q -y -p "$prefix" -c conda-forge "python=$python" pip \
  "pytorch[version='==$torch',build='cpu_generic*']"
"$prefix/bin/python" -m pip install -q --no-compile -r <(echo "$pins") .
"$prefix/bin/python" -m pytest -q -m "not slow" "$@"
