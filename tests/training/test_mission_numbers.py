import json

import pytest

import torchspecs as ts
from torchspecs.training.runs.playback import Playback

MISSIONS = {
    name: {"start": [x, -0.8], "goal": [-x, 0.8]}
    for name, x in {"west": -0.6, "middle": 0.0, "east": 0.6}.items()
}
SMALL = {"frames": 16, "num_envs": 4, "steps": 4, "eval_episodes": 1}
WORLD = {"n_agents": 1, "max_steps": 5}


def trained(folder, missions):
    ts.train("vmas/navigation", missions=missions, env_kwargs=WORLD, out=folder, seed=0, **SMALL)
    return folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return trained(tmp_path_factory.mktemp("run"), MISSIONS)


def returns(run, missions):
    file = run / "other.json"
    file.write_text(json.dumps(missions))
    return Playback(run, None, missions=file).evaluate(24, 0).by_mission


@pytest.mark.parametrize("names", [["east", "west", "middle"], ["east"]])
def test_a_mission_earns_the_same_wherever_it_stands_in_the_file(run, names):
    expected = Playback(run, None).evaluate(24, 0).by_mission
    found = returns(run, {name: MISSIONS[name] for name in names})
    assert found == pytest.approx({name: expected[name] for name in names})


def test_a_mission_that_the_policy_never_met_is_named(run):
    with pytest.warns(UserWarning, match=r"not on \['new'\]"):
        assert list(returns(run, {"new": MISSIONS["east"]})) == ["new"]
    with pytest.raises(ts.RunError, match="at most 3 missions"):
        returns(run, {**MISSIONS, "new": MISSIONS["east"]})


def test_a_run_trained_without_missions_is_evaluated_on_any(tmp_path):
    assert list(returns(trained(tmp_path, None), MISSIONS)) == list(MISSIONS)
