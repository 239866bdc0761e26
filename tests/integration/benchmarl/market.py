"""A quick BenchMARL task, users' models, and a callback that keeps what an experiment saw."""

from dataclasses import dataclass

import torch
from benchmarl.algorithms import algorithm_config_registry
from benchmarl.environments import TaskClass
from benchmarl.experiment import Callback, ExperimentConfig
from benchmarl.models import Mlp, MlpConfig
from tensordict import TensorDict
from torch import nn
from torchrl.data import Binary, Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase, Transform

from torchspecs.benchmarl import MaskedExperiment

ALGORITHMS = ["iql", "vdn", "qmix", "ippo", "mappo", "isac", "masac"]
ACTIONS, LENGTH = 5, 4
MASK, ACTION = ("agents", "action_mask"), ("agents", "action")


class Market(EnvBase):
    """Each agent sees the prices 0 to 4 in a random rotation, and is paid the one that it picks."""

    def __init__(self, batch_size, groups, continuous=()):
        super().__init__(batch_size=batch_size, device="cpu")
        self.groups, self.continuous = groups, continuous

        def by_group(entries):
            specs = {name: Composite(entries(name)).expand(n) for name, n in groups.items()}
            return Composite(specs, device="cpu").expand(self.batch_size)

        self.observation_spec = by_group(lambda _: {"observation": Unbounded((ACTIONS,))})
        self.full_reward_spec = by_group(lambda _: {"reward": Unbounded((1,))})
        self.full_action_spec = by_group(
            lambda g: {"action": Bounded(-1, 1, (2,)) if g in continuous else Categorical(ACTIONS)}
        )
        self.is_closed = False
        self.steps = 0

    def _observe(self):
        td = TensorDict(batch_size=self.batch_size, device="cpu")
        for name, n in self.groups.items():
            shift = torch.randint(ACTIONS, (*self.batch_size, n, 1))
            prices = ((torch.arange(ACTIONS) + shift) % ACTIONS).float()
            td[name] = TensorDict({"observation": prices}, prices.shape[:-1])
        return td

    def _reset(self, tensordict):
        self.steps = 0
        return self._observe()

    def _step(self, tensordict):
        self.steps += 1
        td = self._observe()
        for name in self.groups:
            prices, action = tensordict[name, "observation"], tensordict[name, "action"]
            continuous = name in self.continuous
            td[name, "reward"] = (
                action[..., :1] if continuous else prices.gather(-1, action[..., None])
            )
        return td.set("done", torch.full((*self.batch_size, 1), self.steps >= LENGTH))

    def _set_seed(self, seed):
        pass


class WritesEnvMask(Transform):
    """Forbids the price 1."""

    def _call(self, td):
        return td.set(MASK, td["agents", "observation"] != 1)

    def _reset(self, tensordict, tensordict_reset):
        return self._call(tensordict_reset)

    def transform_observation_spec(self, spec):
        spec[MASK] = Binary(ACTIONS, spec["agents", "observation"].shape, dtype=torch.bool)
        return spec


class MarketTask(TaskClass):
    """Written as BenchMARL's VMAS task is: it has no mask spec, and observes all there is."""

    def __init__(self, groups=None, continuous=(), batched=True, env_mask=False):
        super().__init__("market", {"groups": groups or {"agents": 2}})
        self.continuous, self.batched, self.env_mask = continuous, batched, env_mask

    def get_env_fun(self, num_envs, continuous_actions, seed, device):
        batch_size = (num_envs,) if self.batched else ()
        return lambda: Market(batch_size, self.config["groups"], self.continuous)

    def get_env_transforms(self, env):
        return [WritesEnvMask()] if self.env_mask else []

    def supports_continuous_actions(self):
        return bool(self.continuous)

    def supports_discrete_actions(self):
        return True

    def max_steps(self, env):
        return LENGTH

    def has_render(self, env):
        return False

    def group_map(self, env):
        return {g: [f"{g}_{i}" for i in range(n)] for g, n in self.config["groups"].items()}

    def observation_spec(self, env):
        return env.full_observation_spec_unbatched.clone()

    def action_spec(self, env):
        return env.full_action_spec_unbatched

    def info_spec(self, env):
        return None

    state_spec = action_mask_spec = info_spec

    @staticmethod
    def env_name():
        return "toys"


def not_price(price, group="agents"):
    return lambda td: td[group, "observation"] != price


def model_that(write):
    """The config of an MLP that ends its forward with `write(model, td)`."""

    class Writing(Mlp):
        def _forward(self, td):
            write(self, super()._forward(td))
            return td

    @dataclass
    class WritingConfig(MlpConfig):
        @staticmethod
        def associated_class():
            return Writing

        def __reduce__(self):
            return model_that, (write,), self.__dict__

    return mlp(WritingConfig)


def forbid_price_4(model, td):
    """As users write it: in place, on a new tensor, in the actor and the critic alike."""
    prices = td[model.agent_group, "observation"]
    mask = torch.ones(prices.shape, dtype=torch.bool)
    mask[prices == 4] = False
    td[model.agent_group, "action_mask"] = mask


def mlp(config_class=MlpConfig):
    return config_class(num_cells=[32], layer_class=nn.Linear, activation_class=nn.Tanh)


class Recorder(Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.losses, self.evaluations = [], [], []

    def on_batch_collected(self, batch):
        self.batches.append(batch.detach().clone())

    def on_train_end(self, training_td, group):
        self.losses.append(training_td)

    def on_evaluation_end(self, rollouts):
        self.evaluations += rollouts


def settings(folder, **changes):
    """Two batches of 64 frames, the first of them warm-up, and an evaluation."""
    config = ExperimentConfig.get_from_yaml()
    values = {
        "save_folder": str(folder),
        "loggers": [],
        "render": False,
        "max_n_frames": 128,
        "evaluation_interval": 128,
        "evaluation_episodes": 2,
        "on_policy_collected_frames_per_batch": 64,
        "on_policy_n_envs_per_worker": 16,
        "on_policy_minibatch_size": 64,
        "on_policy_n_minibatch_iters": 2,
        "off_policy_collected_frames_per_batch": 64,
        "off_policy_n_envs_per_worker": 16,
        "off_policy_n_optimizer_steps": 2,
        "off_policy_train_batch_size": 64,
        "off_policy_memory_size": 2048,
        "off_policy_init_random_frames": 64,
        **changes,
    }
    for name, value in values.items():
        assert hasattr(config, name), name
        setattr(config, name, value)
    return config


def build(folder, algorithm, task=None, model=None, *, cls=MaskedExperiment, config=None, **kwargs):
    if isinstance(algorithm, str):
        algorithm = algorithm_config_registry[algorithm].get_from_yaml()
    return cls(
        task=task or MarketTask(),
        algorithm_config=algorithm,
        model_config=model or mlp(),
        seed=0,
        config=settings(folder, **(config or {})),
        callbacks=[Recorder()],
        **kwargs,
    )


def run(*args, **kwargs):
    """Run an experiment, see that its losses and weights stay finite, and return its recorder."""
    experiment = build(*args, **kwargs)
    experiment.run()
    seen = experiment.callbacks[0]
    assert seen.losses
    assert all(value.isfinite().all() for td in seen.losses for value in td.values())
    assert all(p.isfinite().all() for loss in experiment.losses.values() for p in loss.parameters())
    return seen


def prices_paid(batches, group="agents"):
    """The set of prices that the group picked, by the env's own account."""
    return {int(x) for td in batches for x in td["next", group, "reward"].unique()}
