"""Options that a resumed run or `init` cannot follow, and a global state that is not read."""

import shutil
import warnings

import numpy as np
import pytest
from gymnasium import spaces
from torchrl.envs import PettingZooWrapper

import torchspecs as ts
from tests.stored.samples import SETS
from tests.training.tasks import QUICK
from tests.training.team_tasks import Team
from torchspecs.storage.folder import RunFolder
from torchspecs.torchrl.policies.base import actor_of


@pytest.mark.parametrize(
    "change", [{"hidden": 3}, {"share_params": False}, {"recurrent": "gru"}], ids=str
)
def test_an_option_that_changes_the_layers_is_named(tmp_path, change):
    first = ts.train(Team, out=tmp_path / "run", **QUICK)
    for start in ({"out": first.out, "resume": True}, {"init": first.policy}):
        with pytest.raises(ts.RunError, match=f"Leave `{next(iter(change))}` out"):
            ts.train(Team, **{"out": tmp_path / "new", **QUICK, **start, **change})


def test_a_run_of_the_first_release_keeps_its_central_critic(tmp_path):
    run = shutil.copytree(SETS[0] / "runs" / "navigation_gru", tmp_path / "run")
    ts.train("vmas/navigation", out=run, resume=True, frames=40)
    assert RunFolder(run).read()["options"]["central_critic"] == "agents"


class WithState(Team):
    state_space = spaces.Box(0, 1, (3,))

    def state(self):
        return np.float32([0.1, 0.2, 0.3])


@pytest.mark.parametrize("options", [{"central_critic": True}, {"algorithm": "qmix"}], ids=str)
def test_a_state_that_is_not_read_is_named_with_a_line_that_reads_it(tmp_path, options):
    options = {"frames": 16, "steps": 8, "eval_episodes": 1, "overwrite": True, **options}
    with pytest.warns(UserWarning, match=r"state\(\) is not read"):
        ts.train(PettingZooWrapper(WithState(), categorical_actions=True), out=tmp_path, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*is not read")
        env = PettingZooWrapper(WithState(), return_state=True, categorical_actions=True)
        policy = ts.train(env, out=tmp_path, **options).policy
    assert actor_of(policy).net.normalizer.of("state").moments[0].tolist() == [16] * 3
