"""TorchRL's own games, whose specs do not tell how they are played or paid."""

from torchrl.envs import EnvBase

from torchspecs._compat.torchrl_games import fit_legal_moves_spec, mend_open_spiel
from torchspecs.envs.torchrl_envs import TorchRLEnv


class Chess(TorchRLEnv):
    """TorchRL's `ChessEnv`."""

    reward_problem = (
        "In ChessEnv both sides move through one action and share one reward, 1 for whoever mates,"
        " so they learn to help each other. It gives the board as text, which the default network"
        ' does not read. For self-play on the board, use ts.train("pettingzoo/chess").'
    )

    @classmethod
    def adapt(cls, env: EnvBase) -> EnvBase:
        fit_legal_moves_spec(env)
        return super().adapt(env)


class OpenSpiel(TorchRLEnv):
    """TorchRL's `OpenSpielWrapper` or `OpenSpielEnv`."""

    def __init__(self, env: EnvBase) -> None:
        super().__init__(env)
        game = self.simulator.get_game()
        self.turn_based = not env.parallel and game.num_players() > 1
        if game.get_type().reward_model.name == "REWARDS":
            self.reward_problem = (
                f"{self.name} pays the return so far on every step, and {game} has rewards before"
                " its end, which are then counted many times. Use the task"
                f' "openspiel/{game.get_type().short_name}", which pays each reward once.'
            )

    @classmethod
    def adapt(cls, env: EnvBase) -> EnvBase:
        mend_open_spiel(env)
        return super().adapt(env)
