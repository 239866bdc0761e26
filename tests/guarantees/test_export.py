"""An exported model acts as its policy does, says when it cannot, and destroys nothing."""

import json
import os
import shutil
import sys
from contextlib import closing
from importlib.metadata import entry_points
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv as ParallelGame
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.envs import ParallelEnv, SerialEnv

import torchspecs as ts
from tests.godot_game import Controller, Game, framed

DATA = Path(__file__).parents[1] / "data"
T = True
F = False


class Judge(gym.Env):
    """Random observations. It fails on an action outside its space."""

    def __init__(self, observation_space=None, action_space=None):
        self.observation_space = observation_space or spaces.Box(-1, 1, (2,))
        self.action_space = action_space or spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), 0.0, True, False, {}


def opinionated(policy):
    """A new policy is nearly uniform, under which a wrong model would look right."""
    with torch.no_grad():
        for weight in policy.parameters():
            weight.add_(torch.randn_like(weight))
    return policy


def run(path, **feed):
    """The model's outputs by name. A mask that is not given allows everything."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), options)
    rows = len(next(iter(feed.values())))
    for given in session.get_inputs():
        if given.name in ("action_mask", "action_masks", "state_ins") and given.name not in feed:
            dtype = bool if "bool" in given.type else np.float32
            feed[given.name] = np.ones((rows, *given.shape[1:]), dtype)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.onnx"


# A state in which nothing is allowed.


def is_positive(td):
    return td["observation"][..., :1] > 0


def first_two_if_positive(td):
    return is_positive(td) & torch.tensor([T, T, F, T, T])


def pairs_if_positive(td):
    return is_positive(td).unsqueeze(-1) & torch.tensor([[T, F], [F, T], [F, F]])


def second_if_positive(td, chosen):
    return is_positive(td) & (chosen[0].unsqueeze(-1) == torch.arange(2)) if chosen else [T] * 3


def masking_net():
    def mask(observation):
        return (observation[..., :1] > 0) & torch.tensor([T, T, F, T, T])

    return TensorDictSequential(
        TensorDictModule(torch.nn.Linear(2, 5), ["observation"], ["logits"]),
        TensorDictModule(mask, ["observation"], ["action_mask"]),
    )


PAIRS = spaces.MultiDiscrete([3, 2])
MASKS = np.array([[T] * 5, [T, F, F, F, T], [F, F, T, T, T], [F, T, T, T, T], [F, F, F, T, T]])
LIMITS = {
    "hook": lambda: {"mask_hook": first_two_if_positive},
    "joint": lambda: {"mask_hook": ts.Joint(pairs_if_positive)},
    "dependent": lambda: {"mask_hook": ts.Dependent(second_if_positive)},
    "net": lambda: {"net": masking_net()},
}


def in_python(policy, observation, mask=None):
    """The policy's greedy action; None where it raises."""
    try:
        return np.ravel(policy.act(observation, mask, greedy=True)).tolist()
    except ts.NoLegalActionError:
        return None


@pytest.mark.parametrize(
    ("limit", "idle"), [*((limit, F) for limit in LIMITS), ("hook", T), ("joint", T)]
)
def test_the_model_says_where_python_would_raise_and_acts_the_same_elsewhere(limit, idle, file):
    env = ts.with_mask(Judge(action_space=PAIRS), lambda td: [T] * 5, idle_branches=idle)
    policy = opinionated(ts.MaskedPolicy(env, **LIMITS[limit]()))
    with pytest.warns(UserWarning, match="the game must compute"):
        ts.export_onnx(policy, file)
    masks = MASKS.repeat(8, axis=0)
    observations = np.random.default_rng(0).uniform(-1, 1, (len(masks), 2)).astype(np.float32)
    found = run(file, observation=observations, action_mask=masks)
    expected = [in_python(policy, *state) for state in zip(observations, masks, strict=True)]
    stuck = found["no_legal_action"]
    assert stuck.tolist() == [action is None for action in expected]
    assert 0 < stuck.sum() < len(stuck)
    assert found["discrete_actions"][~stuck].tolist() == [a for a in expected if a is not None]


