"""`collect` gives the batches that TorchRL's own loop gives."""

import pytest
import torch
from gymnasium import spaces
from hypothesis import given, settings, strategies as st
from tensordict import NonTensorData
from torch import nn
from torchrl.data import Categorical, Composite, Unbounded
from torchrl.envs import (
    EnvBase,
    ExplorationType,
    GymWrapper,
    PendulumEnv,
    RewardSum,
    SerialEnv,
    StepCounter,
    TransformedEnv,
    set_exploration_type,
)

import torchspecs as ts
from tests.toys import Ring, ring_rule
from tests.training.set_ups import SET_UPS, bandits, built, rings, three
from torchspecs.envs.base import Layer, Layered
from torchspecs.envs.collect import collect
from torchspecs.spec.groups import groups_of
from torchspecs.spec.tensordicts import as_tensordict
from torchspecs.torchrl.envs.adapter_env import AdapterEnv
from torchspecs.torchrl.envs.engine import env_of
from torchspecs.torchrl.policies.base import act_of


class started:
    """An env that has been reset. Each batch goes on where the last one ended."""

    def __init__(self, env, **options):
        self.env = env_of(env, **options)
        self.state = self.env.reset()

    def collect(self, policy, steps):
        batch, self.state = collect(self.env, act_of(policy), steps, self.state)
        return as_tensordict(batch)


def is_history(key):
    return "".join(key).endswith(("_history", "_stamp"))


@pytest.mark.parametrize("name", SET_UPS)
@settings(max_examples=2)
@given(count=st.integers(1, 4), first=st.integers(1, 8), seed=st.integers(0, 99))
def test_greedy_batches_equal_torchrls(name, count, first, seed):
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        env, policy = built(name, count, seed)
        rollouts = started(env)
        found = torch.cat([rollouts.collect(policy, steps) for steps in (first, 12 - first)], 1)
        env, policy = built(name, count, seed)
        direct = env.rollout(12, policy, break_when_any_done=False).reshape(-1, 12)
        env, policy = built(name, count, seed)
        # The outer env keeps TorchRL's own step, and the hook the policy's ordinary route.
        for module in policy.modules():
            module.register_forward_hook(lambda *arguments: None)
        plain = TransformedEnv(env, auto_unwrap=False)
        expected = plain.rollout(12, policy, break_when_any_done=False).reshape(-1, 12)
    keys = {key for key in expected.keys(True, True) if not is_history(key)}
    for batch in (found, direct):
        assert {key for key in batch.keys(True, True) if not is_history(key)} == keys
        torch.testing.assert_close({k: batch[k] for k in keys}, {k: expected[k] for k in keys})


@pytest.mark.parametrize("name", SET_UPS)
def test_a_sampled_action_has_the_log_probability_that_the_loss_gives_it(name):
    env, policy = built(name, 3, 0)
    batch = started(env).collect(policy, 12)
    for group in groups_of(env).values():
        action = batch.get(group.key("action"))
        expected = policy.get_dist(batch, group.name).log_prob(action)
        assert expected.isfinite().all()
        torch.testing.assert_close(batch[group.log_prob_key], expected)


@pytest.mark.parametrize("kind", [ts.GridNet, ts.CandidateNet])
def test_a_shaped_net_that_skips_the_waiting_players_scores_the_mover_alike(kind):
    env = ts.make("openspiel/connect_four", num_envs=3, seed=0)
    policy = ts.MaskedPolicy(env, kind(env, hidden=(8,)))
    for parameter in policy.parameters():
        nn.init.normal_(parameter, std=0.3)
    batch = started(env).collect(policy, 30)
    moves, expected = (
        batch["player", "active"],
        policy.get_dist(batch).log_prob(batch["player", "action"]),
    )
    torch.testing.assert_close(batch["player", "action_log_prob"][moves], expected[moves])


@pytest.mark.parametrize("actions", [5, 3000], ids=["few logits", "many logits"])
def test_actions_are_drawn_with_the_policys_probabilities(actions):
    env = ts.with_mask(bandits(8, spaces.Discrete(actions)), lambda td: torch.arange(actions) < 4)
    net = nn.Linear(2, actions)
    net.weight.data.zero_(), net.bias.data[:4].copy_(torch.tensor([0.5, 0.3, 0.15, 0.05]).log())
    drawn = started(env).collect(ts.MaskedPolicy(env, net), 500)["action"]
    shares = drawn.flatten().bincount() / drawn.numel()
    assert shares.tolist() == pytest.approx([0.5, 0.3, 0.15, 0.05], abs=0.025)


