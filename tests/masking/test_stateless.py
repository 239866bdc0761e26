"""An env that declares its state is checked against the state that is passed to it."""

import pytest
import torch
from tensordict import TensorDict
from torchrl.data import Binary, Categorical, Composite, Unbounded
from torchrl.envs import (
    ChessEnv,
    EnvBase,
    RewardSum,
    SerialEnv,
    StepCounter,
    TensorDictPrimer,
    TransformedEnv,
)

import torchspecs as ts
from tests.toys import Ring, ring_rule


class StatelessRing(EnvBase):
    def __init__(self, native=False, locked=True):
        super().__init__()
        self.native, self._batch_locked = native, locked
        self.state_spec = Composite(observation=Unbounded((1,)))
        observations = self.state_spec.clone()
        if native:
            observations["action_mask"] = Binary(4, dtype=torch.bool)
        self.observation_spec, self.action_spec = observations, Categorical(4)

    def _at(self, position):
        td = TensorDict(observation=position, batch_size=position.shape[:-1])
        td["done"] = torch.zeros_like(position, dtype=torch.bool)
        return td.set("action_mask", ring_rule(td)) if self.native else td

    def _reset(self, tensordict):
        return self._at(torch.zeros(1))

    def _step(self, td):
        return self._at(td["observation"] + 1).set("reward", torch.zeros_like(td["observation"]))

    def _set_seed(self, seed):
        pass


class PickEach(StatelessRing):
    """Its mask is all the state that it has."""

    def __init__(self):
        super().__init__(native=True)
        self.state_spec = Composite(action_mask=Binary(4, dtype=torch.bool))

    def _step(self, td):
        left = td["action_mask"] & (torch.arange(4) != td["action"])
        return self._at(torch.zeros(1)).update({"action_mask": left, "reward": torch.zeros(1)})


def allowed_by_step(env, td):
    allowed = []
    for action in range(4):
        try:
            env.step(td.clone().set("action", torch.tensor(action)))
        except ts.IllegalActionError:
            continue
        allowed.append(action)
    return allowed


@pytest.mark.parametrize("outer", [lambda env: env, lambda e: TransformedEnv(e, StepCounter())])
@pytest.mark.parametrize("locked", [True, False])
@pytest.mark.parametrize("native", [True, False])
def test_every_step_from_one_tensordict_is_checked_against_it(native, locked, outer):
    env = outer(ts.with_mask(StatelessRing(native, locked), None if native else ring_rule))
    start = env.reset()
    assert allowed_by_step(env, start) == [0, 1]
    assert {int(env.rand_action(start.clone())["action"]) for _ in range(20)} == {0, 1}
    narrowed = ts.MaskedPolicy(env, mask_hook=lambda td: [1, 0, 0, 0])(start.clone())
    assert allowed_by_step(env, narrowed) == [0, 1]


def test_a_state_that_was_edited_or_built_by_hand_gets_the_rules_answer():
    env = ts.with_mask(StatelessRing(), ring_rule)
    td = env.reset()
    td["observation"].fill_(2)
    env.step(td.copy().set("action", torch.tensor(3)))
    assert allowed_by_step(env, td) == [2, 3]
    assert allowed_by_step(env, TensorDict(observation=torch.tensor([3.0]))) == [0, 3]


def test_a_mask_that_is_the_whole_state_counts_as_passed():
    env = ts.with_mask(PickEach())
    assert allowed_by_step(env, env.reset()) == [0, 1]


def test_a_random_rule_is_not_asked_again_about_the_newest_state():
    env = ts.with_mask(StatelessRing(), lambda td: torch.arange(4) == torch.randint(4, ()))
    assert len(env.rollout(30, ts.MaskedPolicy(env))) == 30


def test_dependent_random_actions_follow_the_passed_state():
    env = ts.with_mask(StatelessRing(), ts.Dependent(lambda td, chosen: ring_rule(td)))
    start = env.reset()
    env.rollout(2)
    assert {int(env.rand_action(start.clone())["action"]) for _ in range(20)} == {0, 1}


@pytest.mark.parametrize(
    "transform",
    [
        StepCounter,
        lambda: StepCounter(step_count_key="t"),
        lambda: RewardSum(["reward"], ["total"]),
        lambda: TensorDictPrimer(hidden=Unbounded(3)),
    ],
)
def test_a_workers_transform_does_not_make_a_simulator_trust_the_passed_state(transform):
    env = ts.with_mask(
        SerialEnv(1, lambda: TransformedEnv(ts.with_mask(Ring(None)), transform())), ring_rule
    )
    start = env.reset()
    env.rand_step(start.clone())
    with pytest.raises(ts.IllegalActionError, match="allowed: 1, 2"):
        env.step(start.set("action", torch.tensor([0])))


def test_a_batch_of_stateless_envs_is_checked_against_the_passed_state():
    env = ts.with_mask(SerialEnv(1, StatelessRing), ring_rule)
    start = env.reset().set("action", torch.tensor([0]))
    assert [float(env.step(start.clone())["next", "observation"]) for _ in range(3)] == [1] * 3


def test_chess_that_keeps_its_own_board_is_checked_against_that():
    pytest.importorskip("chess")
    env = ts.with_mask(ChessEnv(stateful=True, include_fen=True))
    td = env.reset()
    td["action"] = td["action_mask"].nonzero()[0, 0]
    env.step(td.clone())
    with pytest.raises(ts.IllegalActionError):
        env.step(td)


def test_stateless_chess_takes_each_opening_move_from_one_tensordict():
    pytest.importorskip("chess")
    env = ts.with_mask(ChessEnv(stateful=False, include_fen=True))
    start = env.reset()
    openings = start["action_mask"].nonzero().flatten()
    reached = [env.step(start.clone().set("action", move))["next"] for move in openings]
    assert len({td["fen"] for td in reached}) == 20
    reply = (reached[-1]["action_mask"] & ~start["action_mask"]).nonzero()[0, 0]
    with pytest.raises(ts.IllegalActionError):
        env.step(start.clone().set("action", reply))
    assert len(env.rollout(6)) == 6