def test_the_model_says_where_a_hook_leaves_no_continuous_value(file):
    def above(td):
        return 2 * td["observation"][..., :1].expand(*td.batch_size, 2), 1.0

    env = ts.with_mask(Judge(action_space=spaces.Box(-1, 1, (2,))))
    ts.export_onnx(ts.MaskedPolicy(env, mask_hook=ts.Bounds(above)), file, deterministic=False)
    found = run(file, observation=np.array([[0.25, 0], [0.5, 0], [0.75, 0]], np.float32))
    assert found["no_legal_action"].tolist() == [F, F, T]


def test_bounds_that_the_net_writes_are_in_the_model(file):
    def bounds(observation):
        low = 2 * observation[..., :1]
        return torch.stack([low, torch.ones_like(low)], -1)

    env = ts.with_mask(Judge(action_space=spaces.Box(-1, 1, (1,))))
    net = TensorDictSequential(
        TensorDictModule(torch.nn.Linear(2, 2), ["observation"], ["logits"]),
        TensorDictModule(bounds, ["observation"], ["action_bounds"]),
    )
    ts.export_onnx(ts.MaskedPolicy(env, net), file, deterministic=False)
    observations = np.array([[0.4, 0]] * 64 + [[0.75, 0]], np.float32)
    found = run(file, observation=observations)
    assert found["continuous_actions"][:-1].min() >= np.float32(0.8)
    assert found["no_legal_action"].tolist() == [F] * 64 + [T]


def test_the_other_outputs_keep_their_places(file):
    env = ts.with_mask(Judge(action_space=PAIRS))
    observation = np.ones((1, 2), np.float32)
    ts.export_onnx(ts.MaskedPolicy(env), file)
    assert list(run(file, observation=observation)) == ["discrete_actions"]
    ts.export_onnx(ts.MaskedQPolicy(env, mask_hook=first_two_if_positive), file, logits=True)
    names = list(run(file, observation=observation))
    assert names == ["discrete_actions", "logits", "no_legal_action"]


def test_verification_takes_a_model_without_that_output_and_no_model_that_hides_it(file):
    env = ts.with_mask(Judge(action_space=PAIRS))
    policy = ts.MaskedPolicy(env, mask_hook=first_two_if_positive)
    model = onnx.load(ts.export_onnx(policy, file))
    (last,) = (node for node in model.graph.node if "no_legal_action" in node.output)
    last.CopyFrom(onnx.helper.make_node("Xor", [last.input[0]] * 2, last.output))
    onnx.save(model, file)
    with pytest.raises(ts.ExportError, match="no_legal_action"):
        ts.verify_onnx(policy, file)
    model.graph.output.pop()
    onnx.save(model, file)
    ts.verify_onnx(policy, file)


class Squad(ParallelGame):
    """Two agents, either of whom may be dead."""

    possible_agents = ("agent_0", "agent_1")

    def observation_space(self, agent):
        return spaces.Box(-1, 1, (2,))

    def action_space(self, agent):
        return spaces.Discrete(2)

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        observations = {agent: np.zeros(2, np.float32) for agent in self.agents}
        return observations, {agent: {} for agent in self.agents}


def heal_only_the_living(td):
    other_lives = td["agents", "active"].flip(-1)
    return torch.stack([torch.ones_like(other_lives), other_lives], -1)


def test_a_hook_that_reads_who_is_alive_is_told_who_is(file):
    policy = ts.MaskedPolicy(ts.with_mask(Squad()), mask_hook=heal_only_the_living)
    with pytest.raises(ts.ExportError, match=r"'active'.*agent_axis=True"):
        ts.export_onnx(policy, file)
    ts.export_onnx(policy, file, agent_axis=True, logits=True)
    active = np.array([[T, T], [T, F]])
    logits = run(file, observation=np.zeros((2, 2, 2), np.float32), active=active)["logits"]
    assert (logits[:, 0] > -1e38).tolist() == [[T, T], [T, F]]


def test_a_hook_that_seldom_reads_a_teammate_needs_the_agent_axis(file):
    def heeds_the_alarm(td):
        is_alarmed = td["agents", "observation"].flip(-2)[..., :1] == 1
        return ~is_alarmed | torch.tensor([T, F])

    policy = ts.MaskedPolicy(ts.with_mask(Squad()), mask_hook=heeds_the_alarm)
    with pytest.raises(ts.ExportError, match=r"'heeds_the_alarm' reads.*agent_axis=True"):
        ts.export_onnx(policy, file)
    ts.export_onnx(policy, file, agent_axis=True, logits=True)
    logits = run(file, observation=np.float32([[[0, 0], [1, 0]]]))["logits"]
    assert (logits[0] > -1e38).tolist() == [[T, F], [T, T]]