@pytest.mark.parametrize("action", [2, 4, -3, 0.5])
def test_an_illegal_action_never_reaches_the_simulator(action):
    def careless(td):
        td["action_mask"].fill_(True)
        return td.set("action", torch.tensor([1, action]))

    with pytest.raises(ts.IllegalActionError, match=r"env 1 took action .*allowed: 0, 1"):
        started(ts.with_mask(rings(2))).collect(careless, 1)


@pytest.mark.parametrize("role", ["rule", "hook"])
def test_an_agent_with_nothing_allowed_is_named(role):
    def stuck(td):
        return ring_rule(td) & (td["observation"] < 2)

    env = ts.with_mask(rings(2), stuck if role == "rule" else None)
    policy = ts.MaskedPolicy(env, mask_hook=stuck if role == "hook" else None)
    with pytest.raises(ts.NoLegalActionError, match="env 1 has no allowed action"):
        started(env).collect(policy, 3)


def test_a_nan_logit_is_named():
    env, net = ts.with_mask(rings(2)), nn.Linear(1, 4)
    net.bias.data[1] = torch.nan
    with pytest.raises(ts.SetupError, match="logit of allowed action 1"):
        started(env).collect(ts.MaskedPolicy(env, net), 1)


def test_a_random_rule_is_not_asked_again_for_the_envs_that_go_on():
    env = three(3, lambda td: torch.rand(3, 3).argsort(-1) < 2)
    batch = started(env).collect(ts.MaskedPolicy(env), 30)
    goes_on = ~batch["next", "done"][:, :-1, 0]
    assert batch["action_mask"][:, 1:][goes_on].equal(batch["next", "action_mask"][:, :-1][goes_on])


def test_the_env_goes_on_from_the_last_state_of_a_batch():
    env = ts.with_mask(Ring(length=9))
    td = env.reset()
    started(env).collect(ts.MaskedPolicy(env), 2)
    with pytest.raises(ts.IllegalActionError, match="allowed: 2, 3"):
        env.step(td.set("action", torch.tensor(0)))


class Doubled(AdapterEnv):
    def _step(self, tensordict):
        following = super()._step(tensordict)
        return following.set("reward", 2 * following["reward"])


def counted(env, steps=3):
    return TransformedEnv(env, StepCounter(steps), auto_unwrap=False).append_transform(RewardSum())


NOT_OURS = {
    "TorchRL's wrapper": lambda: ts.with_mask(GymWrapper(Ring(), categorical_action_encoding=True)),
    "transforms above": lambda: counted(ts.with_mask(rings(3))),
    "transforms below": lambda: ts.with_mask(counted(ts.with_mask(Ring()))),
    "a subclass": lambda: ts.with_mask(Doubled(rings(2))),
    "a state spec": lambda: counted(ts.with_mask(PendulumEnv())),
    "two axes": lambda: SerialEnv(2, lambda: counted(ts.with_mask(rings(2)), 2)),
}


@pytest.mark.parametrize("shows_endings", [False, True])
@pytest.mark.parametrize("name", NOT_OURS)
def test_an_env_with_parts_that_are_not_ours_gives_torchrls_batches(name, shows_endings):
    envs = [NOT_OURS[name]() for _ in range(2)]
    policy = ts.MaskedPolicy(envs[0])
    with set_exploration_type(ExplorationType.DETERMINISTIC), torch.no_grad():
        envs[0].set_seed(0)
        found = started(envs[0], shows_endings=shows_endings).collect(policy, 9)
        envs[1].set_seed(0)
        expected = envs[1].rollout(9, policy, break_when_any_done=False).reshape(-1, 9)
    keys = [key for key in expected.keys(True, True) if not is_history(key)]
    torch.testing.assert_close({k: found[k] for k in keys}, {k: expected[k] for k in keys})


