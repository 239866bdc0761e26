"""What steers a run: its task, the callback, evaluations, warm starts and schedules."""

import copy
import itertools
import warnings
from functools import partial

import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.nn.utils import prune

import torchspecs as ts
from tests.toys import Bandit, Ring
from tests.training.tasks import QUICK, Doors, Gauges, Recall
from tests.training.team_tasks import LongWait
from tests.training.test_runs import same_weights
from torchspecs.algorithms.ppo import GroupLearner
from torchspecs.storage.folder import RunFolder
from torchspecs.training.options import Options

BATCH = QUICK["num_envs"] * QUICK["steps"]


@pytest.fixture
def train(tmp_path):
    return lambda task=Gauges, **options: ts.train(task, **{**QUICK, "out": tmp_path, **options})


def column(result, name):
    return [row.get(name) for row in RunFolder(result.out).history()]


def paying(*rewards):
    script = itertools.chain(rewards, itertools.repeat(0))
    env = Gauges()
    env.step = lambda action: (env.readings, next(script), True, False, {})
    return env


@pytest.mark.parametrize("task", [Doors, lambda: Doors(), "tests.training.tasks:Doors"])
def test_the_task_may_be_a_factory_or_name_one(train, task):
    result = train(task)
    assert ts.load_env(result.out, env=Doors, num_envs=3).batch_size == (3,)
    with pytest.raises(ts.RunError, match=r"env="):
        ts.load_env(result.out)
    assert ts.train(task, out=result.out, resume=True, frames=192).frames == 192


def test_a_callback_sees_every_batch_and_can_stop_the_run(train):
    seen = []

    def callback(now):
        seen.append((now.frames, now.figures["frames"], now.policy))
        now.figures.clear()
        if now.frames == 3 * BATCH:
            now.stop()

    result = train(frames=10**6, callback=callback)
    assert seen == [(n * BATCH, n * BATCH, result.policy) for n in (1, 2, 3)]
    assert column(result, "frames") == [BATCH, 2 * BATCH, result.frames]
    assert column(result, "greedy_return")[-1] == result.mean_return
    assert same_weights(ts.load(result.out), result.policy)


def test_evaluations_follow_eval_every_on_eval_env_and_the_best_weights_are_kept(train):
    policies, options = {}, {"eval_every": 100, "eval_episodes": 1}
    result = train(
        frames=7 * BATCH,
        eval_env=paying(1, 5, 2, 3, 5),
        callback=lambda now: policies.update({now.frames: copy.deepcopy(now.policy)}),
        **options,
    )
    assert column(result, "greedy_return") == [None, 1, None, 5, 2, None, 3]
    assert same_weights(ts.load(result.out, best=True), policies[4 * BATCH])
    assert same_weights(ts.load(result.out), policies[7 * BATCH])

    train(frames=8 * BATCH, resume=True, eval_env=paying(4, 5), **options)
    assert same_weights(ts.load(result.out, best=True), policies[4 * BATCH])
    replaced = train(frames=BATCH, overwrite=True, eval_env=paying(-1), **options)
    assert same_weights(ts.load(result.out, best=True), replaced.policy)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn", "sac"])
def test_a_callback_that_replaces_the_parameters_is_refused(train, algorithm):
    def reload(now, assign):
        now.policy.load_state_dict(copy.deepcopy(now.policy.state_dict()), assign=assign)

    train(Doors, algorithm=algorithm, callback=partial(reload, assign=False))
    with pytest.raises(ts.SetupError, match="without `assign=True`"):
        train(Doors, algorithm=algorithm, callback=partial(reload, assign=True), overwrite=True)


def test_a_callback_that_prunes_a_net_with_target_weights_is_refused(train):
    net = nn.LazyLinear(2)
    task = partial(Bandit, spaces.Discrete(2))
    with pytest.raises(ts.SetupError, match="Prune or reparametrise the net before `train`"):
        train(task, algorithm="dqn", net=net, callback=lambda _: prune.identity(net, "weight"))


@pytest.mark.parametrize(("eval_env", "lengths"), [(None, [8, 8, 8]), (LongWait(5), [8, 10, 12])])
def test_a_move_waits_for_its_outcome_only_while_its_game_goes_on(
    tmp_path, monkeypatch, eval_env, lengths
):
    learned = []
    prepare = GroupLearner.prepare

    def spy(self, steps, *held):
        learned.append(steps.batch_size[1])
        return prepare(self, steps, *held)

    monkeypatch.setattr(GroupLearner, "prepare", spy)
    options = {"frames": 24, "steps": 8, "eval_every": 8, "eval_episodes": 1, "out": tmp_path}
    ts.train(LongWait(5), eval_env=eval_env, **options)
    assert learned == lengths


def test_an_eval_env_leaves_the_training_episodes_whole(tmp_path):
    options = {"frames": 12, "steps": 3, "eval_every": 3, "eval_episodes": 1, "out": tmp_path}
    result = ts.train(Ring(length=5), eval_env=Ring(length=2), **options)
    assert (column(result, "train_return"), result.mean_return) == ([None, 5, None, 5], 2)


def test_a_resumed_run_keeps_a_task_id_as_its_eval_env_and_asks_for_another_again(train):
    ts.register("test/long", partial(Ring, length=7))
    train(Ring, eval_env="test/long")
    assert train(Ring, resume=True).mean_return == 7
    train(Ring, overwrite=True, eval_env=Ring())
    with pytest.raises(ts.RunError, match="`eval_env=`"):
        train(Ring, resume=True)


