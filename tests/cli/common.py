"""What the tests of the commands share."""

import json

from tests.training.tasks import Doors

TINY = ["--frames", "16", "--num-envs", "4", "--steps", "4", "--epochs", "1"]
SHOP = "tests.cli.common:Shop"


def last_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(text.splitlines()[-1], parse_constant=refuse)


class Shop(Doors):
    """Pays a random amount, and reports a figure that is `scale` times as large."""

    def __init__(self, figure="makespan", scale=10.0):
        super().__init__()
        self.figure, self.scale = figure, scale

    def step(self, action):
        observation, _, _, _, info = super().step(action)
        paid = self.np_random.random()
        return observation, paid, True, False, {**info, self.figure: self.scale * paid}
