"""A loaded policy goes on learning in one's own loop from the missions that it acts on."""

import pytest
import torch
from torch.testing import assert_close
from torchrl.objectives import SoftUpdate

import torchspecs as ts
from tests.guarantees.test_mission_runs import lock


@pytest.mark.parametrize("algorithm", ["dqn", "sac"])
def test_a_loss_matches_missions_by_name(algorithm, tmp_path):
    ts.train(lock(), algorithm=algorithm, out=tmp_path, frames=64, eval_episodes=1)
    env = lock("cab")
    batch = env.rollout(20, ts.load(tmp_path, env=env), break_when_any_done=False).detach()
    batch["next", "terminated"].fill_(False)  # So that the next state counts too.
    as_trained = batch.clone()
    for state in (as_trained, as_trained["next"]):
        names = [env.mission_name(number) for number in state["mission"]]
        state["mission"] = torch.tensor(["abc".index(name) for name in names])

    def losses(order, steps):
        policy = ts.load(tmp_path, env=lock(order))
        torch.manual_seed(0)
        loss = ts.make_loss(algorithm, policy)
        SoftUpdate(loss, tau=0.1)
        return loss(steps).to_dict()

    assert_close(losses("cab", batch), losses("abc", as_trained))
