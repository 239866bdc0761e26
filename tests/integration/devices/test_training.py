"""`train(device=...)`: what it learns, and how often the host waits for it."""

import csv
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torchrl.envs import OpenSpielEnv

import torchspecs as ts
from tests.guarantees.test_waits import Dying, Waiting
from tests.networks.shaped_envs import Noise, NoisyTeam, box, flags
from tests.toys import Bandit, Ring, ring_rule
from torchspecs.envs.collect import collect
from torchspecs.networks.shaped.base import weigh_orders
from torchspecs.tasks.registry import as_task
from torchspecs.training.collection import Collection
from torchspecs.training.loop import Training
from torchspecs.training.rewards import check_rewards

TEAM = partial(NoisyTeam, {"unit_0": (box(3), 4), "unit_1": (box(3), 4)})
NAVIGATION = {"env_kwargs": {"n_agents": 2, "max_steps": 4}}
WITH_TEXT = partial(OpenSpielEnv, "tic_tac_toe", return_state=True)
RUNS = {
    "ppo": (Ring, {}),
    "dqn": (Ring, {"algorithm": "dqn"}),
    "sac": (Ring, {"algorithm": "sac"}),
    "mappo": (TEAM, {"central_critic": True, "share_params": False}),
    "iql": (TEAM, {"algorithm": "iql"}),
    "vdn": (TEAM, {"algorithm": "vdn"}),
    "qmix": (TEAM, {"algorithm": "qmix"}),
    "target_kl": (Ring, {"target_kl": 1e-9}),
    "continuous": (partial(Bandit, spaces.Box(-1, 1, (1,))), {"steps": 2, "frames": 8}),
    "ppo memory": (Ring, {"recurrent": "gru"}),
    "dqn memory": (Ring, {"algorithm": "dqn", "recurrent": "lstm"}),
    "ppo turns": ("pettingzoo/tictactoe", {"network": "mlp"}),
    "dqn turns": ("pettingzoo/tictactoe", {"network": "mlp", "algorithm": "dqn"}),
    "text": (WITH_TEXT, {"network": "mlp"}),
    "long waits": (partial(Waiting, 6, 1, envs=(2,)), {}),
    "ppo deaths": (partial(Dying, 3, 1, envs=(2,)), {}),
    "iql deaths": (partial(Dying, 3, 1, envs=(2,)), {"algorithm": "iql"}),
    "grid": (partial(Noise, flags(3, 3, 2), 9), {"network": "grid"}),
    "candidates": (partial(Noise, box(4, 3), 5), {"network": "candidates"}),
    "dependent": ("demo/skirmish", {"network": "mlp", "steps": 2, "frames": 8}),
    "joint": (
        "vmas/navigation",
        {"env_kwargs": {**NAVIGATION["env_kwargs"], "multidiscrete_actions": True}},
    ),
}


def column(result, name):
    with open(result.out / "metrics.csv") as file:
        return [float(row[name]) for row in csv.DictReader(file)]


def on_the_cpu(module):
    return {name: value.cpu() for name, value in module.state_dict().items()}


@pytest.mark.parametrize("name", RUNS)
def test_an_update_waits_for_the_host_once(name, train, device, events):
    task, options = RUNS[name]
    result = train(task, **options)
    assert {weight.device for weight in result.policy.parameters()} == {device}
    assert result.illegal_actions == 0
    learning = events.within(Training._learn).outside(Collection.collect)
    # The first looks at a run's first batch, and the second at the masks of extra actions.
    updating = learning.outside(check_rewards).outside(weigh_orders)
    assert updating.kinds()["wait"] == len(column(result, "frames")) == 2


def one_way(td):
    """It leaves no choice, so that the steps are the same on every device."""
    position = td["observation"].long()
    return torch.arange(4, device=position.device) == position % 4


@pytest.mark.parametrize(
    "options",
    [{}, {"recurrent": "lstm"}, {"algorithm": "dqn"}, {"algorithm": "sac"}],
    ids=str,
)
def test_an_update_gives_the_values_that_the_cpu_gives(options, train, tmp_path):
    # Each batch as one minibatch, or one frame over and over, so that no draw matters.
    task = partial(Ring, length=1 if "algorithm" in options else 5, terminates=True)
    options = {"frames": 48, "minibatch": 16, "epochs": 2, "lr": 0.03, "rule": one_way, **options}
    there = train(task, **options).policy
    here = train(task, **options, device="cpu", out=tmp_path / "cpu").policy
    untrained = train(task, **options | {"lr": 1e-9}, device="cpu", out=tmp_path / "start").policy
    values = [
        policy.value([0.0], [1, 0, 0, 0], memory=policy.memory())
        for policy in (there, here, untrained)
    ]
    assert values[0] == pytest.approx(values[1], rel=1e-3)
    assert values[0] != pytest.approx(values[2], rel=1e-1)


