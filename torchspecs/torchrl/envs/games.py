"""TorchRL's own games, whose specs do not tell how they are played or paid."""

from torchrl.envs import EnvBase

from torchspecs.envs.games import Games
from torchspecs.simulators.openspiel.view import is_cooperative
from torchspecs.torchrl.envs.foreign import TorchRLEnv
from torchspecs.torchrl.internals.games import fit_legal_moves_spec, mend_open_spiel


class Chess(TorchRLEnv):
    """TorchRL's `ChessEnv`."""

    turn_problem = (
        "in ChessEnv both sides move through one action and share one reward, 1 for whoever mates,"
        " so they would learn to help each other."
        ' For self-play on the board, use ts.train("pettingzoo/chess").'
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
        self.turn_based = not env.parallel and self.is_contest
        if game.get_type().reward_model.name == "REWARDS":
            self.reward_problem = (
                f"{self.name} pays the return so far on every step, and {game} has rewards before"
                " its end, which would be counted many times. Use the task"
                f' "openspiel/{str(game).removesuffix("()")}", which pays each reward once.'
            )

    @property
    def is_contest(self) -> bool:
        return self.simulator.num_players() > 1

    def games(self) -> Games | None:
        if not self.is_contest:
            return None
        games = Games()
        games.is_cooperative = is_cooperative(self.simulator.get_game())
        return games

    @classmethod
    def adapt(cls, env: EnvBase) -> EnvBase:
        mend_open_spiel(env)
        return super().adapt(env)
