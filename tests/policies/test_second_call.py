"""A model only narrows the mask that it is passed, and nothing is left over for the next state."""

import copy
import pickle
from functools import partial
from inspect import isfunction

import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from hypothesis import given, strategies as st
from tensordict.nn import TensorDictModule, TensorDictSequential
from torch import nn
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.data import LazyTensorStorage, ReplayBuffer
from torchrl.envs import (
    Compose,
    EnvBase,
    ExplorationType,
    GymWrapper,
    InitTracker,
    ParallelEnv,
    SerialEnv,
    TransformedEnv,
    set_exploration_type,
)
from torchrl.modules import GRUModule, ProbabilisticActor
from torchrl.objectives.value import GAE

import torchspecs as ts
from tests.toys import Bandit, Ring, ring_rule

T, F = True, False
COPIES = {
    "clone": lambda td: td.clone(),
    "pickle": lambda td: pickle.loads(pickle.dumps(td)),
    "deepcopy": copy.deepcopy,
    "stacked": lambda td: torch.stack([td, td])[0],
}
POLICIES = {
    "stochastic": ts.MaskedPolicy,
    "q": lambda env, **options: ts.MaskedQPolicy(env, epsilon=1, **options),
}

# A spawned worker takes seconds to import torch.
forked = partial(ParallelEnv, mp_start_method="fork")


def same_twice(td, chosen):
    return torch.arange(3) == chosen[0].unsqueeze(-1) if chosen else [1, 1, 1]


def next_one(td, chosen):
    return torch.arange(3) == (chosen[0].unsqueeze(-1) + 1) % 3 if chosen else [1, 1, 1]


def one_at_random(td):
    """One of the actions that are still allowed."""
    noise = torch.rand(*td.batch_size, 4) * td.get("action_mask", 1)
    return noise == noise.amax(-1, keepdim=True)


def plain(env):
    return GymWrapper(env, categorical_action_encoding=True)


def foreign_actor():
    logits = TensorDictModule(nn.LazyLinear(4), ["observation"], ["logits"])
    keys = {"logits": "logits", "mask": "action_mask"}
    return ProbabilisticActor(logits, keys, distribution_class=ts.MaskedCategorical)


class Echo(Bandit):
    """Always looks the same. Every other state allows only the action that was just taken."""

    def __init__(self):
        super().__init__(spaces.Discrete(4), length=50)
        self.observation_space = spaces.Dict(
            observation=self.observation_space, action_mask=spaces.MultiBinary(4)
        )
        self.mask = torch.ones(4, dtype=torch.int8)

    def _observe(self):
        return {"observation": torch.zeros(2).numpy(), "action_mask": self.mask.numpy()}

    def step(self, action):
        assert self.mask[action], "an illegal action reached the simulator"
        self.mask = ((torch.arange(4) == int(action)) | (not self.mask.all())).to(torch.int8)
        return super().step(action)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("side", ["env", "model"])
def test_a_second_call_draws_a_dependent_action_afresh(side, kind, inference):
    rule = ts.Dependent(same_twice)
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3])), rule if side == "env" else None)
    policy, seen = POLICIES[kind](env, mask_hook=rule if side == "model" else None), set()
    with torch.inference_mode() if inference else torch.no_grad():
        td = env.reset()
        for _ in range(20):
            td = policy(td)
            seen.add(tuple(td["action"].tolist()))
        env.step(td)
    assert seen == {(0, 0), (1, 1), (2, 2)}


def test_another_policy_and_random_actions_are_not_held_to_the_first_draw():
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3])), ts.Dependent(next_one))
    td = ts.MaskedPolicy(env)(env.reset())
    for draw in (ts.MaskedQPolicy(env, epsilon=1), env.rand_action):
        assert {int(draw(td.copy())["action"][0]) for _ in range(30)} == {0, 1, 2}


def rewritten(td):
    td["action_mask"].copy_(td["action_mask"].clone())
    return td


