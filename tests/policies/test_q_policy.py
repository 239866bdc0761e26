import copy
import pickle

import pytest
import torch
from gymnasium import spaces
from hypothesis import given, strategies as st
from tensordict import TensorDict
from torchrl.collectors import Collector
from torchrl.envs import ExplorationType, set_exploration_type

import torchspecs as ts
from tests.losses.games import Constant, Market, play
from tests.toys import Bandit


def states(count):
    return TensorDict(observation=torch.zeros(count, 2), batch_size=[count])


def policy_on(space, values, hook, epsilon, **options):
    policy = ts.MaskedQPolicy(
        ts.with_mask(Bandit(space)), Constant(values), mask_hook=hook, **options
    )
    policy.epsilon = epsilon

    def act(count):
        mask = torch.ones(count, len(values), dtype=torch.bool)
        return policy(states(count).set("action_mask", mask))

    return act


@pytest.mark.parametrize("epsilon", [0, 0.3, 1])
def test_exploration_is_uniform_over_the_allowed_actions(epsilon):
    act = policy_on(spaces.Discrete(4), [1, 9, 3, 2], lambda td: [1, 0, 1, 1], epsilon)
    shares = act(20_000)["action"].bincount(minlength=4) / 20_000
    assert shares[1] == 0
    third = epsilon / 3
    assert shares.tolist() == pytest.approx([third, 0, third + 1 - epsilon, third], abs=0.015)


def test_a_deterministic_exploration_type_is_greedy():
    act = policy_on(spaces.Discrete(4), [1, 9, 3, 2], lambda td: [1, 0, 1, 1], 1)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        td = act(50)
    assert (td["action"] == 2).all()
    assert (td["chosen_action_value"] == 3).all()
    assert td["action_mask"][0].tolist() == [True, False, True, True]


@given(
    st.lists(st.floats(width=32), min_size=4, max_size=4),
    st.lists(st.booleans(), min_size=4, max_size=4).filter(any),
)
def test_no_value_leads_to_a_forbidden_action(values, mask):
    act = policy_on(spaces.Discrete(4), values, lambda td: mask, 0, validate_args=False)
    assert mask[act(1)["action"]]


def test_allowed_values_of_minus_infinity_still_win():
    act = policy_on(spaces.Discrete(3), [0, -torch.inf, -torch.inf], lambda td: [0, 1, 1], 0)
    assert act(1)["action"] == 1


def test_a_joint_mask_gives_the_best_combination_and_uniform_exploration():
    hook = ts.Joint(lambda td: [[1, 1, 1], [1, 0, 0]])
    space, values = spaces.MultiDiscrete([2, 3]), [0, 1, 0, 5, 2]
    assert policy_on(space, values, hook, 0)(1)["action"].tolist() == [[0, 1]]
    drawn = policy_on(space, values, hook, 1)(20_000)["action"] @ torch.tensor([3, 1])
    assert (drawn.bincount() / 20_000).tolist() == pytest.approx([0.25] * 4, abs=0.015)


def test_a_dependent_rule_is_obeyed_while_exploring():
    def differ(td, chosen):
        return torch.arange(3) != (chosen[0][..., None] if chosen else -1)

    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3]), length=9), ts.Dependent(differ))
    actions = play(env, ts.MaskedQPolicy(env, epsilon=1), 60)["action"]
    assert len(actions.unique(dim=0)) == 6
    assert (actions[:, 0] != actions[:, 1]).all()


def test_tied_values_give_one_one_hot_action():
    env = ts.with_mask(Market(2, one_hot=True))
    batch = play(env, ts.MaskedQPolicy(env, Constant([1] * 8), epsilon=0))
    assert (batch["agents", "action"].sum(-1) == 1).all()


def test_a_running_collector_follows_epsilon():
    env = ts.with_mask(Market())
    policy = ts.MaskedQPolicy(env, Constant(list(range(8))), epsilon=1)
    greedy = []
    for batch in Collector(env, policy, frames_per_batch=64, total_frames=128):
        greedy.append(
            bool((batch["action"] == (batch["action_mask"] * torch.arange(8)).argmax(-1)).all())
        )
        policy.epsilon = 0
    assert greedy == [False, True]


def test_copies_keep_their_own_epsilon():
    policy = ts.MaskedQPolicy(Market(), epsilon=0.3)
    copies = copy.deepcopy(policy), pickle.loads(pickle.dumps(policy))
    policy.epsilon = 1
    assert [twin.epsilon for twin in copies] == [0.3, 0.3]


@pytest.mark.parametrize("epsilon", [-0.1, 10, float("nan"), "0.1", None])
def test_an_epsilon_that_is_no_probability_is_refused(epsilon):
    with pytest.raises(ts.SetupError, match="from 0 to 1"):
        ts.MaskedQPolicy(Market(), epsilon=epsilon)


def test_continuous_actions_are_refused():
    with pytest.raises(ts.SpecError, match=r"Use ts\.MaskedPolicy"):
        ts.MaskedQPolicy(ts.with_mask(Bandit(spaces.Box(-1, 1, (2,)))))


@pytest.mark.parametrize("epsilon", [0, 1])
def test_many_branches_each_take_their_best_or_any_allowed_action(epsilon):
    branches = [6, 4, 1, 7, 49] * 8
    values = torch.tensor([-torch.inf, -1, 0, 2, 3e38])[torch.randint(5, (sum(branches),))]
    masks = [(torch.rand(n) < 0.4).index_fill(0, torch.randint(n, (1,)), True) for n in branches]
    act = policy_on(spaces.MultiDiscrete(branches), values.tolist(), lambda td: masks, epsilon)
    columns = zip(act(500)["action"].T, values.split(branches), masks, strict=True)
    for taken, own, mask in columns:
        allowed = mask.nonzero()[:, 0].tolist()
        best = max(allowed, key=own.tolist().__getitem__)  # The first of equals.
        assert taken.unique().tolist() == (allowed if epsilon else [best])
