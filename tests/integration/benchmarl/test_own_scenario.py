"""A user's own VMAS scenario, with a rule, missions and agents that die."""

import pytest
import torch
from benchmarl.environments.vmas.common import VmasClass
from torchrl.envs import VmasEnv

import torchspecs as ts
from tests.integration.benchmarl.market import ALGORITHMS, build, run
from tests.vmas_arena import GOALS, Arena, never_rests, set_goals
from torchspecs.benchmarl import masked_task

ts.register("test/arena", Arena, rule=never_rests, missions=GOALS, apply=set_goals)
ACTIVE = ("agents", "active")


def arena(**options):
    return masked_task("test/arena", max_steps=6, **options)


class ArenaTask(VmasClass):
    """As BenchMARL's manual adds a scenario."""

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        options = {"continuous_actions": False, "seed": seed, **self.config}
        return lambda: VmasEnv(Arena(), num_envs=num_envs, **options)


def losses(experiment, batch):
    batch = experiment.algorithm.process_batch("agents", batch.clone())
    terms = experiment.losses["agents"](batch.reshape(-1))
    return {name: value.item() for name, value in terms.items() if name.startswith("loss")}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_the_dead_add_nothing_to_any_loss(tmp_path, algorithm):
    experiment = build(tmp_path, algorithm, arena())
    batch = next(iter(experiment.collector))
    expected, changed = losses(experiment, batch), batch.clone()
    if algorithm == "qmix":
        changed["agents", "action"][~batch[ACTIVE]] = 5
    for td in (changed, changed["next"]):
        td["agents", "features"][~td[ACTIVE]] = 9.0
    if algorithm not in ("vdn", "qmix"):  # A team's reward is 0 for the dead.
        changed["next", "agents", "reward"][~batch[ACTIVE]] = 9.0
    assert losses(experiment, changed) == pytest.approx(expected)
    experiment.close()


def test_the_loss_is_the_mean_over_the_living(tmp_path):
    experiment = build(tmp_path, "ippo", arena())
    batch = next(iter(experiment.collector))
    agents = experiment.algorithm.process_batch("agents", batch.clone())["agents"]
    errors = (agents["state_value"] - agents["value_target"])[agents["active"]].double()
    assert losses(experiment, batch)["loss_critic"] == pytest.approx(errors.square().mean().item())
    experiment.close()


@pytest.mark.parametrize("algorithm", ["mappo", "qmix", "isac"])
@pytest.mark.parametrize("own_class", [False, True])
def test_it_trains_and_only_the_dead_rest(tmp_path, algorithm, own_class):
    task = ArenaTask("arena", {"max_steps": 6}) if own_class else arena(task_rule=False)
    seen = run(tmp_path, algorithm, task, mask_hook=never_rests)
    for batch in seen.batches + seen.evaluations:
        assert torch.equal(batch["agents", "action"] > 0, batch[ACTIVE])
        assert not batch[ACTIVE].all()


def test_the_networks_see_the_mission(tmp_path):
    experiment = build(tmp_path, "ippo", arena())
    agents = next(iter(experiment.collector))["agents"]
    assert torch.equal(agents["features"][..., 4:].argmax(-1), agents["mission"])
    experiment.close()