@pytest.mark.parametrize("source", ["run", "policy"])
@pytest.mark.parametrize(
    ("task", "options"),
    [
        (Gauges, {"hidden": (5, 3)}),
        (Recall, {"hidden": (5, 3), "normalize": False}),
        (Recall, {"hidden": (4, 5, 5), "recurrent": "lstm"}),
    ],
)
def test_init_gives_a_new_run_the_layers_weights_and_critic(train, tmp_path, source, task, options):
    first = train(task, **options)
    before, init = copy.deepcopy(first.policy), first.out if source == "run" else first.policy
    second = train(task, init=init, lr=1e-12, seed=1, frames=BATCH, out=tmp_path / "second")
    assert second.frames == BATCH
    assert same_weights(first.policy, before)
    stored = [torch.load(result.out / "checkpoint.pt") for result in (first, second)]
    for old, new in ([each["policy"] for each in stored], [each["critics"][0] for each in stored]):
        learned = [key for key in old if "weight" in key]
        torch.testing.assert_close([new[key] for key in learned], [old[key] for key in learned])
    assert same_weights(ts.load(second.out), second.policy)


@pytest.mark.parametrize("net", [None, nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 4))])
def test_a_policy_built_by_hand_is_copied_and_keeps_its_raw_inputs(train, net):
    policy = ts.MaskedPolicy(ts.with_mask(Gauges()), net)
    before = copy.deepcopy(policy)
    torch.testing.assert_close(
        train(init=policy, lr=1e-12).policy.state_dict(), before.state_dict()
    )
    assert not same_weights(train(init=policy, overwrite=True).policy, before)
    assert same_weights(policy, before)


def policy_of(env=Gauges, **options):
    return ts.MaskedPolicy(ts.with_mask(env()), **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"init": nn.Linear(4, 4)}, "A bare network is a `net`"),
        (lambda: {"init": policy_of(Doors)}, "cannot start from `init`.*actions"),
        (lambda: {"init": policy_of(mask_hook=lambda td: [1] * 4)}, "`mask_hook`"),
        (lambda: {"init": policy_of(), "normalize": True}, "trained on raw observations"),
        (lambda: {"eval_env": Doors()}, "cannot evaluate on `eval_env`"),
        (lambda: {"callback": [print]}, "callback is a list"),
        (lambda: {"lr": lambda left: left}, r"\(start, end\)"),
        (lambda: {"entropy": (0.1, -1)}, "an end of entropy is -1"),
        (lambda: {"hidden": (65536, 65536)}, "4,295,491,584 weights"),
    ],
)
def test_a_part_that_does_not_fit_is_named_and_nothing_is_written(train, tmp_path, options, cause):
    with pytest.raises(ts.TorchSpecsError, match=cause):
        train(**options())
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [(0.4, [0.4, 0.3, 0.1]), ([0.4, 0.2], [0.4, 0.35, 0.25]), ((0.4, 0, 0.5), [0.4, 0.2, 0])],
)
def test_a_schedule_is_linear_over_its_share_of_the_run(schedule, expected):
    options = Options.of({"lr": schedule})
    assert [options.scheduled("lr", p) for p in (0, 0.25, 0.75)] == pytest.approx(expected)


@pytest.mark.parametrize("space", [spaces.Discrete(3), spaces.Box(0, 1, (1,))])
def test_the_entropy_bonus_follows_its_schedule(train, space):
    task = partial(
        Bandit, space, lambda action: float(sum([action]) if space.shape == () else action[0])
    )
    options = {"frames": 8 * BATCH, "epochs": 4, "lr": 0.01, "overwrite": True}
    high, low = (column(train(task, entropy=e, **options), "entropy") for e in (5, (5, 0, 0.1)))
    assert high[0] == low[0]
    assert low[-1] < high[-1] - 0.2


@pytest.mark.parametrize("task", [Doors, "demo/skirmish"])
def test_target_kl_ends_an_update_early(train, task):
    def steps(target_kl):
        result = train(task, epochs=20, lr=0.01, frames=BATCH, target_kl=target_kl, overwrite=True)
        state = torch.load(result.out / "checkpoint.pt")["learner"]["optimizer"]["state"]
        return int(state[0]["step"]), *column(result, "kl")

    (few, moved), (many, far) = steps(1e-4), steps(1e3)
    assert few < many == 20
    assert 1.5e-4 < moved < far


@pytest.mark.parametrize(
    ("options", "batch"),
    [({"frames": 200_000}, 2048), ({"frames": 4000}, 512), ({"frames": 4000, "steps": 50}, 50)],
)
def test_one_env_gets_a_batch_of_several_minibatches(tmp_path, options, batch):
    result = ts.train(Ring(), callback=lambda now: now.stop(), out=tmp_path, **options)
    assert result.frames == batch


def test_resuming_with_one_env_argument_keeps_the_others(train):
    train(Ring, env_kwargs={"length": 3, "source": "method"})
    result = train(Ring, resume=True, env_kwargs={"length": 4})
    assert (result.mean_return, result.mask_source) == (4, "action_masks()")


def test_an_option_of_another_algorithm_is_warned_of(train):
    with pytest.warns(UserWarning, match="ppo does not read buffer_size"):
        train(buffer_size=1000)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        train(resume=True, clip=0.1, frames=192)
