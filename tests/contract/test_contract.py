"""What every adapter and every layer promises. A new one needs only a line in `cases.py`."""

import pickle

import pytest
import torch
from torchrl.envs import check_env_specs

import torchspecs as ts
from tests.contract.cases import CASES, COPIES_NEED_A_SEED
from torchspecs.envs.collect import collect
from torchspecs.spec.groups import groups_of
from torchspecs.spec.tensordicts import as_batch, as_tensordict
from torchspecs.torchrl.envs.engine import env_of

STEPS = 6


@pytest.fixture(scope="module", params=CASES)
def case(request):
    return request.param


@pytest.fixture(scope="module")
def env(case):
    """One env for all of a case's tests: each starts it again with a seed."""
    built = CASES[case]()
    yield built
    built.close(raise_if_closed=False)


def start(env, seed=0):
    env.set_seed(seed)
    torch.manual_seed(0)
    return env.reset()


def play(env, state, steps=STEPS):
    """Random actions through TorchRL, with resets."""
    torch.manual_seed(0)
    played = env.rollout(steps, tensordict=state, auto_reset=False, break_when_any_done=False)
    return as_batch(played)


def play_in_engine(env, engine, steps=STEPS):
    def act(state):
        return as_batch(env.rand_action(as_tensordict(state)))

    env.set_seed(0)
    state = engine.reset()
    torch.manual_seed(0)
    return collect(engine, act, steps, state)[0]


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    # In an episode's first state, VMAS's info still holds the last rewards of the one before.
    keys = [key for key in expected if key[:2] != ("agents", "info")]
    torch.testing.assert_close(
        dict(found.select(keys)), dict(expected.select(keys)), rtol=0, atol=0
    )


def test_the_specs_describe_what_reset_and_step_give(env):
    check_env_specs(env)
    steps = play_in_engine(env, env_of(env)).following()
    specs = env.output_spec.values()
    leaves = {key: leaf for spec in specs for key, leaf in spec.items(True, True)}
    assert steps.keys() == leaves.keys()
    for key, leaf in leaves.items():
        last = steps[key][:, -1]
        assert (last.shape, last.dtype) == (leaf.shape, leaf.dtype), key


def test_the_same_seed_gives_the_same_episodes(env):
    first = play(env, start(env, seed=1))
    play(env, start(env, seed=2), steps=1)
    assert_same(play(env, start(env, seed=1)), first)


def test_the_engine_gives_torchrls_steps(env):
    expected = play(env, start(env))
    assert expected["next", "done"].any()
    assert_same(play_in_engine(env, env_of(env)), expected)


def test_a_partial_reset_leaves_the_other_envs_alone(env):
    undisturbed = as_tensordict(play(env, start(env), steps=2))
    state = env.step_mdp(env.step(start(env).update(undisturbed[:, 0].select(*env.action_keys))))
    for key, (done_key, *_) in zip(env.reset_keys, env.done_keys_groups, strict=False):
        state[key] = torch.zeros_like(state[done_key])
        state[key][0] = True
    state = env.rand_action(env.reset(state))
    for key in env.action_keys:
        state[key][1:] = undisturbed[key][1:, 1]
    assert_same(as_batch(env.step(state)[1:]), as_batch(undisturbed[1:, 1]))


class Recorder:
    """Keeps each tensor that an env returns, and a copy of it."""

    def __init__(self, env):
        self.env = env
        self.batch_size = env.batch_size
        self.transient_keys = env.transient_keys
        self.pairs = []

    def reset(self, which=None):
        return self._keep(self.env.reset(which))

    def step(self, actions):
        return self._keep(self.env.step(actions))

    def _keep(self, state):
        self.pairs += [(key, value, value.clone()) for key, value in state.items()]
        return state


def test_a_returned_batch_is_never_changed(env):
    recorder = Recorder(env_of(env))
    play_in_engine(env, recorder)
    assert [key for key, value, copy in recorder.pairs if not value.equal(copy)] == []


def test_random_actions_are_legal(env):
    steps = play(env, start(env))
    for group in groups_of(env).values():
        masks = steps[group.mask_key].split(list(group.branches), -1)
        choices = group.read_actions(steps).discrete.split(1, -1)
        for mask, choice in zip(masks, choices, strict=True):
            assert mask.gather(-1, choice).all()


def test_an_illegal_action_is_refused_before_the_simulator_moves(env):
    expected = play(env, start(env), steps=2)
    state = start(env)
    wrong = env.rand_action(state.clone())
    group = next(iter(groups_of(env).values()))
    mask = wrong[group.mask_key][..., : group.branches[0]]
    acts = wrong.get(group.active_key, torch.tensor(True))
    *agent, forbidden = (~mask & acts.unsqueeze(-1)).nonzero()[-1].tolist()
    actions = group.read_actions(wrong)
    actions.discrete[(*agent, 0)] = forbidden
    group.write_actions(wrong, actions)
    with pytest.raises(ts.IllegalActionError):
        env.step(wrong.clone())
    with pytest.raises(ts.IllegalActionError):
        env_of(env).step(as_batch(wrong))
    assert_same(play(env, state, steps=2), expected)


def test_a_pickled_copy_goes_on_alike_and_on_its_own(env, case):
    state = env.step_mdp(env.rand_step(start(env)))
    copy = pickle.loads(pickle.dumps(env))
    if case in COPIES_NEED_A_SEED:
        assert_same(play(copy, start(copy), steps=3), play(env, start(env), steps=3))
    else:
        assert_same(play(copy, state.clone(), steps=3), play(env, state, steps=3))