def test_a_hook_that_reads_whether_its_own_agent_is_alive_needs_no_input(file):
    def rest_if_dead(td):
        return td["agents", "active"].unsqueeze(-1) | torch.tensor([T, F])

    ts.export_onnx(ts.MaskedPolicy(ts.with_mask(Squad()), mask_hook=rest_if_dead), file)
    assert not run(file, observation=np.zeros((2, 2), np.float32))["no_legal_action"].any()


# Discrete values that do not count from 0.

STARTS = {
    "discrete": spaces.Discrete(8, start=1),
    "multi": spaces.MultiDiscrete([4, 3], start=[-2, 5]),
}


def samples(space):
    space.seed(0)
    return [space.sample() for _ in range(32)]


@pytest.mark.parametrize("target", ["generic", "unity", "godot"])
@pytest.mark.parametrize("kind", STARTS)
def test_the_model_takes_categories_as_the_simulator_gives_them(kind, target, file):
    policy = opinionated(ts.MaskedPolicy(ts.with_mask(Judge(STARTS[kind]))))
    ts.verify_onnx(policy, ts.export_onnx(policy, file, target=target))
    observations = np.array(samples(STARTS[kind]))
    floats = observations.reshape(len(observations), -1).astype(np.float32)
    if target == "generic":
        actions = run(file, observation=observations)["discrete_actions"][:, 0]
    elif target == "unity":
        actions = run(file, obs_0=floats)["discrete_actions"][:, 0]
    else:
        actions = run(file, observation=floats)["output"].argmax(-1)
    assert actions.tolist() == [policy.act(one, greedy=True) for one in observations]
    assert len(set(actions)) > 1


def floors():
    return ts.with_mask(Judge(STARTS["discrete"]))


ROUTES = {
    "workers": lambda: SerialEnv(2, floors),
    "vector": lambda: ts.with_mask(gym.vector.SyncVectorEnv([lambda: Judge(STARTS["discrete"])])),
    "renamed": lambda: ts.select_observations(floors(), mlp_keys=["floor"]),
    "stacked": lambda: ts.select_observations(floors(), vector_stack=3),
}


@pytest.mark.parametrize("route", ROUTES)
def test_a_start_survives_batching_and_selection(route, file):
    policy = opinionated(ts.MaskedPolicy(ROUTES[route]()))
    ts.export_onnx(policy, file)
    floor = np.arange(1, 9)
    sent = floor[:, None].repeat(3, axis=1) if route == "stacked" else floor
    found = run(file, **{"floor" if route == "renamed" else "observation": sent})
    expected = [policy.act(one, greedy=True, memory=policy.memory()) for one in floor]
    assert found["discrete_actions"][:, 0].tolist() == expected
    assert "torchspecs.observation_starts" in [p.key for p in onnx.load(file).metadata_props]


def test_a_loaded_run_takes_nested_categories_and_gives_the_simulators_actions(tmp_path, file):
    seen = spaces.Dict(floor=STARTS["discrete"], cell=spaces.Tuple([STARTS["multi"]]))
    simulator = Judge(seen, spaces.MultiDiscrete([3, 2], start=[-1, 7]))
    ts.train(simulator, out=tmp_path / "run", frames=4, steps=4, epochs=1, eval_episodes=1)
    policy = opinionated(ts.load(tmp_path / "run"))
    with pytest.warns(UserWarning, match="must read 'env_actions'"):
        ts.export_onnx(policy, file)
    states = samples(seen)
    feed = {
        "floor": np.array([state["floor"] for state in states]),
        "cell.0": np.array([state["cell"][0] for state in states]),
    }
    found = run(file, **feed)
    for state, action in zip(states, found["env_actions"], strict=True):
        simulator.step(action)
        assert action.tolist() == policy.act(state, greedy=True).tolist()
    metadata = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    (part,) = json.loads(metadata["torchspecs.action_spec"])["parts"]
    assert (found["discrete_actions"] + part["start"] == found["env_actions"]).all()


