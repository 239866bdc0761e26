"""One greedy action from a raw observation and its mask: `act` against MaskablePPO's `predict`.

The peer has its 64 x 64 MLP in every case. Ours comes from `train`, so it also normalises the
observation.
"""

import tempfile
from collections.abc import Iterator

from gymnasium import spaces
from sb3_contrib import MaskablePPO

import torchspecs as ts
from benchmarks.cheap_envs import Flat, Structured
from benchmarks.harness import Result, compare
from benchmarks.scheduling_envs import Table


def no_first_action(td):
    """A hook that reads the observation: action 0 needs a positive first reading."""
    mask = td["action_mask"]
    mask[..., 0] &= td["observation"][..., 0] > 0
    return mask


def both_sides(kind, network, hook=None):
    """Our call and the peer's, on one observation."""
    with tempfile.TemporaryDirectory() as out:
        options = {"network": network, "hidden": (64, 64), "eval_episodes": 1, "progress": False}
        ts.train(kind(), frames=256, steps=256, mask_hook=hook, out=out, **options)
        policy = ts.load(out, mask_hook=hook)
    env = kind()
    is_dict = isinstance(env.observation_space, spaces.Dict)
    peer_policy = "MultiInputPolicy" if is_dict else "MlpPolicy"
    model = MaskablePPO(peer_policy, kind(), policy_kwargs={"net_arch": [64, 64]}, device="cpu")
    observation, mask = env.reset(seed=0)[0], env.action_masks()

    def predict() -> object:
        return model.predict(observation, action_masks=mask, deterministic=True)

    return lambda: policy.act(observation, mask), predict


# The name, the env, our network, our hook, and the target.
CASES = (
    ("Box observation", Flat, "mlp", None, 2),
    ("dict observation, MultiDiscrete", Structured, "mlp", None, 2),
    ("a hook", Flat, "mlp", no_first_action, 1),
    ("CandidateNet, a table of 15 jobs", Table, "candidates", None, 1),
    ('network="auto", dict observation, MultiDiscrete', Structured, "auto", None, 1),
)


def run() -> Iterator[Result]:
    for name, *settings, target in CASES:
        ours, predict = both_sides(*settings)
        yield compare(f"act, {name}", ours, {"MaskablePPO.predict": predict}, target=target)