@pytest.mark.usefixtures("stand_in")
def test_target_kl_leaves_the_weights_and_figures_of_the_step_that_it_stops_at(train, tmp_path):
    options = {"frames": 16, "minibatch": 16, "lr": 0.03}
    free = train(Ring, **options, epochs=2, target_kl=1e9, out=tmp_path / "free")
    (after_one_step,) = column(free, "kl")
    once = train(Ring, **options, epochs=1, out=tmp_path / "once")
    stopped = train(Ring, **options, epochs=4, target_kl=after_one_step / 2)
    torch.testing.assert_close(on_the_cpu(stopped.policy), on_the_cpu(once.policy))
    assert column(stopped, "kl") == [after_one_step]


class Breaking(nn.Linear):
    """Only its second gradient is NaN."""

    def __init__(self):
        super().__init__(1, 4)
        self.seen = []

    def forward(self, observation):
        scores = super().forward(observation)
        if scores.requires_grad:
            scores.register_hook(self.spoil)
        return scores

    def spoil(self, gradient):
        self.seen.append(self.weight.detach().clone())
        return gradient * torch.nan if len(self.seen) == 2 else gradient


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_gradient_that_is_not_finite_raises_and_no_step_follows_it(algorithm, train):
    net = Breaking()
    with pytest.raises(ts.SetupError, match="gradient is not finite"):
        train(Ring, algorithm=algorithm, net=net, epochs=2)
    first, second, *later = net.seen
    assert later
    assert not first.equal(second)
    assert net.weight.equal(second)


def test_a_cpu_simulator_and_its_rule_stay_there_and_a_hook_is_with_the_net(train, device):
    seen = {"rule": set(), "hook": set()}

    def note(role, td):
        seen[role].add(td["observation"].device.type)
        return ring_rule(td)

    train(Ring, rule=partial(note, "rule"), mask_hook=partial(note, "hook"))
    assert seen == {"rule": {"cpu"}, "hook": {device.type}}


@pytest.mark.usefixtures("stand_in")
@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_step_of_a_cpu_simulator_makes_one_transfer_each_way(algorithm, train, events):
    train(Ring, algorithm=algorithm)
    steps = 16
    # It waits for the actions, and to check the mask and the net's output.
    expected = {"upload": steps, "download": steps, "wait": 3 * steps}
    assert events.within(Collection.collect).kinds() == expected


def test_a_step_of_vmas_makes_no_transfer_of_ours(train, events):
    train("vmas/navigation", env_kwargs={"n_agents": 2, "max_steps": 9}, frames=16)
    steps = 8
    # The env's mask, the policy's mask, the net's output, the action, and whether an env is done.
    assert events.within(Collection.collect).within(collect).ours().kinds() == {"wait": 5 * steps}
    assert events.within(Collection.collect).outside(collect).kinds()["wait"] == 1


@pytest.mark.parametrize(
    ("name", "arguments"), [("football", {}), ("sampling", {"n_agents": 1, "grid_spacing": 0.5})]
)
def test_a_vmas_scenario_is_built_on_the_device(name, arguments, device):
    env = ts.make(f"vmas/{name}", num_envs=2, device=device, **arguments)
    assert {value.device for value in env.rollout(2).values(True, True)} == {device}


def test_a_factory_that_takes_a_device_is_given_it(train, device):
    given = set()

    def factory(device="cpu"):
        given.add(device)
        return Ring()

    train(factory)
    assert given == {str(device)}


def test_a_batch_of_torchrl_envs_with_text_resets_in_part(device):
    env = ts.make(as_task(WITH_TEXT)[1], num_envs=3, device=device, seed=0)
    done = env.rollout(10, break_when_any_done=False)["next", "done"]
    assert done.device == device
    assert (done.any(0) & ~done.all(0)).any()


def test_an_env_that_is_passed_stays_where_it_is(device, tmp_path):
    env = ts.make("vmas/navigation", num_envs=2, device=device, **NAVIGATION["env_kwargs"])
    result = ts.train(env, frames=8, steps=4, eval_episodes=2, out=tmp_path)
    assert env.device == device
    assert next(result.policy.parameters()).is_cpu


@pytest.mark.usefixtures("without_float64")
@pytest.mark.parametrize(
    ("task", "options"),
    [
        (partial(Noise, spaces.Box(-1, 1, (2,), float), 3), {}),
        (partial(Noise, box(4, 3), 5), {"algorithm": "dqn", "network": "candidates"}),
        ("vmas/navigation", NAVIGATION | {"frames": 16}),
    ],
    ids=["float64 observations", "candidates", "vmas"],
)
def test_discrete_actions_train_and_evaluate_without_float64(task, options, train, device):
    policy = train(task, **options).policy
    assert next(policy.parameters()).device == device
    assert ts.evaluate(policy, task, episodes=2).episodes == 2


@pytest.mark.usefixtures("without_float64")
def test_continuous_actions_are_refused_without_float64(train):
    with pytest.raises(ts.SetupError, match=r'has no float64\. Use device="cpu"'):
        train("gym/Pendulum-v1")
