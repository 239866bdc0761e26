#!/usr/bin/env bash
# Runs the mock game with both godot-rl's GodotEnv and ours, and runs the code in docs/godot.md.
set -euo pipefail
.ci/overlay godot
# --no-deps: godot-rl pins an old Gymnasium and requires trainers that its GodotEnv does not use.
.venvs/godot/bin/pip install -q --no-deps godot-rl==0.8.2
.venvs/godot/bin/python -m pytest -q tests/integration/godot