def refilled_by_numpy(td):
    td["action_mask"].numpy()[:3] = [F, T, F]
    td["action_mask"].numpy()[3:] = [F, F, T]
    return td


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("touch", [*COPIES.values(), rewritten, refilled_by_numpy])
def test_the_mask_of_a_draw_stays_once_it_is_copied_or_written(touch, inference):
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3])), ts.Joint(lambda td: torch.eye(3) < 1))
    policy = ts.MaskedPolicy(env)
    with torch.inference_mode(inference):
        for _ in range(10):
            td = touch(policy(env.reset()))
            passed = td["action_mask"].clone()
            assert passed.gather(0, policy(td)["action"] + torch.tensor([0, 3])).all()
            assert not (td["action_mask"] & ~passed).any()


def test_a_dead_end_in_a_copy_of_a_draw_says_how_to_act_again():
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3])), ts.Dependent(next_one))
    policy = ts.MaskedPolicy(env)
    td = policy(env.reset())
    with pytest.raises(ts.NoLegalActionError, match=r"earlier call.*policy\(state.clone\(\)\)"):
        [policy(td.clone()) for _ in range(30)]


@pytest.mark.parametrize("kind", POLICIES)
@pytest.mark.parametrize("rule", [ts.Dependent(same_twice), ts.Joint(lambda td: torch.eye(3) < 1)])
def test_stored_draws_are_refused_until_the_envs_masks_are_put_back(rule, kind):
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3]), length=30), rule)
    policy = POLICIES[kind](env)
    with torch.no_grad():
        steps = env.rollout(30, policy)
    with pytest.raises(ts.SetupError, match=r"steps.pop\('action_mask_history'\)"):
        policy(steps)
    steps["action_mask"] = steps.pop("action_mask_history")[..., 0, :]
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        fresh = env.reset().expand(30).clone().set("observation", steps["observation"])
        assert torch.equal(policy(steps)["action"], policy(fresh)["action"])


HOOKED = {
    "policy's hook": lambda env: ts.MaskedPolicy(env, mask_hook=one_at_random),
    "MaskHook": lambda env: TensorDictSequential(
        ts.MaskHook(env, one_at_random), ts.MaskedPolicy(env)
    ),
    "MaskHook, foreign actor": lambda env: TensorDictSequential(
        ts.MaskHook(env, one_at_random), foreign_actor()
    ),
}


@pytest.mark.parametrize("second", [*HOOKED.values(), *POLICIES.values()])
@pytest.mark.parametrize("first", HOOKED)
def test_a_mask_that_is_written_again_after_a_hook_is_never_widened(first, second):
    env = ts.with_mask(Ring(None))
    first, second = HOOKED[first](env), second(env)
    for _ in range(10):
        td = first(env.reset())
        passed = td["action_mask"].clone()
        td["action_mask"] = passed.clone()
        assert passed[second(td)["action"]]
        assert torch.equal(td["action_mask"], passed)


@pytest.mark.parametrize("build", HOOKED)
def test_a_hooks_mask_does_not_reach_the_next_step_of_an_env_that_has_none(build):
    env = plain(Ring(None))
    batch = env.rollout(40, HOOKED[build](env), break_when_any_done=False)
    assert len(batch["action"][:5].unique()) > 1
    assert len(batch["action"].unique()) == 4


@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_mask_that_a_hooked_policy_would_take_for_the_last_steps_is_refused(steps_before):
    env = plain(Ring(None))
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: [1, 1, 1, 0])
    td = env.reset()
    for _ in range(steps_before):
        td = env.step_mdp(env.step(policy(td)))
    td["action_mask"] = torch.tensor([F, T, F, F])
    with pytest.raises(ts.SetupError, match=r"'action_mask'.*no spec.*ts.MaskHook"):
        policy(td)


def test_so_are_bounds_from_a_module_before_the_policy():
    env = ts.with_mask(Bandit(spaces.Box(-1, 1, (1,))))
    bounds = TensorDictModule(lambda: torch.tensor([[0.5, 1]]), [], ["action_bounds"])
    policy = ts.MaskedPolicy(env, mask_hook=ts.Bounds(lambda td: (-1, 0.9)))
    with pytest.raises(ts.SetupError, match="'action_bounds'"):
        next(iter(Collector(env, TensorDictSequential(bounds, policy), frames_per_batch=4)))


def test_a_mask_that_torchrl_has_zeroed_at_a_reset_says_to_wrap_the_env():
    lengths = [2, 9]
    env = SerialEnv(2, [lambda n=n: plain(Bandit(spaces.Discrete(4), length=n)) for n in lengths])
    with pytest.raises(ts.NoLegalActionError, match=r"zeroes.*ts.with_mask\(env\)"):
        env.rollout(5, ts.MaskedPolicy(env), break_when_any_done=False)