def test_a_stored_model_that_counts_from_zero_still_verifies(file):
    policy = opinionated(ts.MaskedPolicy(floors()))
    from_zero = ts.MaskedPolicy(ts.with_mask(Judge(spaces.Discrete(8))))
    from_zero.load_state_dict(policy.state_dict())
    ts.verify_onnx(policy, ts.export_onnx(from_zero, file))


class Reversed(gym.ActionWrapper):
    def action(self, action):
        return 5 - action


@pytest.mark.filterwarnings("ignore:The (model|game)")
@pytest.mark.parametrize("target", ["generic", "unity", "godot"])
def test_the_model_takes_the_simulators_mask_under_a_wrapper_that_renumbers(target, file):
    policy = opinionated(ts.MaskedPolicy(ts.with_mask(Reversed(gym.make("Taxi-v4")))))
    ts.verify_onnx(policy, ts.export_onnx(policy, file, target=target))
    states = np.arange(500)
    taxi = gym.make("Taxi-v4").unwrapped
    masks = np.array([taxi.action_mask(state) for state in states], bool)
    floats = states[:, None].astype(np.float32)
    if target == "generic":
        actions = run(file, observation=states, action_mask=masks)["discrete_actions"][:, 0]
    elif target == "unity":
        found = run(file, obs_0=floats, action_masks=masks.astype(np.float32))
        actions = found["discrete_actions"][:, 0]
    else:
        found = run(file, observation=floats, action_mask=masks.astype(np.float32))
        actions = found["output"].argmax(-1)
    assert masks[states, 5 - actions].all()


def test_a_godot_model_follows_the_order_that_the_game_declares(file):
    actions = spaces.Dict(
        aim=spaces.Box(-1, 1, (1,)), dodge=spaces.Discrete(3), weapon=spaces.Discrete(4)
    )
    simulator = Judge(action_space=actions)
    simulator.action_masks = lambda: {"dodge": [T] * 3, "weapon": [T] * 4}
    policy = opinionated(ts.MaskedPolicy(ts.with_mask(simulator)))
    with pytest.raises(ts.SetupError, match=r"each of \['aim', 'dodge', 'weapon'\] once"):
        ts.export_onnx(policy, file, target="godot", action_order=["weapon", "dodge"])
    ts.export_onnx(policy, file, target="godot", action_order=["weapon", "aim", "dodge"])
    ts.verify_onnx(policy, file)
    observation = np.array([[0.5, -0.25]], np.float32)
    mask = np.array([[0, 0, 0, 1, 0, 1, 0]], np.float32)
    (output,) = run(file, observation=observation, action_mask=mask)["output"]
    assert output[:4].argmax() == 3
    assert output[4] == pytest.approx(policy.act(observation[0], [T] * 7)["aim"][0], abs=1e-5)
    assert output[6:].argmax() == 1


def test_a_godot_model_for_a_game_that_sorts_its_keys_needs_their_order(file):
    def sorting(game, reply):
        for observation in reply.get("obs", []):
            observation["action_mask"] = agent.allowed
        return framed(json.dumps(reply, sort_keys=True).encode())

    agent = Controller()
    agent.space = {"turn": (4, "discrete"), "item": (3, "discrete")}
    agent.deal()
    with closing(ts.GodotEnv(port=Game([agent], sorting).start(), timeout=20)) as game:
        policy = ts.MaskedPolicy(ts.with_mask(game))
    with pytest.raises(ts.ExportError, match="action_order="):
        ts.export_onnx(policy, file, target="godot")
    assert not file.exists()
    ts.export_onnx(policy, file, target="godot", action_order=["turn", "item"])
    mask = np.array([[0, 0, 1, 0, 1, 0, 0]], np.float32)
    size = onnx.load(file).graph.input[0].type.tensor_type.shape.dim[1].dim_value
    (output,) = run(file, obs=np.zeros((1, size), np.float32), action_mask=mask)["output"]
    assert [output[:4].argmax(), output[4:].argmax()] == [2, 0]


# Wrappers in other processes.


def normalized():
    return gym.wrappers.NormalizeObservation(Judge())


def rescaled():
    return gym.wrappers.RescaleObservation(Judge(), np.float32(0), np.float32(1))


