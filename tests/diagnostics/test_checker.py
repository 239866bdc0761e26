import io
import json
from functools import partial

import gymnasium as gym
import pettingzoo
import pytest
import torch
from gymnasium import spaces
from rich.console import Console
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl.data import Binary, Categorical
from torchrl.envs import (
    ActionMask,
    ChessEnv,
    ExcludeTransform,
    ExplorationType,
    GymWrapper,
    ParallelEnv,
    PettingZooWrapper,
    SerialEnv,
    TicTacToeEnv,
    Transform,
    TransformedEnv,
    exploration_type,
)
from torchrl.modules import MaskedCategorical, ProbabilisticActor

import torchspecs as ts
from tests.diagnostics.hand_made import MASK, SHAPE, Walk, mask_at, obedient, writing
from tests.envs.zoo_toys import ParallelRunners, TurnRunners
from tests.toys import Bandit, Ring, ring_rule

pytestmark = pytest.mark.filterwarnings("ignore:.*(PettingZoo in TorchRL|precision lowered)")

check = partial(ts.check, steps=20)
ACTION = ("agents", "action")


def codes(report, severity="fault"):
    return {finding.code for finding in report.findings if finding.severity == severity}


def gym_wrapper(env):
    return GymWrapper(env, categorical_action_encoding=True)


def bandit(space, rule):
    return ts.with_mask(Bandit(space, length=3), rule)


def differing(td, chosen):
    return torch.arange(3) != chosen[0] if chosen else torch.ones(3, dtype=torch.bool)


SOUND = {
    "taxi": lambda: ts.make("gym/Taxi-v4", num_envs=4, seed=0),
    "taxi in TorchRL's wrapper": lambda: ts.with_mask(GymWrapper(gym.make("Taxi-v4"))),
    "vector env": lambda: ts.with_mask(gym.make_vec("Taxi-v4", 2, vectorization_mode="sync")),
    "no mask at all": lambda: gym_wrapper(gym.make("CartPole-v1")),
    "continuous": lambda: ts.make("gym/Pendulum-v1"),
    "vmas": lambda: ts.make("vmas/navigation", num_envs=4, seed=0),
    "turn-based": lambda: ts.make("pettingzoo/tictactoe", num_envs=2),
    "cards": lambda: ts.make("pettingzoo/texas_holdem", seed=0),
    "two groups": lambda: ts.make("pettingzoo/go", board_size=5),
    "dying in turns": lambda: ts.with_mask(TurnRunners()),
    "dying in parallel": lambda: ts.with_mask(ParallelRunners()),
    "serial": lambda: SerialEnv(2, lambda: ts.with_mask(Ring(None), ring_rule)),
    "hybrid": lambda: bandit(
        spaces.Dict(move=spaces.Box(-1, 1, (2,)), tool=spaces.Discrete(2)),
        [lambda td: td["observation"] >= td["observation"].max(), ts.Bounds(lambda td: (0, 0.5))],
    ),
    "joint": lambda: bandit(spaces.MultiDiscrete([3, 3]), ts.Joint(lambda td: torch.eye(3))),
    "dependent": lambda: bandit(spaces.MultiDiscrete([3, 3]), ts.Dependent(differing)),
    "by hand": Walk,
    "empty rows only at the end": lambda: Walk("empty at the end"),
}


SLOW = {"vmas", "two groups", "hybrid", "serial", "cards", "vector env"}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in SOUND]
)
def test_a_sound_set_up_passes(name):
    env = SOUND[name]()
    for policy in (None, ts.MaskedPolicy(env)):
        report = check(env, policy, steps=8)
        assert report.ok, str(report)
        assert report.steps > 8
        assert codes(report, "warning") <= {"never-allowed", "random-actions"}


def test_raw_envs_and_task_ids_are_taken():
    assert check(Ring()).findings == []
    assert check("gym/Taxi-v4").ok


def test_hooks_and_action_values_pass():
    env = bandit(spaces.MultiDiscrete([3, 3]), None)
    for hook in (ts.Dependent(differing), ts.Joint(lambda td: torch.eye(3))):
        assert check(env, ts.MaskedPolicy(env, mask_hook=hook)).findings == []
    env = ts.with_mask(Ring(None))
    assert check(env, ts.MaskedQPolicy(env, mask_hook=ring_rule)).findings == []


