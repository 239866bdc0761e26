#!/usr/bin/env bash
# At startup, Ray queries cloud metadata addresses and reports usage. To prevent both, it runs with
# a temporary HOME that holds ray_bootstrap_config.yaml, in a loopback-only network namespace.
set -euo pipefail
.ci/overlay ray
.venvs/ray/bin/pip install -q "ray>=2.40"
command -v ip >/dev/null || { apt-get update -qq && apt-get install -y -qq iproute2; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
touch "$scratch/ray_bootstrap_config.yaml"
unshare --map-root-user --net env HOME="$scratch" RAY_TMPDIR="$scratch" \
  RAY_USAGE_STATS_ENABLED=0 RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 \
  bash -c 'ip link set lo up && exec .venvs/ray/bin/python -m pytest -q tests/integration/ray "$@"' - "$@"
