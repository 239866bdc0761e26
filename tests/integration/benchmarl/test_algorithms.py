"""The seven algorithms under each source of masks."""

import math

import pytest
import torch
from benchmarl.algorithms import EnsembleAlgorithmConfig, IqlConfig, IsacConfig, MasacConfig
from benchmarl.experiment import Experiment
from benchmarl.models import EnsembleModelConfig, GruConfig, SequenceModelConfig

import torchspecs as ts
from tests.integration.benchmarl.market import (
    ACTION,
    ALGORITHMS,
    MASK,
    MarketTask,
    build,
    forbid_price_4,
    mlp,
    model_that,
    not_price,
    prices_paid,
    run,
)
from torchspecs.benchmarl import masked_task


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_mask_that_the_model_writes_is_obeyed_with_finite_losses(tmp_path, algorithm):
    seen = run(tmp_path, algorithm, model=model_that(forbid_price_4))
    assert prices_paid(seen.batches[:1]) == {0, 1, 2, 3}  # The warm-up, where there is one.
    assert 4 not in prices_paid(seen.batches + seen.evaluations)
    assert seen.evaluations


def test_a_plain_experiment_ignores_that_mask(tmp_path):
    seen = run(tmp_path, "iql", model=model_that(forbid_price_4), cls=Experiment)
    assert 4 in prices_paid(seen.batches[1:])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_env_mask_rule_hook_and_model_intersect(tmp_path, algorithm):
    task, model = MarketTask(env_mask=True), model_that(forbid_price_4)
    seen = run(tmp_path, algorithm, task, model, rule=not_price(2), mask_hook=not_price(3))
    assert prices_paid(seen.batches + seen.evaluations) == {0}
    for batch in seen.batches:
        assert torch.equal(batch[MASK], batch["agents", "observation"] == 0)
        prices = batch["next", "agents", "observation"]
        assert torch.equal(batch["next"][MASK], (prices != 1) & (prices != 2))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_a_plain_experiment_obeys_a_masked_task(tmp_path, algorithm):
    seen = run(tmp_path, algorithm, masked_task(MarketTask(), not_price(4)), cls=Experiment)
    assert prices_paid(seen.batches) == {0, 1, 2, 3}


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_learns_the_best_allowed_action(tmp_path, algorithm):
    config = {
        "lr": 0.01,
        "gamma": 0.0,
        "max_n_frames": 640,
        "evaluation_interval": 640,
        "evaluation_episodes": 16,
        "on_policy_n_minibatch_iters": 6,
        "off_policy_n_optimizer_steps": 12,
        "off_policy_init_random_frames": 320,
    }
    seen = run(tmp_path, algorithm, mask_hook=not_price(4), config=config)
    paid = torch.stack(seen.evaluations[-16:])["next", "agents", "reward"]
    assert paid.max() == 3  # Without the mask it learns to take 4.
    assert paid.mean() > 2.6  # At random it earns 1.5.


def test_a_mask_from_an_env_transform_is_no_network_input(tmp_path):
    experiment = build(tmp_path, "qmix", MarketTask(env_mask=True))
    assert list(experiment.observation_spec.keys(True, True)) == [("agents", "observation")]
    assert experiment.action_mask_spec[MASK].shape == (2, 5)


def _mask_by_role(model, td):
    prices = td["agents", "observation"]
    td[MASK] = prices == 4 if model.is_critic else prices != 4


@pytest.mark.parametrize("algorithm", ["mappo", "masac"])
def test_with_one_config_for_actor_and_critic_only_the_actor_masks(tmp_path, algorithm):
    model = model_that(_mask_by_role)
    seen = run(tmp_path, algorithm, model=model, critic_model_config=model)
    assert 4 not in prices_paid(seen.batches)
    assert not model.is_critic
    experiment = build(tmp_path, algorithm, model=model)
    batch = experiment.algorithm.process_batch("agents", next(iter(experiment.collector)))
    experiment.losses["agents"](batch.reshape(-1))
    assert torch.equal(batch[MASK], batch["agents", "observation"] != 4)


def _index_an_action(model, td):
    mask = torch.ones_like(td[model.out_key], dtype=torch.bool)
    mask[..., 3] = False
    td[MASK] = mask


def test_a_model_that_cannot_be_a_critic_is_told_what_to_change(tmp_path):
    with pytest.raises(IndexError, match=r"if not self\.is_critic"):
        run(tmp_path, "mappo", model=model_that(_index_an_action))


def _forbid_all(model, td):
    td[MASK] = torch.zeros_like(td["agents", "observation"], dtype=torch.bool)


@pytest.mark.parametrize(
    "source",
    [
        {"rule": lambda td: [False] * 5},
        {"mask_hook": lambda td: [False] * 5},
        {"model": model_that(_forbid_all)},
    ],
)
def test_an_empty_row_under_masac_raises(tmp_path, source):
    with pytest.raises(ts.NoLegalActionError, match="group 'agents', agent 0"):
        run(tmp_path, "masac", **source)


def _low_logits(model, td):
    td[model.out_key] = td[model.out_key] - 20


def test_sac_takes_no_illegal_action_when_allowed_logits_are_low(tmp_path):
    seen = run(tmp_path, "isac", model=model_that(_low_logits), mask_hook=not_price(4))
    assert prices_paid(seen.batches[1:]) == {0, 1, 2, 3}


@pytest.mark.parametrize("target", ["auto", 0.125])
def test_sac_aims_at_the_entropy_of_the_allowed_actions(tmp_path, target):
    algorithm = IsacConfig.get_from_yaml()
    algorithm.target_entropy = target
    seen = run(tmp_path, algorithm, mask_hook=lambda td: td["agents", "observation"] < 2)
    expected = (
        algorithm.discrete_target_entropy_weight * math.log(2) if target == "auto" else target
    )
    assert seen.experiment.losses["agents"].target_entropy == pytest.approx(expected)


