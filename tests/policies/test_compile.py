import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from torch.utils._python_dispatch import TorchDispatchMode

import torchspecs as ts
from tests.toys import Bandit

HYBRID = spaces.Dict(pick=spaces.MultiDiscrete([3, 2]), aim=spaces.Box(-1, 1, (2,)))
CASES = {
    "discrete": (spaces.Discrete(3), lambda td: torch.arange(3) != 1),
    "hybrid": (
        HYBRID,
        [
            lambda td: torch.arange(5) != 1,
            ts.Bounds(lambda td: (td["observation"].abs() / 2, td["observation"].abs())),
        ],
    ),
    "joint": (spaces.MultiDiscrete([2, 2]), ts.Joint(lambda td: torch.eye(2, dtype=torch.bool))),
}


def bandits(space, rule=None, **options):
    return ts.with_mask(SyncVectorEnv([lambda: Bandit(space, length=9)] * 16), rule, **options)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_the_policy_compiles_whole_and_stays_legal_and_exact(case):
    space, hook = CASES[case]
    torch.compiler.reset()
    env = bandits(space)
    policy = ts.MaskedPolicy(env, mask_hook=hook)
    td = torch.compile(policy, fullgraph=True, backend="aot_eager")(env.reset())
    torch.testing.assert_close(policy.get_dist(td).log_prob(td["action"]), td["action_log_prob"])
    assert td["action_log_prob"].isfinite().all()
    assert not td["action_mask"].all()


class Synchronisations(TorchDispatchMode):
    """Collects the operations that would make the host wait for a GPU."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.found.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("checked", [True, False])
def test_with_checks_off_a_step_reads_no_tensor_values(checked):
    space, rule = CASES["hybrid"]
    env = bandits(space, rule, on_illegal="raise" if checked else "ignore")
    policy, td = ts.MaskedPolicy(env, mask_hook=rule[0], validate_args=checked), env.reset()
    _, td = env.step_and_maybe_reset(policy(td))
    with Synchronisations() as watch:
        env.step(policy(td))
    assert bool(watch.found) == checked


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("task", ["gym/Taxi-v4", "vmas/navigation", "demo/skirmish"])
def test_everything_follows_the_device(task, tmp_path):
    result = ts.train(
        task, device="cuda", frames=1, num_envs=4, steps=4, eval_episodes=4, out=tmp_path
    )
    batch = ts.make(task, num_envs=2, device="cuda").rollout(3, result.policy)
    assert all(value.is_cuda for value in batch.values(True, True))
    assert not next(ts.load(tmp_path).parameters()).is_cuda
