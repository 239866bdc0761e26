"""One greedy action from a raw observation and its mask: `act` against MaskablePPO's `predict`.

Both have a 64 x 64 network. Ours comes from `train`, so it also normalises the observation.
"""

import tempfile
from collections.abc import Iterator

from sb3_contrib import MaskablePPO

import torchspecs as ts
from benchmarks.cheap_envs import Flat, Structured
from benchmarks.harness import Result, compare


def one_action(name: str, kind: type[Flat], peer_policy: str) -> Result:
    with tempfile.TemporaryDirectory() as out:
        options = {"network": "mlp", "hidden": (64, 64), "eval_episodes": 1, "progress": False}
        ts.train(kind(), frames=256, steps=256, out=out, **options)
        policy = ts.load(out)
    model = MaskablePPO(peer_policy, kind(), policy_kwargs={"net_arch": [64, 64]}, device="cpu")
    env = kind()
    observation, mask = env.reset(seed=0)[0], env.action_masks()

    def predict() -> object:
        return model.predict(observation, action_masks=mask, deterministic=True)

    peers = {"MaskablePPO.predict": predict}
    return compare(name, lambda: policy.act(observation, mask), peers, target=2)


def run() -> Iterator[Result]:
    yield one_action("act, Box observation", Flat, "MlpPolicy")
    yield one_action("act, dict observation, MultiDiscrete", Structured, "MultiInputPolicy")