def _random_mask(td):
    prices = td["agents", "observation"]
    return (torch.rand(prices.shape) < 0.5) | (prices == 0)


def _write_random_mask(model, td):
    td[MASK] = _random_mask(td)


@pytest.mark.parametrize(
    "source", [{"mask_hook": _random_mask}, {"model": model_that(_write_random_mask)}]
)
def test_ppo_replays_a_random_mask(tmp_path, source):
    experiment = build(tmp_path, "ippo", **source)
    batch = next(iter(experiment.collector))
    replayed = experiment.group_policies["agents"].get_dist(batch.clone()).log_prob(batch[ACTION])
    torch.testing.assert_close(replayed, batch["agents", "log_prob"])


def _values_are_prices(model, td):
    td[model.out_key] = td["agents", "observation"] + 0 * td[model.out_key]


def test_a_target_obeys_the_hook(tmp_path):
    model = model_that(_values_are_prices)
    experiment = build(tmp_path, "iql", model=model, mask_hook=not_price(4))
    batch = experiment.algorithm.process_batch("agents", next(iter(experiment.collector)))
    loss = experiment.losses["agents"](batch.reshape(-1))["loss"]
    # The value equals the reward, so the error is the discounted best allowed price: 3, not 4.
    continuing = (~batch["next", "terminated"]).double().mean()
    assert loss.item() == pytest.approx(continuing.item() * (0.99 * 3) ** 2, rel=1e-5)


def test_warm_up_is_uniform_over_allowed_actions_and_then_ends(tmp_path):
    config = {
        "exploration_eps_init": 0.0,
        "exploration_eps_end": 0.0,
        "off_policy_collected_frames_per_batch": 1024,
        "off_policy_init_random_frames": 1024,
        "off_policy_n_envs_per_worker": 256,
        "max_n_frames": 2048,
        "evaluation_interval": 1024,
    }
    model = model_that(_values_are_prices)
    seen = run(tmp_path, "iql", model=model, mask_hook=not_price(4), config=config)
    counts = seen.batches[0]["next", "agents", "reward"].long().flatten().bincount()
    assert counts.tolist() == pytest.approx([512] * 4, abs=80)
    assert prices_paid(seen.batches[1:] + seen.evaluations) == {3}


@pytest.mark.parametrize("algorithm", ["qmix", "mappo", "masac"])
def test_a_group_without_a_mask_is_free_and_a_hook_may_read_it(tmp_path, algorithm):
    def hook(td):
        return (td["agents", "observation"] != 4) & (td["rivals", "observation"][..., :1, :] >= 0)

    task = MarketTask({"agents": 2, "rivals": 3})
    seen = run(tmp_path, algorithm, task, mask_hook={"agents": hook})
    assert prices_paid(seen.batches) == {0, 1, 2, 3}
    assert prices_paid(seen.batches, "rivals") == {0, 1, 2, 3, 4}
    if algorithm == "qmix":  # Each group's mixer learns from that group's reward.
        for group, buffer in seen.experiment.replay_buffers.items():
            stored = buffer[:]["next"]
            assert torch.equal(stored["reward"], stored[group, "reward"].mean(-2))


def test_a_continuous_group_trains_beside_a_masked_one(tmp_path):
    task = MarketTask({"agents": 2, "drones": 1}, continuous=["drones"])
    seen = run(tmp_path, "isac", task, mask_hook={"agents": not_price(4)})
    assert prices_paid(seen.batches) == {0, 1, 2, 3}
    assert seen.batches[0]["drones", "action"].std() > 0.4


def test_masac_with_a_critic_for_each_agent_obeys(tmp_path):
    algorithm = MasacConfig.get_from_yaml()
    algorithm.coupled_discrete_values = False
    seen = run(tmp_path, algorithm, model=model_that(forbid_price_4))
    assert prices_paid(seen.batches) == {0, 1, 2, 3}


@pytest.mark.parametrize("algorithm", ["iql", "mappo", "isac"])
def test_a_recurrent_model_obeys(tmp_path, algorithm):
    model = GruConfig.get_from_yaml()
    model.hidden_size, model.mlp_num_cells = 8, [8]
    seen = run(tmp_path, algorithm, model=model, mask_hook=not_price(4))
    assert prices_paid(seen.batches) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    "config",
    [
        {"collect_with_grad": True, "off_policy_init_random_frames": 0},
        {"share_policy_params": False},
    ],
)
@pytest.mark.parametrize("algorithm", ["iql", "ippo"])
def test_other_settings_obey(tmp_path, algorithm, config):
    seen = run(tmp_path, algorithm, model=model_that(forbid_price_4), config=config)
    assert prices_paid(seen.batches) == {0, 1, 2, 3}


def test_ensembles_and_sequences_obey(tmp_path):
    algorithms = {"agents": IsacConfig.get_from_yaml(), "rivals": IqlConfig.get_from_yaml()}
    layered = SequenceModelConfig([model_that(forbid_price_4), mlp()], intermediate_sizes=[8])
    model = EnsembleModelConfig({"agents": layered, "rivals": mlp()})
    task = MarketTask({"agents": 2, "rivals": 3})
    hook = {"rivals": not_price(0, "rivals")}
    seen = run(tmp_path, EnsembleAlgorithmConfig(algorithms), task, model, mask_hook=hook)
    assert prices_paid(seen.batches) == {0, 1, 2, 3}
    assert prices_paid(seen.batches, "rivals") == {1, 2, 3, 4}
