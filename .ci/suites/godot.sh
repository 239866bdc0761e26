#!/usr/bin/env bash
# The stand-in game under godot-rl's own GodotEnv, beside ours; and the code of docs/godot.md.
set -euo pipefail
.ci/overlay godot
# godot-rl pins an old Gymnasium, and trainers that its GodotEnv does not use.
.venvs/godot/bin/pip install -q --no-deps godot-rl==0.8.2
.venvs/godot/bin/python -m pytest -q tests/integration/godot