@pytest.mark.parametrize("key", [MASK, ("agents", "legal")])
def test_torchrls_own_action_mask_and_actor_pass(key):
    env = TransformedEnv(Walk(key=key), ActionMask(ACTION, key))
    actor = ProbabilisticActor(
        writing(torch.nn.Linear(1, 5), ("agents", "logits")),
        in_keys={"logits": ("agents", "logits"), "mask": key},
        out_keys=[ACTION],
        distribution_class=MaskedCategorical,
    )
    assert check(env).findings == check(env, actor).findings == []


def test_an_observation_that_is_text_does_not_make_the_mask_look_random():
    assert codes(check(ChessEnv(include_fen=True), steps=4), "warning") == {"never-allowed"}


def test_torchrls_own_pettingzoo_wrapper_passes():
    game = pettingzoo.make("aec", "classic/tictactoe")
    assert check(PettingZooWrapper(game, use_mask=True)).ok


@pytest.mark.parametrize(
    ("spec", "code", "cause"),
    [
        (Binary(2, (2, 3, 2), dtype=torch.bool), "wrong-size", "n is 2, and there are 5 actions"),
        (Binary(5, SHAPE), "wrong-dtype", "torch.int8; expected torch.bool"),
        (Categorical(2, SHAPE), "wrong-dtype", "torch.int64"),
        (Binary(5, (2, 3, 2, 5), dtype=torch.bool), "wrong-axes", "batch axis"),
    ],
)
@pytest.mark.parametrize("with_policy", [False, True])
def test_each_slip_in_a_typed_spec_is_named(spec, code, cause, with_policy):
    report = check(Walk(spec=spec), obedient if with_policy else None)
    assert code in codes(report)
    assert with_policy or codes(report) == {code}
    assert cause in str(report)
    assert "ts.action_mask_spec(env)" in str(report)


@pytest.mark.parametrize(
    "key",
    [("group", "action_mask"), "action_mask", ("agents", "action_masks"), ("agents", "move_mask")],
)
def test_a_mask_under_the_wrong_key_is_a_fault(key):
    report = check(Walk(key=key))
    assert codes(report) == {"wrong-key"}
    assert repr(key) in str(report)
    assert repr(MASK) in str(report)


def test_a_mask_named_mask_is_a_fault_until_something_reads_it():
    report = check(TicTacToeEnv())
    assert (codes(report), report.mask_source) == ({"unadopted-mask"}, None)
    assert check(ts.with_mask(TicTacToeEnv(), mask="mask")).findings == []
    key = ("agents", "mask")
    assert codes(check(Walk(key=key), ts.MaskedPolicy(Walk(key=key)))) >= {"illegal-action"}
    assert codes(check(ts.with_mask(Walk(key=key), lambda td: [True] * 5))) == {"unadopted-mask"}


def test_a_mask_in_a_groups_info_is_a_fault_until_it_is_adopted():
    key = ("agents", "info", "action_mask")
    assert codes(check(Walk(key=key))) == {"wrong-key"}
    assert check(ts.with_mask(Walk(key=key))).findings == []
    assert check(ts.with_mask(Walk(key=key), lambda td: td[key])).findings == []


@pytest.mark.parametrize(
    ("slip", "code"),
    [
        ("no spec", "no-spec"),
        ("aliased", "aliased-mask"),
        ("empty", "empty-row"),
        ("none on step", "stale-mask"),
        ("none on reset", "missing-mask"),
        ("late step", "stale-mask"),
        ("late reset", "stale-mask"),
    ],
)
def test_each_slip_of_an_env_is_a_fault(slip, code):
    report = check(Walk(slip, noise=0.1))
    assert codes(report) == {code}
    assert not report.ok


def test_a_model_that_writes_a_mask_needs_a_spec_for_it():
    policy = TensorDictSequential(writing(mask_at), obedient)
    assert codes(check(Walk("no mask"), policy)) == {"no-spec"}
    assert check(ts.with_mask(Walk("no mask")), policy).findings == []


def test_a_model_that_writes_its_mask_elsewhere_is_a_fault():
    policy = TensorDictSequential(writing(mask_at, "action_mask"), obedient)
    assert codes(check(Walk(), policy)) == {"wrong-key"}


class NoInfo(gym.Wrapper):
    def reset(self, **kwargs):
        return self.env.reset(**kwargs)[0], {}

    def step(self, action):
        return *self.env.step(action)[:4], {}


def taxi():
    return gym_wrapper(gym.make("Taxi-v4"))


