from tests.networks.shaped_envs import Auction

TASK = "tests.networks.shaped_envs:Auction"
SHORT = ["--frames", "32", "--num-envs", "2", "--eval-episodes", "2", "--out", "run"]


def test_train_says_which_network_it_chose(cli):
    cli("train", TASK, *SHORT)
    assert "Network: candidates ('observation' has a row for each thing to choose)." in cli.err
    cli("train", TASK, *SHORT, "--overwrite", "--network", "MLP")
    assert "Network: mlp (as asked)." in cli.err


def test_eval_takes_more_rows_and_keeps_the_other_env_arguments(cli, monkeypatch):
    cli("train", TASK, *SHORT, "--env-arg", "no_op=first")
    played, step = set(), Auction.step

    def watched(env, action):
        played.add((env.offers, env.no_op))
        return step(env, action)

    monkeypatch.setattr(Auction, "step", watched)
    cli("eval", "run", "--task", TASK, "--episodes", "2", "--env-arg", "offers=20")
    assert played == {(20, "first")}
