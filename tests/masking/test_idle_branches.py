import numpy as np
import onnxruntime
import pytest
import torch
from gymnasium import spaces
from tensordict.nn import TensorDictSequential

import torchspecs as ts
from tests.masking.offers import Cells, Fixed


def test_the_error_for_an_empty_branch_names_the_option():
    with pytest.raises(ts.NoLegalActionError, match="idle_branches=True"):
        ts.with_mask(Cells()).reset()


def test_an_idle_branch_takes_action_0_and_adds_nothing_to_log_prob_or_entropy():
    env = ts.with_mask(Cells(), idle_branches=True)
    net = torch.nn.Linear(3, 9)
    steps = env.rollout(12, policy := ts.MaskedPolicy(env, net=net), break_when_any_done=False)
    unit = steps["observation"].argmax(-1)
    logits = net(steps["observation"]).detach().double().reshape(-1, 3, 3)[range(12), unit, 1:]
    log_probs = logits - logits.exp().sum(-1, keepdim=True).log()
    chosen = log_probs[range(12), steps["action"][range(12), unit] - 1]
    np.testing.assert_allclose(steps["action_log_prob"].detach(), chosen, atol=1e-6)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    np.testing.assert_allclose(policy.get_dist(steps).entropy().detach(), entropy, atol=1e-6)


def test_a_rule_may_leave_a_branch_idle_but_never_gets_a_forbidden_action_taken():
    def only_the_second(td):
        return [False, False, True, True]

    space = spaces.MultiDiscrete([2, 2])
    env = ts.with_mask(Fixed(space), only_the_second, idle_branches=True)
    assert env.reset()["action_mask"].tolist() == [True, False, True, True]
    env = ts.with_mask(Fixed(space, action_mask=[0, 1, 1, 1]), only_the_second, idle_branches=True)
    with pytest.raises(ts.NoLegalActionError):
        env.reset()


def test_an_empty_joint_mask_leaves_all_branches_idle():
    simulator = Fixed(spaces.MultiDiscrete([3, 4]), action_mask=np.zeros((3, 4), bool))
    assert not ts.with_mask(simulator, idle_branches=True).rollout(5)["action"].any()


def test_a_task_with_idle_branches_is_learned(tmp_path):
    ts.register("test/cells", Cells, idle_branches=True)
    small = {"num_envs": 32, "steps": 4, "lr": 1e-2, "hidden": 32, "eval_episodes": 32}
    assert ts.train("test/cells", frames=3000, out=tmp_path, **small).mean_return == 4


def only_the_last_order(td):
    return [False, False, True] * 3


def test_a_hook_need_not_know_which_branches_are_idle(tmp_path):
    env, tiny = (
        ts.with_mask(Cells(), idle_branches=True),
        {"frames": 8, "steps": 8, "eval_episodes": 1},
    )
    ts.train(env, mask_hook=only_the_last_order, out=tmp_path, **tiny)
    for policy in (
        ts.load(tmp_path, mask_hook=only_the_last_order),
        ts.MaskedQPolicy(env, mask_hook=only_the_last_order),
        TensorDictSequential(ts.MaskHook(env, only_the_last_order), ts.MaskedPolicy(env)),
    ):
        steps = env.rollout(4, policy)
        assert steps["action"].equal(2 * steps["observation"].long())


def test_an_exported_model_takes_action_0_in_an_empty_branch(tmp_path):
    env = ts.with_mask(Cells(), idle_branches=True)
    path = ts.export_onnx(ts.MaskedPolicy(env, mask_hook=only_the_last_order), tmp_path / "m.onnx")
    observation, info = Cells().reset(seed=0)
    inputs = {"observation": observation[None], "action_mask": info["action_mask"][None]}
    (action,) = onnxruntime.InferenceSession(path).run(["discrete_actions"], inputs)
    assert action[0].tolist() == (2 * observation).tolist()