@pytest.mark.parametrize("wrap", [ts.with_mask, plain])
def test_a_second_call_of_the_policy_alone_keeps_what_a_mask_hook_forbade(wrap):
    env = wrap(Ring(None))
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: [1, 1, 1, 0])
    td = ts.MaskHook(env, lambda td: [0, 1, 1, 1])(env.reset())
    assert {int(policy(td)["action"]) for _ in range(30)} == {1, 2}


@pytest.mark.parametrize("warmed_up", [False, True])
@pytest.mark.parametrize("stepping", ["step", "step_and_maybe_reset"])
@pytest.mark.parametrize("build", HOOKED)
@pytest.mark.parametrize(
    "env",
    [
        lambda: ts.with_mask(Echo()),
        lambda: SerialEnv(2, lambda: ts.with_mask(Echo())),
        pytest.param(lambda: forked(2, masked_echo), marks=pytest.mark.slow),
    ],
)
def test_a_new_state_that_looks_like_the_last_one_is_not_widened(env, build, stepping, warmed_up):
    env = env()
    if warmed_up:
        env.rollout(4, break_when_any_done=stepping == "step")
    batch = env.rollout(20, HOOKED[build](env), break_when_any_done=stepping == "step")
    env.close()
    assert torch.equal(batch["action"][..., ::2], batch["action"][..., 1::2])


@pytest.mark.slow
@pytest.mark.parametrize("stops", [True, False])
def test_a_parallel_env_takes_a_hooks_records_beside_a_recurrent_state(stops):
    gru = GRUModule(input_size=2, hidden_size=4, in_key="observation", out_key="logits")
    memory = gru.make_tensordict_primer
    env = forked(2, lambda: TransformedEnv(masked_echo(), Compose(InitTracker(), memory())))
    policy = ts.MaskedPolicy(env, gru, mask_hook=one_at_random)
    with torch.no_grad():
        batch = env.rollout(6, policy, break_when_any_done=stops)
    env.close()
    assert torch.equal(batch["action"][:, ::2], batch["action"][:, 1::2])
    assert torch.equal(batch["recurrent_state"][:, 1:], batch["next", "recurrent_state"][:, :-1])


@pytest.mark.slow
def test_a_parallel_env_keeps_the_records_of_a_groups_hook():
    env = forked(2, lambda: ts.make("pettingzoo/tictactoe"))
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: [1] * 9)
    batch = next(iter(Collector(env, policy, frames_per_batch=24)))
    env.close(raise_if_closed=False)
    assert set(policy.out_keys) <= set(batch.keys(True))
    assert batch["next", "done"].any()


def masked_echo():
    return ts.with_mask(Echo())


@pytest.mark.parametrize("build", HOOKED)
def test_a_tensordict_that_is_refilled_by_hand_is_a_new_state(build):
    env = ts.with_mask(Ring(None))
    policy, td = HOOKED[build](env), env.reset()
    first = int(policy(td)["action"])
    for step in range(1, 20):
        td["observation"] = torch.tensor([float(step)])
        assert policy(td)["action"] == first
    td["action_mask"] = torch.arange(4) == (first + 1) % 4
    assert {int(policy(td)["action"]) for _ in range(20)} == {(first + 1) % 4}


@given(st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1, max_size=4))
@pytest.mark.parametrize("wrap", [ts.with_mask, plain])
@pytest.mark.parametrize("ours", [True, False])
def test_mask_hooks_in_a_row_intersect(wrap, ours, masks):
    env, masks = wrap(Ring(None)), torch.tensor([[T, *mask] for mask in masks])
    hooks = [ts.MaskHook(env, lambda td, mask=mask: mask) for mask in masks]
    actor = ts.MaskedPolicy(env, mask_hook=lambda td: [1] * 4) if ours else foreign_actor()
    batch = env.rollout(3, TensorDictSequential(*hooks, actor))
    assert (batch["action_mask"] == masks.all(0)).all()


