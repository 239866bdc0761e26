from functools import partial

import gymnasium as gym
import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torchrl.envs import TransformedEnv, VecNormV2

import torchspecs as ts
from tests.export.models import TARGETS, Model, greedy
from tests.training.tasks import QUICK, Gauges

LEARN = {"num_envs": 32, "steps": 8, "frames": 6000, "lr": 5e-3, "eval_episodes": 256}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return ts.train(Gauges, out=tmp_path_factory.mktemp("run"), **LEARN)


@pytest.fixture(scope="module")
def states():
    return ts.with_mask(Gauges()).rollout(64, break_when_any_done=False).exclude("next", "action")


def test_raw_readings_are_learned_as_well_as_clean_ones_and_only_when_normalised(trained, tmp_path):
    clean = ts.train(partial(Gauges, 0, 1), out=tmp_path / "clean", **LEARN)
    assert trained.mean_return == pytest.approx(clean.mean_return, abs=0.02)
    assert trained.mean_return > 0.9
    assert ts.train(Gauges, normalize=False, out=tmp_path / "raw", **LEARN).mean_return < 0.5


@pytest.mark.parametrize(
    "options",
    [
        {"env_kwargs": {"dtype": "int32"}},
        {"env_kwargs": {"dtype": "float64", "centre": 1e9}},
        pytest.param({"workers": 2}, marks=pytest.mark.slow),
        pytest.param({"recurrent": "gru"}, marks=pytest.mark.slow),
    ],
    ids=["int32", "float64", "workers", "recurrent"],
)
def test_raw_readings_are_learned_and_exported_in_other_set_ups(tmp_path, options):
    result = ts.train(Gauges, out=tmp_path, **{**LEARN, "frames": 4000, **options})
    assert result.mean_return > 0.85
    last = (tmp_path / "metrics.csv").read_text().splitlines()[-1].split(",")
    assert float(last[2]) > 0.6  # The return of the envs that collect.
    ts.export_onnx(ts.load(tmp_path), tmp_path / "model.onnx", target="unity")


def test_every_way_to_store_the_policy_keeps_its_statistics(trained, states, tmp_path):
    torch.save(trained.policy, tmp_path / "whole.pt")
    fresh = ts.MaskedPolicy(ts.with_mask(Gauges()))
    fresh.load_state_dict(trained.policy.state_dict())
    resumed = ts.train(Gauges, out=trained.out, resume=True).policy
    expected = trained.policy.get_dist(states).probs
    whole = torch.load(tmp_path / "whole.pt", weights_only=False)
    for policy in (ts.load(trained.out), whole, fresh, resumed):
        assert policy.get_dist(states).probs.equal(expected)
        assert greedy(policy, states)["action"].equal(expected.argmax(-1))


def test_weights_without_statistics_take_them_away(trained, states):
    plain, loaded = ts.MaskedPolicy(ts.with_mask(Gauges())), ts.load(trained.out)
    loaded.load_state_dict(plain.state_dict())
    assert loaded.get_dist(states).probs.equal(plain.get_dist(states).probs)


@pytest.mark.parametrize("target", TARGETS)
def test_an_exported_model_takes_raw_readings(trained, states, tmp_path, target):
    model = Model(ts.export_onnx(trained.policy, tmp_path / "model.onnx", target=target))
    inputs = {
        "mask": states["action_mask"],
        "state_ins": torch.zeros(64),
        "": states["observation"],
    }
    feed = {name: next(v for k, v in inputs.items() if k in name) for name in model.inputs}
    if target == "generic":
        actions = model(**feed)["discrete_actions"]
    elif target == "unity":
        actions = model(**{k: v.float() for k, v in feed.items()})["deterministic_discrete_actions"]
    else:
        actions = model(**{k: v.float() for k, v in feed.items()})["output"].argmax(-1)
    assert actions.flatten().equal(greedy(trained.policy, states)["action"])


class Recorder(nn.Linear):
    def forward(self, x):
        self.largest = float(x.abs().max())
        return super().forward(x)


@pytest.mark.parametrize("normalize", [None, True])
def test_the_users_modules_get_raw_values_unless_asked_and_rules_and_hooks_always(
    tmp_path, normalize
):
    seen, net, critic = [], Recorder(4, 4), Recorder(4, 1)

    def allow(td):
        seen.append(float(td["observation"].max()))
        return [True] * 4

    code = {"net": net, "critic": critic, "rule": allow, "mask_hook": allow}
    ts.train(Gauges, normalize=normalize, out=tmp_path, **code, **QUICK)
    assert min(value for value in seen if value) > 4000
    assert [module.largest < 10 for module in (net, critic)] == [bool(normalize)] * 2


def test_a_net_that_writes_the_mask_is_a_hook_and_is_not_normalised(tmp_path):
    net = TensorDictModule(lambda x: (x, x > 0), ["observation"], ["logits", "action_mask"])
    with pytest.raises(ts.SetupError, match="hooks see raw observations"):
        ts.train(Gauges, net=net, normalize=True, out=tmp_path)


def test_a_resumed_run_cannot_drop_its_statistics(trained):
    with pytest.raises(ts.RunError, match="trained on normalised observations"):
        ts.train(Gauges, out=trained.out, resume=True, normalize=False)


def vector(*wrappers):
    return gym.make_vec("CartPole-v1", 2, vectorization_mode="sync", wrappers=wrappers)


OUTSIDE = {
    "gymnasium": lambda: gym.wrappers.NormalizeObservation(Gauges()),
    "in a vector env": lambda: vector(gym.wrappers.NormalizeObservation),
    "torchrl": lambda: TransformedEnv(ts.with_mask(Gauges()), VecNormV2(["observation"])),
}


@pytest.mark.parametrize("name", OUTSIDE)
def test_statistics_that_the_run_cannot_hold_are_refused(tmp_path, name):
    with pytest.raises(ts.SetupError, match=r"neither a run folder nor an export.*normalize=True"):
        ts.train(OUTSIDE[name](), frames=8, steps=8, eval_episodes=1, out=tmp_path)


def test_the_statistics_stay_in_float64_when_the_policy_is_cast(tmp_path):
    options = {"frames": 8, "num_envs": 2, "steps": 4, "eval_episodes": 1, "out": tmp_path}
    policy = ts.train("gym/CartPole-v1", **options).policy.float()
    moments = [value for name, value in policy.state_dict().items() if name.endswith("moments")]
    assert [value.dtype for value in moments] == [torch.float64]