def test_running_statistics_in_the_workers_of_a_parallel_env_are_refused(file):
    env = ParallelEnv(2, lambda: ts.with_mask(normalized()))
    with pytest.raises(ts.ExportError, match="NormalizeObservation"):
        ts.export_onnx(ts.MaskedPolicy(env), file)


def test_a_wrapper_in_the_workers_of_a_vector_env_is_left_to_the_game_by_name(file):
    with closing(gym.vector.AsyncVectorEnv([rescaled], context="fork")) as vector:
        policy = ts.MaskedPolicy(ts.with_mask(vector))
    with pytest.warns(UserWarning, match="does not hold RescaleObservation"):
        ts.export_onnx(policy, file)


# What an export must leave alone.


@pytest.fixture
def folder(tmp_path):
    return Path(shutil.copytree(DATA / "run_v2" / "dqn", tmp_path / "run"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_an_export_replaces_nothing_that_was_trained_or_written(folder):
    policy = ts.load(folder)
    torch.save(policy, folder / "whole.onnx")
    torch.save(policy.state_dict(), folder / "weights.bin")
    torch.save(policy.state_dict(), folder / "old.onnx", _use_new_zipfile_serialization=False)
    (folder / "missions.yaml").write_text("north: {}\n")
    before = contents(folder)
    for name in [*before, "curve.png"]:
        with pytest.raises(ts.ExportError, match=r"Name another file.*model\.onnx"):
            ts.export_onnx(policy, folder / name)
    assert contents(folder) == before
    ts.verify_onnx(policy, ts.export_onnx(policy, folder / "model.onnx"))


def test_the_command_does_not_replace_the_checkpoint(folder, monkeypatch, capsys):
    before = contents(folder)
    arguments = ["export", str(folder), "--out", str(folder / "checkpoint.pt")]
    monkeypatch.setattr(sys, "argv", ["torchspecs", *arguments])
    (command,) = entry_points(group="console_scripts", name="torchspecs")
    with pytest.raises(SystemExit, match="2"):
        command.load()()
    assert "a run's own files" in capsys.readouterr().err
    assert contents(folder) == before


def test_an_export_replaces_an_empty_file_and_an_earlier_model_of_any_name(tmp_path):
    file = tmp_path / "brain.bytes"
    file.touch()
    for _ in range(2):
        policy = opinionated(ts.MaskedPolicy(ts.with_mask(Judge())))
        ts.verify_onnx(policy, ts.export_onnx(policy, file))


STAND_IN = """
import os, sys

DRAWS_CURVES = True
real = sys.modules["real_onnxruntime"]
events = [f"import, {os.environ.get('ORT_DISABLE_TELEMETRY')}"]
SessionOptions = real.SessionOptions

def disable_telemetry_events():
    events.append("off")

def InferenceSession(*args, **kwargs):
    events.append("session")
    assert events[0] == "import, 1" and "off" in events
    return real.InferenceSession(*args, **kwargs)
"""


@pytest.mark.parametrize("call", [ts.export_onnx, ts.verify_onnx])
def test_telemetry_is_off_before_onnxruntime_starts(call, file, monkeypatch):
    policy = ts.MaskedPolicy(ts.with_mask(Judge()))
    # This starts the real runtime while it is silenced. Only a stand-in sees the variable unset.
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"
    ts.export_onnx(policy, file)
    (file.parent / "onnxruntime.py").write_text(STAND_IN)
    monkeypatch.syspath_prepend(file.parent)
    monkeypatch.setitem(sys.modules, "real_onnxruntime", onnxruntime)
    monkeypatch.delitem(sys.modules, "onnxruntime")
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    call(policy, file)
    assert "session" in sys.modules["onnxruntime"].events


def test_a_run_of_format_1_is_checked_on_its_env_or_said_to_be_unchecked(file, recwarn):
    stored = DATA / "release_1" / "runs" / "taxi"
    ts.export_onnx(ts.load(stored, env=gym.make("Taxi-v4")), file)
    assert not [warning for warning in recwarn if "format 1" in str(warning.message)]
    with pytest.warns(UserWarning, match=r"format 1.*ts\.load\(run, env=env\)"):
        ts.export_onnx(ts.load(stored), file)
