"""Greedy rollouts, and gradients on fixed batches, of each trained sample.

`python -m tests.stored.recordings` records them, after a change that is meant to alter them.
"""

import torch
from torchrl.envs import ExplorationType, set_exploration_type
from torchrl.objectives import SoftUpdate

import torchspecs as ts
from tests.stored.samples import flat, nested
from tests.stored.trained import FOLDERS, RUNS, open_run

FILE = FOLDERS[0].parent.parent / "recordings.pt"
COMPARED = {"action", "action_mask", "action_log_prob", "reward", "done", "terminated", "active"}


def opened(name):
    return open_run(FOLDERS[0] / name / "run", name)


def played(env, policy, exploration):
    env.set_seed(0)
    torch.manual_seed(0)
    with torch.no_grad(), set_exploration_type(exploration):
        return env.rollout(12, policy, break_when_any_done=False)


def greedy_rollout(name):
    steps = flat(played(*opened(name), ExplorationType.DETERMINISTIC))
    return {key: value for key, value in steps.items() if COMPARED & set(key.split("."))}


def fixed_batch(name):
    """Sampled steps, as of an older policy: some of PPO's ratios are clipped."""
    steps = played(*opened(name), ExplorationType.RANDOM)
    tensors = {
        key: value + 0.3 * torch.randn(value.shape) if key.endswith("log_prob") else value
        for key, value in flat(steps).items()
        if not key.endswith(("_history", "_stamp"))
    }
    agents = {
        (*path, key): list(value.batch_size)
        for path, node in (((), steps), (("next",), steps["next"]))
        for key, value in node.items()
        if not torch.is_tensor(value) and value.ndim > steps.ndim
    }
    return {"tensors": tensors, "batch_size": list(steps.batch_size), "agents": agents}


def loss_and_gradients(name, batch):
    """The terms of the first group's loss, and the gradient of the policy's weights."""
    env, policy = opened(name)
    options = RUNS[name][1]
    algorithm = options.get("algorithm", "ppo")
    given = {key: options[key] for key in ["central_critic"] if key in options}
    group = next(iter(getattr(env, "group_map", None) or [None]))
    loss = ts.make_loss(algorithm, policy, group=group, **given)
    own = {id(weight) for weight in policy.parameters()}
    for weight in loss.parameters():
        if id(weight) not in own:  # Set by its size alone, however the critic is initialised.
            waves = 0.1 * torch.sin(torch.arange(weight.numel()) + weight.numel())
            weight.data.copy_(waves.reshape(weight.shape))
    if algorithm != "ppo":
        SoftUpdate(loss, tau=1.0).step()
    result = loss(nested(**batch))
    terms = {key: value for key, value in result.items() if key.startswith("loss")}
    sum(terms.values()).backward()
    gradients = [weight.grad for weight in policy.parameters() if weight.grad is not None]
    vector = torch.cat([gradient.flatten() for gradient in gradients])
    # Large networks are sampled, to keep the file small.
    sample = vector[:: len(vector) // 200 + 1].clone()
    terms = {key: value.detach() for key, value in terms.items()}
    return {"terms": terms, "norm": vector.norm(), "gradient": sample}


if __name__ == "__main__":
    recorded = {}
    for name in RUNS:
        batch = fixed_batch(name)
        learned = loss_and_gradients(name, batch)
        recorded[name] = {"rollout": greedy_rollout(name), "batch": batch, "learned": learned}
    torch.save(recorded, FILE)
