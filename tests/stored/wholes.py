"""Policies that users have changed or built around our networks, saved whole.

`python -m tests.stored.wholes FOLDER` writes them with the installed torchspecs. Run it once for
each pickle format, into a new folder of `tests/data/wholes`. Never rewrite an old set.
Pickles refer to the classes and functions of this file by name, so those names must stay.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from gymnasium import spaces
from tensordict.nn import TensorDictSequential
from torch import nn

import torchspecs as ts
from tests.stored import samples
from tests.toys import Bandit

SETS = sorted((Path(__file__).parent.parent / "data" / "wholes").glob("*"))


class Tempered(ts.MaskedQPolicy):
    def __init__(self, env):
        super().__init__(env, nn.Linear(1, 4), epsilon=0.25, mask_hook=samples.LearnedHook(1, 4))
        self.shift = nn.Parameter(torch.ones(()))
        self._scale = 2

    def forward(self, tensordict):
        tensordict["observation"] = tensordict["observation"] * self._scale + self.shift
        return super().forward(tensordict)


class Autoencoder(nn.Module):
    def __init__(self, env):
        super().__init__()
        self.encoder = ts.ObservationEncoder(env)
        self.decoder = ts.ObservationDecoder(env)
        self.head = nn.Linear(self.encoder.out_features, 4)

    def forward(self, td):
        features = self.encoder(td)
        return self.head(features) + self.decoder(features)["observation"]


def no_whisper(td):
    return torch.arange(27) != 0


def wide():
    return ts.with_mask(Bandit(spaces.Box(-1e10, 1e10, (2,)), length=5))


def hooked_groups(env):
    policy = samples.POLICIES["groups"][1](env)
    return TensorDictSequential(ts.MaskHook(env, {"speaker": no_whisper}), policy)


def tables():
    from tests.stored.trained import TABLES  # The first release could not import this.

    return ts.with_mask(TABLES())


def trained(make_options, env):
    """A policy, and the env that it acts in."""
    with TemporaryDirectory() as out:
        result = ts.train(env, out=out, **{**samples.TINY, **make_options(env)})
        return result.policy, ts.load_env(out, env=env)


def own_candidates(env):
    net, critic = (ts.CandidateNet(env, "jobs", hidden=(4, 4)) for _ in range(2))
    return {"net": nn.Sequential(net, nn.Tanh()), "critic": critic}


def own_q_networks(env):
    return {"algorithm": "sac", "critic": nn.Linear(1, 4), "normalize": True}


# Each policy's env, and how a user builds it.
OF_EVERY_RELEASE = {
    "subclass": (samples.ring, Tempered),
    "autoencoder": (samples.ring, lambda env: ts.MaskedPolicy(env, Autoencoder(env))),
    "wide_bounds": (wide, lambda env: ts.MaskedPolicy(env, nn.Linear(2, 4))),
    "hooked_groups": (samples.POLICIES["groups"][0], hooked_groups),
    "renamed_dependent": samples.POLICIES["renamed_dependent"],
}
POLICIES = OF_EVERY_RELEASE | {
    "own_candidates": (tables, partial(trained, own_candidates)),
    "own_q_networks": (samples.ring, partial(trained, own_q_networks)),
    "lstm": (samples.ring, partial(trained, lambda env: {"recurrent": "lstm"})),
    "default": (samples.ring, partial(trained, lambda env: {})),
}


def critics_of(policy):
    return [actor.critic.state_dict() for actor in policy._actors.values()]


def write(folder):
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    expected = {}
    for name in POLICIES if hasattr(ts, "CandidateNet") else OF_EVERY_RELEASE:
        make_env, make_policy = POLICIES[name]
        env = make_env()
        policy, env = (make_policy(env), env) if name in OF_EVERY_RELEASE else make_policy(env)
        torch.save(policy, folder / f"{name}.pt")
        expected[name] = samples.behaviour(env, policy)
        if name not in OF_EVERY_RELEASE:
            expected[name]["critics"] = critics_of(policy)
    torch.save(expected, folder / "expected.pt")


if __name__ == "__main__":
    from tests.stored import wholes  # Pickles must name this module, not __main__.

    wholes.write(Path(sys.argv[1]))