@pytest.mark.parametrize("wrap", [ts.with_mask, plain])
def test_a_mask_hook_that_runs_twice_in_a_pass_keeps_the_one_between(wrap):
    env = wrap(Ring(None))
    shared, between = (ts.MaskHook(env, lambda td, m=m: m) for m in ([T, T, T, F], [F, T, T, T]))
    batch = env.rollout(5, TensorDictSequential(shared, between, shared, foreign_actor()))
    assert batch["action_mask"].tolist() == [[F, T, T, F]] * 5


def test_a_modules_declared_outputs_hold_all_that_a_second_call_needs():
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3])), ts.Dependent(same_twice))
    policy = ts.MaskedPolicy(env)
    td = policy(env.reset()).select(*policy.in_keys, *policy.out_keys)
    assert {int(policy(td.copy())["action"][0]) for _ in range(30)} == {0, 1, 2}
    env = plain(Ring(None))
    first, second = (ts.MaskHook(env, lambda td, m=m: m) for m in ([T, T, F, F], [F, T, T, T]))
    td = TensorDictSequential(first, selected_out_keys=first.out_keys)(env.reset())
    assert second(td)["action_mask"].tolist() == [F, T, F, F]


@pytest.mark.parametrize("warmed_up", [False, True])
def test_a_recurrent_state_under_next_does_not_make_a_new_state_look_acted_on(warmed_up):
    env = plain(Ring(None))
    if warmed_up:  # TorchRL then carries only the declared keys of "next" into the new state.
        env.rollout(3)
    td = env.reset()
    for mask in [[T, T, F, F], [F, F, T, T]] * 2:
        td["next", "memory"] = torch.zeros(1)
        td = foreign_actor()(ts.MaskHook(env, lambda td, mask=mask: mask)(td))
        assert td["action_mask"].tolist() == mask
        td = env.step_mdp(env.step(td))


def test_a_copy_of_a_mask_hook_is_another_hook_and_leaves_the_same_data():
    class Only(nn.Module):
        allowed = (1, 1, 0, 0)

        def forward(self, td):
            return self.allowed

    env = ts.with_mask(Ring(None))
    first = ts.MaskHook(env, Only())
    second = copy.deepcopy(first)
    next(m for m in second.modules() if isinstance(m, Only)).allowed = (0, 1, 1, 1)
    policy = TensorDictSequential(first, second, ts.MaskedPolicy(env))
    td = policy(env.reset())
    assert td["action_mask"].tolist() == [F, T, F, F]
    assert (td == copy.deepcopy(policy)(env.reset())).all()


def test_two_mask_hooks_on_a_plain_env_intersect_and_start_afresh_at_each_step():
    env = plain(Ring(None))
    first, second = (ts.MaskHook(env, lambda td, m=m: m) for m in ([T, T, F, F], [F, T, T, T]))
    assert second(first(env.reset()))["action_mask"].tolist() == [F, T, F, F]
    policy = TensorDictSequential(ts.MaskHook(env, ring_rule), second, foreign_actor())
    batch = next(iter(Collector(env, policy, frames_per_batch=12)))
    assert torch.equal(batch["action_mask"], ring_rule(batch) & torch.tensor([F, T, T, T]))
    td = env.step_mdp(env.step(foreign_actor()(first(env.reset()))))
    assert second(td)["action_mask"].tolist() == [F, T, T, T]


@pytest.mark.parametrize("wrap", [ts.with_mask, plain])
def test_a_joint_mask_from_the_last_step_does_not_reach_the_next(wrap):
    def by_sign(td):
        return torch.eye(2, dtype=torch.bool) ^ (td["observation"][0] > 0)

    def first_is_one(td):
        return [0, 1, 1, 1]

    env = wrap(Bandit(spaces.MultiDiscrete([2, 2]), length=30))
    hooks = [ts.MaskHook(env, first_is_one), ts.MaskHook(env, ts.Joint(by_sign))]
    batch = env.rollout(30, TensorDictSequential(*hooks, ts.MaskedPolicy(env)))
    assert (batch["action"][:, 0] == 1).all()
    assert torch.equal(batch["action"][:, 1] == 0, batch["observation"][:, 0] > 0)


