#!/usr/bin/env bash
# Tests the TorchRL faces and the stored files on each release between the lowest and the latest.
set -euo pipefail
tests=(
  tests/{compat,contract}
  tests/stored/test_{samples,recordings,pickles}.py
  tests/masking/test_{mask,random_actions,stateless,transforms}.py
  tests/masking/test_discovery.py::test_the_mask_of_a_torchrl_env_is_adopted
  tests/envs/test_torchrl_games.py
  tests/losses/test_{dqn,factory,ppo,sac,team,turns}.py
  tests/policies/test_{recurrent,second_call}.py
)
for version in 0.12 0.13 0.14; do
  .ci/overlay "torchrl-$version"
  python=.venvs/torchrl-$version/bin/python
  # Each TorchRL brings the tensordict that it was released with.
  $python -m pip install -q --no-warn-conflicts "torchrl==$version.*"
  $python -m pytest -q -m "not slow" "${tests[@]}"
done
