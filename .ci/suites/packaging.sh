#!/usr/bin/env bash
# Installs from a wheel, then from a git URL. Each install must train Taxi outside the checkout,
# with only the core dependencies.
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
