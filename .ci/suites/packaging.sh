#!/usr/bin/env bash
# A wheel, and an install from a git URL, each train Taxi from outside the checkout with the core
# dependencies alone.
set -euo pipefail
repo=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
.venv/bin/pip wheel -q --no-deps -w "$scratch" .
.venv/bin/python -m venv "$scratch/venv"
cd "$scratch"
venv/bin/pip install -q --no-compile torch==2.13.0
for source in "$scratch"/torchspecs-*.whl "git+file://$repo"; do
  venv/bin/pip install -q --no-compile "$source"
  venv/bin/python "$repo/tests/integration/packaging/main_job.py"
  venv/bin/pip uninstall -q -y torchspecs
done