def excluding(env):
    return TransformedEnv(env, ExcludeTransform("action_mask"))


DROPPED = {
    "TorchRL's Gym wrapper": taxi,
    "action_masks()": lambda: gym_wrapper(Ring("method")),
    "serial workers": lambda: SerialEnv(2, taxi),
    "a transform": lambda: excluding(ts.make("gym/Taxi-v4")),
    "a Gymnasium wrapper": lambda: ts.with_mask(NoInfo(Ring("info"))),
}


@pytest.mark.parametrize("name", DROPPED)
def test_a_dropped_native_mask_is_a_fault(name):
    assert codes(check(DROPPED[name]())) - {"error"} == {"dropped-mask"}


def test_a_rule_does_not_stand_in_for_a_mask_that_a_transform_drops():
    with pytest.raises(ts.SetupError, match="ExcludeTransform"):
        ts.with_mask(excluding(ts.make("gym/Taxi-v4")), lambda td: [True] * 5 + [False])


@pytest.mark.slow
def test_a_mask_that_parallel_workers_drop_is_a_fault():
    env = ParallelEnv(2, taxi, mp_start_method="fork")
    try:
        assert codes(check(env)) == {"dropped-mask"}
    finally:
        env.close()


def test_a_policy_that_ignores_the_mask_is_a_fault_and_never_moves_the_simulator():
    report = check(ts.with_mask(Ring()), lambda td: td.set("action", torch.tensor(0)))
    assert codes(report) == {"illegal-action"}
    assert "took action 0; allowed: 1, 2" in str(report)
    assert report.steps > 20


def test_a_policy_that_ignores_the_mask_only_when_greedy_is_a_fault():
    def policy(td):
        greedy = exploration_type() != ExplorationType.RANDOM
        return td.set(ACTION, torch.zeros(2, 3, dtype=torch.long)) if greedy else obedient(td)

    assert "The greedy policy ignores" in str(check(Walk(), policy))


def test_a_policy_that_ignores_its_own_mask_is_a_fault():
    policy = TensorDictSequential(obedient, writing(mask_at))
    assert "ignores its own mask" in str(check(ts.with_mask(Walk("no mask")), policy))


def test_a_policy_that_breaks_a_joint_rule_or_bounds_is_a_fault():
    for name, action in [("joint", [0, 1]), ("dependent", [1, 1])]:
        report = check(SOUND[name](), lambda td, a=action: td.set("action", torch.tensor(a)))
        assert codes(report) == {"illegal-action"}
    env = bandit(spaces.Box(-1, 1, (1,)), ts.Bounds(lambda td: (0, 0.5)))
    assert codes(check(env, lambda td: td.set("action", torch.ones(1)))) == {"illegal-action"}


def test_a_policy_that_overwrites_the_mask_is_a_fault():
    policy = TensorDictSequential(obedient, writing(lambda place: ~mask_at(place) | True))
    assert codes(check(Walk(), policy)) == {"widened-mask"}


def test_a_policy_that_refills_one_buffer_is_a_fault():
    buffer = torch.zeros(SHAPE, dtype=torch.bool)
    policy = TensorDictSequential(writing(lambda place: buffer.copy_(mask_at(place))), obedient)
    assert codes(check(Walk(), policy)) == {"aliased-mask"}


@pytest.mark.parametrize("on_illegal", ["raise", "ignore"])
def test_a_rule_that_leaves_nothing_is_a_fault(on_illegal):
    env = ts.with_mask(
        Ring(), lambda td: [td["observation"].item() != 2] * 4, on_illegal=on_illegal
    )
    assert codes(check(env)) == {"empty-row"}


def test_a_hook_that_leaves_nothing_is_a_fault():
    env = ts.with_mask(Ring())
    policy = ts.MaskedPolicy(env, mask_hook=lambda td: ~ring_rule(td))
    assert codes(check(env, policy)) == {"empty-row"}


def test_a_rule_that_answers_for_the_state_before_is_a_fault():
    answers = [[True, True]]

    def late(td):
        answers.append(td["observation"] >= td["observation"].max())
        return answers[-2]

    report = check(bandit(spaces.Discrete(2), late))
    assert codes(report) == {"stale-mask"}
    assert "'late'" in str(report)


