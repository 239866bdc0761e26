"""What a released torchspecs wrote still opens, and gives the outputs that it gave then."""

import csv
import json
import shutil
import sys

import pytest
import torch
from torchrl.modules import RandomPolicy

import torchspecs as ts
from tests.stored import samples

pytestmark = pytest.mark.parametrize("folder", samples.SETS, ids=lambda path: path.name)


def expected(folder, kind, name):
    return torch.load(folder / "expected.pt", weights_only=True)[kind][name]


@pytest.mark.parametrize("name", samples.POLICIES)
def test_a_policy_saved_whole_acts_as_it_did(folder, name, tmp_path):
    if name in ("lambda_hook", "joint_hook") and sys.version_info[:2] != (3, 11):
        pytest.skip("a pickled lambda is the bytecode of one Python version")
    policy = torch.load(folder / "policies" / f"{name}.pt", weights_only=False)
    samples.assert_behaves(policy, expected(folder, "policies", name))
    samples.POLICIES[name][0]().rollout(8, policy, break_when_any_done=False)
    torch.save(policy, tmp_path / "again.pt")
    again = torch.load(tmp_path / "again.pt", weights_only=False)
    samples.assert_behaves(again, expected(folder, "policies", name))


@pytest.mark.parametrize("name", ["default", "skirmish", "renamed_dependent", "images"])
def test_a_policy_saved_whole_still_trains_and_exports(folder, name, tmp_path):
    policy = torch.load(folder / "policies" / f"{name}.pt", weights_only=False)
    batch = samples.POLICIES[name][0]().rollout(8, policy, break_when_any_done=False)
    assert abs(ts.make_loss("ppo", policy)(batch)["kl_approx"]) < 1e-6
    ts.verify_onnx(policy, ts.export_onnx(policy, tmp_path / "model.onnx"))


def test_a_training_result_saved_whole_holds_its_recurrent_policy(folder):
    result = torch.load(folder / "policies" / "train_result.pt", weights_only=False)
    assert result.frames == 32
    samples.assert_behaves(result.policy, expected(folder, "runs", "navigation_gru"))


def test_an_action_spec_inside_a_saved_module_keeps_its_dependent_rule(folder):
    actor = torch.load(folder / "policies" / "foreign_actor.pt", weights_only=False)
    env = samples.pairs()
    actions = env.rollout(40, RandomPolicy(actor.spec), break_when_any_done=False)["action"]
    assert (actions[:, 0] != actions[:, 1]).all()


@pytest.mark.parametrize("name", samples.POLICIES)
def test_weights_load_into_a_new_policy(folder, name):
    make_env, make_policy = samples.POLICIES[name]
    policy = make_policy(make_env())
    policy.load_state_dict(
        torch.load(folder / "policies" / f"{name}.weights.pt", weights_only=True)
    )
    samples.assert_behaves(policy, expected(folder, "policies", name))


@pytest.mark.parametrize("name", samples.RUNS)
def test_a_run_opens_with_its_env(folder, name):
    env, policy = samples.open_run(folder / "runs" / name, name)
    stored = expected(folder, "runs", name)
    samples.assert_behaves(policy, stored)
    env.set_seed(0)
    first = samples.flat(env.reset())
    time = len(env.batch_size)
    torch.testing.assert_close(first, {key: stored["states"][key].select(time, 0) for key in first})


@pytest.mark.parametrize("name", samples.RUNS)
def test_a_run_resumes_with_its_history_and_its_optimiser(folder, name, tmp_path):
    source, _, code = samples.RUNS[name]
    run = shutil.copytree(folder / "runs" / name, tmp_path / "run")
    before = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    source = source if isinstance(source, str) else source()
    result = ts.train(source, out=run, resume=True, frames=40, lr=1e-12, **code())
    after = list(csv.DictReader((run / "metrics.csv").read_text().splitlines()))
    assert result.frames == 40
    assert [{key: row[key] for key in before[0]} for row in after[: len(before)]] == before
    # A normaliser's statistics go on following the data, so only the weights must stay.
    _, stored = samples.open_run(folder / "runs" / name, name)
    torch.testing.assert_close(list(result.policy.parameters()), list(stored.parameters()))
    assert result.policy.state_dict().keys() == stored.state_dict().keys()
    optimiser = torch.load(run / "checkpoint.pt", weights_only=True)["learner"]["optimizer"]
    assert optimiser["state"][0]["step"] == len(after)


@pytest.mark.parametrize("target", samples.EXPORTS)
def test_an_exported_model_agrees_with_its_run(folder, target):
    policy = ts.load(folder / "runs" / samples.EXPORTS[target])
    ts.verify_onnx(policy, folder / "models" / f"{target}.onnx")


def test_a_run_knows_its_missions_by_name(folder, tmp_path):
    run = shutil.copytree(folder / "runs" / "navigation_gru", tmp_path / "run")
    reordered = dict(reversed(samples.MISSIONS.items()))
    ts.train("vmas/navigation", out=run, resume=True, frames=33, missions=reordered)
    assert ts.load_env(run).mission_name(0) == "north"


@pytest.mark.parametrize("name", samples.MISSION_FILES)
def test_a_mission_file_deals_the_same_missions(folder, name):
    dealt = json.loads((folder / "missions" / "dealt.json").read_text())
    assert samples.dealt_missions(folder / "missions" / name) == dealt[name]


def test_a_run_whose_frame_stack_was_true_opens(folder, tmp_path):
    content = torch.load(folder / "runs" / "taxi" / "checkpoint.pt", weights_only=True)
    content["options"]["frame_stack"] = True
    torch.save(content, tmp_path / "checkpoint.pt")
    samples.assert_behaves(ts.load(tmp_path), expected(folder, "runs", "taxi"))


def test_a_run_resumes_by_the_call_that_began_it(folder, tmp_path):
    run = shutil.copytree(folder / "runs" / "navigation_gru", tmp_path / "run")
    task, options, _ = samples.RUNS["navigation_gru"]
    critic = "agents" if folder.name == "release_1" else True  # Format 1 ignored a global state.
    for frames in (40, 48):
        call = {**samples.TINY, **options, "frames": frames}
        assert ts.train(task, out=run, resume=True, **call).frames == frames
        assert torch.load(run / "checkpoint.pt")["options"]["central_critic"] == critic