@pytest.mark.parametrize("wrap", [ts.with_mask, plain])
def test_a_draw_under_a_mask_hooks_joint_mask_is_replayed_and_undone(wrap):
    env = wrap(Bandit(spaces.MultiDiscrete([3, 3])))
    policy = ts.MaskedPolicy(env)
    td = policy(ts.MaskHook(env, ts.Joint(lambda td: torch.eye(3)))(env.reset()))
    again = {tuple(policy(td.copy())["action"].tolist()) for _ in range(30)}
    replayed = set(map(tuple, policy.get_dist(td.exclude("next")).sample((30,)).tolist()))
    assert again == replayed == {(0, 0), (1, 1), (2, 2)}


def test_a_stored_history_with_a_stage_for_mask_hooks_is_replayed_alike():
    env = ts.with_mask(Bandit(spaces.MultiDiscrete([3, 3]), length=30), ts.Dependent(next_one))
    policy = ts.MaskedPolicy(env)
    batch = env.rollout(8, policy)
    expected = policy.get_dist(batch).entropy()
    batch["action_mask_history"] = batch["action_mask_history"][:, [0, 0, 1, 2]]
    dist = policy.get_dist(batch)
    torch.testing.assert_close(dist.log_prob(batch["action"]), batch["action_log_prob"])
    torch.testing.assert_close(dist.entropy(), expected)


def test_a_second_call_stays_within_the_bounds_of_the_first():
    def narrow_at_random(td):
        return -torch.rand(1), torch.rand(1)

    env = ts.with_mask(Bandit(spaces.Box(-1, 1, (1,))), ts.Bounds(lambda td: (-1, 1)))
    policy, td = ts.MaskedPolicy(env, mask_hook=ts.Bounds(narrow_at_random)), env.reset()
    low, high = torch.stack([policy(td)["action_bounds"][0] for _ in range(30)]).T
    assert (low.diff() >= 0).all()
    assert (high.diff() <= 0).all()


@pytest.mark.slow
def test_a_mask_hook_asks_to_wrap_a_parallel_env_that_has_no_mask():
    env = forked(2, lambda: plain(Ring(None)))
    with pytest.raises(ts.SetupError, match=r"ts.with_mask\(env\)"):
        ts.MaskHook(env, ring_rule)
    env = ts.with_mask(env)
    policy = TensorDictSequential(ts.MaskHook(env, ring_rule), ts.MaskedPolicy(env))
    batch = env.rollout(6, policy, break_when_any_done=False)
    env.close()
    assert torch.equal(batch["action_mask"], ring_rule(batch))


@pytest.mark.slow
def test_hooks_work_in_worker_processes_and_their_batches_fit_a_replay_buffer():
    env = masked_echo()
    policy = HOOKED["MaskHook"](env)
    collector = MultiSyncCollector([masked_echo], policy, frames_per_batch=20)
    try:
        batch = next(iter(collector)).reshape(-1)
    finally:
        collector.shutdown()
    assert torch.equal(batch["action"][::2], batch["action"][1::2])
    buffer = ReplayBuffer(storage=LazyTensorStorage(20))
    buffer.extend(batch)
    assert policy(buffer[0].clone())["action"] == batch["action"][0]


def test_a_mask_hook_runs_in_a_value_network_and_as_an_env_transform():
    env = ts.with_mask(SyncVectorEnv([lambda: Ring(None)] * 2))
    hook = ts.MaskHook(env, ring_rule)
    batch = env.append_transform(hook).rollout(7, ts.MaskedPolicy(env), break_when_any_done=False)
    assert torch.equal(batch["action_mask"], ring_rule(batch))
    value = TensorDictModule(nn.Linear(1, 1), ["observation"], ["state_value"])
    critic = TensorDictSequential(ts.MaskHook(env, lambda td: [1] * 4), value)
    estimator = GAE(gamma=0.9, lmbda=0.9, value_network=critic, deactivate_vmap=True)
    assert estimator(batch)["advantage"].isfinite().all()


def test_no_class_of_torchrls_is_patched():
    env = ts.with_mask(Ring())
    policy = TensorDictSequential(
        ts.MaskHook(env, ring_rule), ts.MaskedPolicy(env, recurrent="gru")
    )
    env.rollout(3, policy)
    for kind in (EnvBase, ParallelEnv, Collector):
        files = [item.__code__.co_filename for item in vars(kind).values() if isfunction(item)]
        assert not [name for name in files if name.startswith(ts.__path__[0])]
