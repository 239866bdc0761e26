"""What users put into one file beside a policy, or in place of one.

`python -m tests.stored.parts FILE` writes them with the installed torchspecs. Never rewrite an old
file of `tests/data/parts`. Pickles refer to the classes and functions here by name.
"""

import sys
from pathlib import Path

import cloudpickle
import torch
from torch import nn
from torchrl.envs import TicTacToeEnv

import torchspecs as ts
from tests.stored import samples, trained
from torchspecs.tasks.registry import find_task

RELEASE_2 = Path(__file__).parent.parent / "data" / "parts" / "release_2.pt"
# A BenchMARL folder holds its task.
TASKS = ("gym/Taxi-v4", "openspiel/kuhn_poker", "pettingzoo/tictactoe", "vmas/navigation")


class Reconstruction(nn.Module):
    def __init__(self, env):
        super().__init__()
        self.encoder = ts.ObservationEncoder(env)
        self.decoder = ts.ObservationDecoder(env)

    def forward(self, td):
        return self.decoder.loss(self.encoder(td), td)


class Annotated(ts.MaskedPolicy):
    def __init__(self, env):
        super().__init__(env, nn.Linear(1, 4))
        self.fields = ["north"]
        self._groups = 3


def doubled(module, inputs, output):
    return 2 * output


def hooked_inside(env):
    encoder = ts.ObservationEncoder(env)
    encoder.vectors.register_forward_hook(doubled)
    return nn.Sequential(encoder, nn.Linear(encoder.out_features, 4))


def net_that_knows_its_policy(env):
    net = nn.Linear(1, 4)
    net.owners = [ts.MaskedPolicy(env, net)]
    return net


# Our networks outside any policy: each one's env, and how a user builds it.
NETWORKS = {
    "images": (samples.camera, ts.ObservationEncoder),
    "reconstruction": (lambda: ts.with_mask(trained.TABLES()), Reconstruction),
    "rows": (lambda: ts.with_mask(trained.TABLES()), lambda env: ts.CandidateNet(env, hidden=[4])),
    "board": (lambda: ts.with_mask(trained.BOARD()), lambda env: ts.GridNet(env, hidden=[4])),
}


def first_state(env):
    env.set_seed(0)
    return env.reset()


def write(file):
    torch.manual_seed(0)
    content = {"tasks": {name: cloudpickle.dumps(find_task(name)[1]) for name in TASKS}}
    for name, (make_env, make_network) in NETWORKS.items():
        network = make_network(env := make_env())
        content[name] = network, network(first_state(env)).detach()
    env = samples.ring()
    policy = ts.MaskedPolicy(env, hooked_inside(env))
    content["hooked_inside"] = policy, samples.behaviour(env, policy)
    net = net_that_knows_its_policy(env)
    content["back_reference"] = net, samples.behaviour(env, net.owners[0])
    content["subclass"] = Annotated(env)
    # TorchRL's modules hold such a spec, which noted that the env's "mask" was not adopted.
    content["doubted_spec"] = ts.with_mask(TicTacToeEnv()).full_action_spec
    policy = ts.MaskedPolicy(env, nn.Linear(1, 4))
    loss = ts.make_loss("ppo", policy, hidden=(2,))
    content["loss"] = policy, loss, loss.state_dict()
    file.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, file)


if __name__ == "__main__":
    from tests.stored import parts  # Pickles must name this module, not __main__.

    parts.write(Path(sys.argv[1]))
