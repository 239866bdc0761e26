"""What must hold of workers, in processes and on Ray alike."""

import os

import pytest
import torch

import torchspecs as ts
from tests.games.toys import Stones
from tests.training.tasks import QUICK, Doors, Mortal
from torchspecs.games.opponents.config import resolve_training_opponent
from torchspecs.spec.tensordicts import as_tensordict
from torchspecs.training.collection import collecting
from torchspecs.training.env_config import EnvConfig
from torchspecs.training.options import Options

MISSIONS = {f"m{n}": {"start": [n / 3 - 0.7, 0.8], "goal": [0.7 - n / 3, -0.8]} for n in range(5)}


def workers_get_rules_hooks_missions_seeds_and_weights(ray):
    options = Options.of({"workers": 2, "num_envs": 8, "steps": 6, "missions": MISSIONS})
    config = EnvConfig.of(
        "vmas/navigation",
        Options.of(options.record(), {"task_rule": False, "env_kwargs": {"max_steps": 5}}),
        lambda td: torch.arange(9) != 3,
    )
    policy = ts.MaskedPolicy(env := config.build(1, 0), mask_hook=lambda td: torch.arange(9) != 4)
    with collecting(config.after(env), env, policy, ray=ray) as workers:
        for _ in range(3):
            batch = as_tensordict(workers.collect().batch)
            agents = batch["agents"]
            replayed = policy.get_dist(batch).log_prob(agents["action"])
            torch.testing.assert_close(replayed, agents["action_log_prob"])
            assert agents["action_mask"].sum(-1).unique().tolist() == [7]
            assert not torch.equal(agents["mission"][:4], agents["mission"][4:])
            assert (agents["action"][:4] == agents["action"][4:]).float().mean() < 0.6
            with torch.no_grad():
                for parameter in policy.parameters():
                    parameter.add_(0.05 * torch.randn_like(parameter))
        assert (agents["mission"] == 2).any()
        with pytest.raises(ts.UnknownNameError, match="unknown mission 'm9'"):
            workers.set_mission_weights({"m9": 0})
        workers.set_mission_weights({"m2": 0})
        assert (workers.collect().batch["agents", "mission"][:, -1] != 2).all()


def the_pool_reaches_the_workers(ray, workers=2):
    options = {"workers": workers, "num_envs": 16, "steps": 4, "env_kwargs": {"stones": 60}}
    config = EnvConfig.of(Stones, Options.of(options))
    env, net = config.build(16, 0), torch.nn.Linear(61, 3)
    policy = ts.MaskedPolicy(env, net)
    pool = resolve_training_opponent("pool", policy, env)
    with collecting(config, env, policy, opponent=pool, ray=ray) as workers:
        for newest in range(3):
            with torch.no_grad():
                net.weight.zero_(), net.bias.copy_(99 * torch.eye(3)[newest])
            batch = workers.collect().batch
            seen = batch["player", "observation"], batch["next", "player", "observation"]
            before, after = (each.argmax(-1).amin(-1) for each in seen)
            ours = batch["player", "active"].any(-1)
            assert ours.float().mean() == 0.5
            assert (before - after)[ours].unique().tolist() == [newest + 1]
            assert (before - after)[~ours].max() == newest + 1


def a_dead_worker_ends_the_run_and_it_resumes(ray, out):
    home = os.getpid()
    ts.register("test/mortal", lambda: Mortal(home), train_defaults=QUICK)
    with pytest.raises(ts.SimulatorError, match="a worker died"):
        ts.train("test/mortal", frames=10_000, workers=2, ray=ray, out=out)
    assert torch.load(out / "checkpoint.pt")["progress"]["frames"] == 128
    ts.register("test/mortal", Doors)
    assert ts.train("test/mortal", frames=256, workers=0, out=out, resume=True).frames == 256


class Faulty(Doors):
    """Raises `error` on its first step in any process but `home`, and notes that it was closed."""

    def __init__(self, home, error, closed):
        super().__init__()
        self.home = home
        self.error = error
        self.closed = closed

    def step(self, action):
        if os.getpid() != self.home:
            raise self.error
        return super().step(action)

    def close(self):
        if os.getpid() != self.home:
            self.closed.touch()


def an_error_in_a_worker_reaches_the_caller(ray, folder, error, kind, message):
    home = os.getpid()
    closed = folder / "closed"
    with pytest.raises(kind, match=message) as caught:
        ts.train(
            lambda: Faulty(home, error, closed), workers=1, ray=ray, out=folder / "run", **QUICK
        )
    assert "raise self.error" in "".join(caught.value.__notes__)
    assert closed.exists()


def a_seed_gives_the_same_weights(ray, folder):
    def weights(name):
        run = ts.train(Doors, workers=1, ray=ray, out=folder / name, **QUICK)
        return run.policy.state_dict()

    torch.testing.assert_close(weights("first"), weights("second"), rtol=0, atol=0)
