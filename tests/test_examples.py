from examples import dependent_actions, register_task, vmas_hook_ppo, wrap_gymnasium


def test_wrapping_taxi_avoids_every_penalty(capsys):
    assert wrap_gymnasium.main(50) == 0
    assert "took action 5; allowed:" in capsys.readouterr().out


def test_the_vmas_loop_stores_the_hooks_masks():
    batch = vmas_hook_ppo.main(batches=2, num_envs=5, steps=10)
    assert (batch["agents", "action_mask"] == vmas_hook_ppo.speed_limit(batch)).all()
    assert not batch["agents", "action_mask"].all()


def test_the_registered_lake_is_solved(tmp_path):
    assert register_task.main(tmp_path).mean_return == 1


def test_the_skirmish_shot_is_within_reach(tmp_path):
    shot = dependent_actions.main(1000, tmp_path)
    unit, target = shot["action", "unit"], shot["action", "target"]
    assert abs(shot["units"][unit] - shot["targets"][target]) <= 0.25
