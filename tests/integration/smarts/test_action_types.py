"""Every action type of SMARTS."""

import shutil
from pathlib import Path

import pytest
import smarts
import torch
from smarts.core.agent_interface import AgentInterface
from smarts.core.controllers import ActionSpaceType
from torchrl.envs.utils import step_mdp

import torchspecs as ts
from tests.integration.smarts.test_smarts import MISSIONS, POSITION


def driving(hiway, kind, agents=1, steps=30, **options):
    interface = AgentInterface(action=kind, max_episode_steps=steps, waypoint_paths=True)
    simulator = hiway(agents, interface=interface, **options)
    return ts.with_mask(ts.with_missions(simulator, MISSIONS, strategy="fixed"))


def with_tire_model(crossing, folder):
    """A copy of the scenario whose car has the tire model that the MPC controller needs."""
    shutil.copytree(crossing, folder)
    sedan = Path(smarts.__file__).parent / "assets/vehicles/definitions/sedan.yaml"
    (folder / "car.yaml").write_text(
        sedan.read_text().replace("tire_params: null #", "tire_params:")
    )
    (folder / "vehicle_definitions_list.yaml").write_text(f"generic_sedan: {folder / 'car.yaml'}")
    return folder


def flat(action):
    values = action.values() if hasattr(action, "keys") else [action]
    return torch.cat([value.flatten().double() for value in values])


@pytest.mark.parametrize("kind", ActionSpaceType, ids=lambda kind: kind.name)
def test_random_actions_and_a_fresh_policys_are_small_and_are_taken(
    hiway, kind, crossing, tmp_path
):
    torch.manual_seed(0)
    folder = with_tire_model(crossing, tmp_path / "mpc") if kind.name == "MPC" else crossing
    env = driving(hiway, kind, folder=folder)
    for policy in (None, ts.MaskedPolicy(env)):
        batch = env.rollout(4, policy)
        assert flat(batch["car", "action"]).abs().max() < 110
        assert batch["next"][POSITION].abs().max() < 300
        assert all(value.isfinite().all() for value in batch.values(True, True))


def test_a_lane_change_by_number_is_masked_to_the_lanes_that_exist_and_reaches_them(hiway):
    env = driving(hiway, ActionSpaceType.LaneWithContinuousSpeed, agents=3, steps=40)
    td = env.reset()
    changes = [(row.nonzero().flatten() - 100).tolist() for row in td["car", "action_mask"]]
    assert changes == [[0, 1, 2], [-1, 0, 1], [-2, -1, 0]]
    for _ in range(35):
        lanes = td["car", "ego_vehicle_state", "lane_index"].long()
        td["car", "action", "0"] = torch.full((3,), 10.0)
        td["car", "action", "1"] = 100 + 1 - lanes
        td = step_mdp(env.step(td))
    assert td["car", "ego_vehicle_state", "lane_index"].tolist() == [1, 1, 1]


def test_direct_control_accelerates_by_what_it_is_told(hiway):
    env = driving(hiway, ActionSpaceType.Direct)
    batch = env.rollout(4, lambda td: td.set(("car", "action"), torch.tensor([[2.0, 0.0]])))
    speeds = batch["next", "car", "ego_vehicle_state", "speed"].flatten()
    assert speeds.diff().tolist() == pytest.approx([0.2] * 3, abs=1e-4)


def test_a_timed_trajectory_is_followed_at_its_own_pace(hiway):
    env = driving(hiway, ActionSpaceType.TrajectoryWithTime)
    td = env.reset()
    x, y, _ = td[POSITION][0].tolist()
    line = torch.arange(20.0, dtype=torch.float64)[None]
    rows = [0.2 + 0 * line[:, 1:], x + line, y + 0 * line, 0 * line - torch.pi / 2, 5 + 0 * line]
    for name, row in enumerate(rows):
        td["car", "action", str(name)] = row
    assert env.step(td)["next"][POSITION][0, :2].tolist() == pytest.approx([x + 0.5, y], abs=1e-3)