class KeepsFirstMask(Transform):
    def __init__(self, simulator):
        super().__init__()
        self.simulator = simulator.unwrapped

    def _reset(self, tensordict, tensordict_reset):
        self.mask = torch.tensor(self.simulator.action_mask(self.simulator.s)).bool()
        return self._call(tensordict_reset)

    def _call(self, tensordict):
        return tensordict.set("action_mask", self.mask.clone())

    def transform_observation_spec(self, spec):
        spec["action_mask"] = Binary(6, dtype=torch.bool)
        return spec


@pytest.mark.parametrize("adapt", [gym_wrapper, partial(ts.with_mask, on_illegal="ignore")])
def test_a_mask_that_the_simulator_has_moved_on_from_is_a_fault(adapt):
    simulator = gym.make("Taxi-v4")
    simulator.reset(seed=0)
    report = check(TransformedEnv(adapt(simulator), KeepsFirstMask(simulator)))
    assert "is stale or overwritten" in str(report)
    assert not report.ok


def random_mask(td):
    return (torch.rand(4) < 0.5) | (torch.arange(4) == 0)


def test_a_random_rule_or_hook_is_only_a_warning():
    ruled, plain = bandit(spaces.Discrete(4), random_mask), bandit(spaces.Discrete(4), None)
    for report in (check(ruled), check(plain, ts.MaskedPolicy(plain, mask_hook=random_mask))):
        assert report.ok
        assert codes(report, "warning") == {"not-repeatable"}


def test_a_random_native_mask_is_only_a_warning():
    class Moody(Ring):
        def action_masks(self):
            return random_mask(None)

    report = check(Moody(None))
    assert report.ok
    assert codes(report, "warning") == {"not-repeatable"}


def test_an_action_that_is_never_allowed_is_only_a_warning():
    report = check(Walk("unused"), obedient)
    assert report.ok
    assert "Action 4 of group 'agents' was never allowed" in str(report)


@pytest.mark.parametrize(
    ("rule", "code"),
    [(lambda td: None, "bad-mask"), (lambda td: [1, 3], "bad-mask"), (lambda td: 1 / 0, "error")],
)
def test_a_rule_that_fails_is_reported_and_not_raised(rule, code):
    assert codes(check(ts.with_mask(Ring(), rule))) == {code}


def test_a_policy_that_fails_or_does_nothing_is_reported():
    broken = TensorDictModule(torch.nn.Linear(9, 4), ["observation"], ["action"])
    assert "The policy raised RuntimeError" in str(check(ts.with_mask(Ring()), broken))
    assert "no usable action" in str(check(ts.with_mask(Ring()), lambda td: td))


def test_checking_leaves_the_env_and_the_random_stream_as_they_were():
    calls, simulator = [], Ring(None)

    def rule(td):
        calls.append(1)
        return [False] * 4 if len(calls) > 1000 else ring_rule(td)

    env = ts.with_mask(gym_wrapper(simulator), rule, on_illegal="ignore")
    stream = torch.get_rng_state()
    check(env)
    assert torch.get_rng_state().equal(stream)
    assert env.base_env._env is simulator
    calls[:] = [1] * 1000
    assert env.reset()["action_mask"].all()
    assert len(calls) == 1001


@pytest.mark.parametrize("arguments", [{"env": 3}, {"policy": "runs/taxi"}, {"steps": 0}])
def test_bad_arguments_are_errors_and_not_findings(arguments):
    with pytest.raises(ts.SetupError):
        ts.check(**{"env": Ring(), **arguments})


def test_the_report_has_a_json_form():
    report = check(Walk("aliased"))
    data = json.loads(report.to_json())
    assert (data["version"], data["ok"], data["steps"]) == (1, False, report.steps)
    assert [each["severity"] for each in data["findings"]] == ["fault", "warning"]
    assert data["findings"][0] == vars(report.findings[0])


def test_users_names_stay_plain_text_in_the_terminal():
    def rule(td):
        raise ValueError("[bold]x[/red] :smile: \x1b[2J")

    report = check(ts.with_mask(Ring(), rule))
    console = Console(file=io.StringIO(), width=200)
    console.print(report)
    for text in (console.file.getvalue(), str(report)):
        assert r"[bold]x[/red] :smile: \x1b[2J" in text
        assert "FAILED: 1 fault and 0 warnings" in text


def test_an_action_of_nan_is_reported_as_unusable():
    env = ts.with_mask(gym.make("Pendulum-v1"))
    report = check(env, lambda td: td.set("action", torch.full((1,), torch.nan)))
    assert "gives no usable action" in str(report)