@pytest.mark.parametrize("steps", [128, 129, 300])
def test_a_long_batch_holds_each_step_in_order_with_its_text(steps):
    def act(state):
        state["action"] = state["action_mask"].byte().argmax(-1)
        state["time"] = torch.full((2,), next(times))
        state["text"] = NonTensorData(f"step {state['time'][0]}", batch_size=[2])
        return state

    times = iter(range(steps))
    batch, _ = collect(env_of(ts.with_mask(rings(2))), act, steps)
    assert batch.batch_size == (2, steps)
    assert batch["time"].tolist() == [list(range(steps))] * 2
    assert batch["text"].tolist() == [[f"step {time}" for time in range(steps)]] * 2


def test_a_figure_that_one_step_of_a_long_batch_gives_is_nan_in_the_others():
    class Reporting(Layer):
        times = iter(range(200))

        def after_step(self, state, which):
            if next(self.times) == 150:
                state["info", "score"] = torch.ones(2, 1)
            return state

    env = ts.with_mask(rings(2))
    batch, _ = collect(Layered(env_of(env), Reporting()), act_of(ts.MaskedPolicy(env)), 200)
    scores = batch["next", "info", "score"]
    assert scores.shape == (2, 200, 1)
    assert (~scores.isnan()).nonzero().tolist() == [[0, 150, 0], [1, 150, 0]]


def test_some_envs_that_are_not_ours_are_reset_before_they_are_done():
    env = env_of(counted(ts.with_mask(rings(2))))
    collect(env, act_of(ts.MaskedPolicy(ts.with_mask(rings(2)))), 1)
    assert env.reset(torch.tensor([True, False]))["step_count"].tolist() == [[0], [1]]


@pytest.mark.parametrize("wrapped", [lambda env: env, counted], ids=["alone", "under transforms"])
@pytest.mark.parametrize("count", [1, 3])
def test_what_is_written_under_next_is_carried_to_the_end_of_the_episode(count, wrapped):
    def act(state):
        state["action"] = state["action_mask"].byte().argmax(-1)
        state["next", "age"] = state.setdefault("age", torch.zeros(count)) + 1
        return state

    batch, _ = collect(env_of(wrapped(ts.with_mask(rings(count)))), act, 12)
    ended = batch["next", "done"][:, :-1, 0]
    assert ended.any()
    assert batch["age"][:, 1:].equal(torch.where(ended, 0, batch["age"][:, :-1] + 1))


def test_a_subclass_of_the_policy_keeps_its_own_forward():
    class Lowest(ts.MaskedPolicy):
        def forward(self, td):
            return super().forward(td).set("action", td["action_mask"].int().argmax(-1))

    env = ts.with_mask(Ring(length=9))
    assert started(env).collect(Lowest(env), 8)["action"].tolist() == [[0, 1, 2, 0] * 2]


@pytest.mark.parametrize("wrapped", [lambda env: env, counted], ids=["alone", "under transforms"])
def test_a_done_flag_that_is_set_in_place_reaches_no_other_step(wrapped):
    env = wrapped(ts.with_mask(Ring(length=9)))
    first = env.rand_step(env.reset())
    second = env.rand_step(env.step_mdp(first).clone())
    first["next", "terminated"].fill_(True)
    assert not first["next", "truncated"].any()
    assert not second["next", "terminated"].any()


class TwoClocks(EnvBase):
    """Two groups whose episodes last 2 and 3 steps. There is no done flag at the root."""

    LENGTHS = (("short", 2), ("long", 3))

    def __init__(self):
        super().__init__()
        self.times = {"short": 0, "long": 0}
        flag = Categorical(2, (1,), dtype=torch.bool)
        self.observation_spec = Composite({(name, "time"): Unbounded((1,)) for name in self.times})
        self.full_action_spec = Composite({(name, "action"): Categorical(2) for name in self.times})
        self.full_reward_spec = Composite(
            {(name, "reward"): Unbounded((1,)) for name in self.times}
        )
        self.full_done_spec = Composite({(name, "done"): flag.clone() for name in self.times})

    def _shown(self):
        td = self.full_done_spec.zero()
        for name, length in self.LENGTHS:
            td[name, "time"] = torch.tensor([float(self.times[name])])
            td[name, "done"] = td[name, "terminated"] = torch.tensor([self.times[name] == length])
        return td

    def _reset(self, td):
        for name in self.times:
            if td is None or td.get((name, "_reset"), False):
                self.times[name] = 0
        return self._shown()

    def _step(self, td):
        self.times = {name: time + 1 for name, time in self.times.items()}
        return self._shown().update(self.full_reward_spec.zero())

    def _set_seed(self, seed):
        pass


