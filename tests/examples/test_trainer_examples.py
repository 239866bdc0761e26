import pytest
from optuna.trial import TrialState

from examples import from_maskable_ppo, own_game, tune_optuna, warm_start
from torchspecs.storage.folder import RunFolder

pytestmark = pytest.mark.slow


def test_the_moved_script_learns_to_schedule_from_raw_seconds(tmp_path, capsys):
    score = from_maskable_ppo.with_torchspecs(10_000, tmp_path)
    assert score.illegal_actions == 0
    assert score.figures["makespan"] == pytest.approx(-score.mean_return)
    assert score.figures["makespan"] < 6_500  # Random legal choices take about 10,900 s.
    assert "one schedule" in capsys.readouterr().out


def test_the_script_that_it_was_moved_from_runs(tmp_path, capsys):
    assert from_maskable_ppo.with_sb3(2_048, str(tmp_path)) < 0
    assert "one schedule" in capsys.readouterr().out


def test_optuna_prunes_a_poor_trial_and_its_run_is_kept(tmp_path):
    study = tune_optuna.main(trials=4, frames=4_096, episodes=128, out=tmp_path)
    pruned = min(study.get_trials(states=[TrialState.PRUNED]), key=lambda trial: trial.last_step)
    last = RunFolder(tmp_path / f"trial-{pruned.number}").history()[-1]
    assert last["frames"] == pruned.last_step < 4_096
    assert last["greedy_return"] == pruned.value < study.best_value


def test_the_own_game_is_learned_well_enough_to_beat_minimax(tmp_path):
    result = own_game.main(frames=30_000, episodes=40, out=tmp_path)
    assert (result.win_rate > 0.6, result.illegal_actions) == (True, 0)


def test_training_goes_on_from_the_cloned_heuristic(tmp_path):
    scores = warm_start.main(frames=1, out=tmp_path)
    # One batch from scratch scores about 2.19, and the heuristic 2.27.
    for name in ("clone", "after PPO"):
        assert scores[name].mean_return == pytest.approx(scores["heuristic"].mean_return, abs=0.05)
        assert scores[name].illegal_actions == 0