def test_groups_with_their_own_done_flags_are_reset_one_by_one():
    def act(state):
        for name, _ in TwoClocks.LENGTHS:
            state[name, "action"] = torch.tensor(0)
            state["next", name, "age"] = state.setdefault((name, "age"), torch.zeros(1)) + 1
        return state

    batch, _ = collect(env_of(TwoClocks()), act, 7)
    for name, length in TwoClocks.LENGTHS:
        expected = [step % length for step in range(7)]
        assert batch[name, "time"].flatten().tolist() == expected
        assert batch[name, "age"].flatten().tolist() == expected


def test_vmas_shows_the_envs_that_go_on_what_they_saw_last():
    pytest.importorskip("vmas")
    env = env_of(ts.make("vmas/simple_spread", num_envs=2, seed=0))
    before = env.reset()["agents", "observation"]
    env.env.simulator.agents[0].state.pos += 1  # As if its sensors were noisy.
    after = env.reset(torch.tensor([True, False]))["agents", "observation"]
    assert after[1].equal(before[1])
    assert not after[0].equal(before[0])


class Irregular(EnvBase):
    """Episodes of 3 steps. `extras(steps so far, done, td)` gives a step's other entries."""

    def __init__(self, extras, **declared):
        super().__init__()
        self.extras = extras
        self.steps = 0
        self.observation_spec = Composite(observation=Unbounded((1,)), **declared)
        self.action_spec = Categorical(2)
        self.reward_spec = Unbounded((1,))

    def _reset(self, td):
        return self.full_done_spec.zero().set("observation", torch.zeros(1))

    def _step(self, td):
        self.steps += 1
        done = torch.tensor([self.steps % 3 == 0])
        following = self._reset(None).update({"done": done, "terminated": done})
        return following.set("reward", torch.ones(1)).update(self.extras(self.steps, done, td))

    def _set_seed(self, seed):
        pass


def take_the_first(td):
    return td.set("action", torch.tensor(0))


def test_an_entry_that_no_reset_gives_is_carried_into_the_next_step():
    def extras(steps, done, td):
        return {"streak": td.get("streak", torch.zeros(1)) + 1}

    env = ts.with_mask(Irregular(extras, streak=Unbounded((1,))))
    batch, _ = collect(env_of(env), act_of(take_the_first), 3)
    assert batch["next", "streak"].flatten().tolist() == [1, 2, 3]


def test_an_entry_whose_shape_changes_is_not_stored():
    # The sizes 2, 3 and 1 would fill three steps of size 2.
    env = Irregular(lambda steps, done, td: {"items": torch.zeros(steps % 3 + 1)})
    batch, _ = collect(env_of(env), act_of(take_the_first), 3)
    assert ("next", "items") not in batch
    assert ("next", "observation") in batch


def test_a_figure_that_only_last_steps_give_covers_every_episode(tmp_path):
    def extras(steps, done, td):
        return {"info": {"is_late": torch.tensor([steps > 30])}} if done else {}

    result = ts.evaluate(take_the_first, Irregular(extras), episodes=40)
    assert result.figures == {"is_late": 0.75}
    rows = []
    options = {"frames": 60, "steps": 60, "epochs": 1, "eval_episodes": 1}
    ts.train(Irregular(extras), out=tmp_path, callback=rows.append, **options)
    assert rows[0].figures["is_late"] == 0.5


@pytest.mark.parametrize("key", ["reward", "undeclared"])
@pytest.mark.parametrize("is_state", [False, True])
def test_an_env_gets_back_what_torchrl_would_hand_it(key, is_state):
    def built():
        env = Irregular(lambda steps, done, td: {key: td.get(key, torch.zeros(1)) + 1})
        env.state_spec = Composite({key: Unbounded((1,))} if is_state else {})
        return env

    batch, _ = collect(env_of(built()), act_of(take_the_first), 3)
    assert batch["next", key][0].equal(built().rollout(3, take_the_first)["next", key])
