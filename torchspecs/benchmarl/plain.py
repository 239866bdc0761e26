"""Stops a plain `Experiment` that would skip the mask which its model writes."""

import torch
from benchmarl.experiment import Experiment
from benchmarl.models.common import Model
from torchrl.envs import ExplorationType, set_exploration_type

from torchspecs.benchmarl.internals import experiment_building_its_collector, is_written_in_place
from torchspecs.errors import SetupError


def refuse_a_skipped_model_mask() -> None:
    """Call this while building a task's env, which is all that a plain experiment asks of us."""
    experiment = experiment_building_its_collector()
    if experiment is None or experiment.config.restore_file is not None:
        return
    name = experiment.model_config.associated_class().__name__
    if experiment.model_config.is_critic and _writes_only_as_an_actor(experiment):
        raise SetupError(
            f"the model {name} writes its mask only where `is_critic` is False, and BenchMARL has"
            " set that on the actor too, as they share one config. Use"
            " torchspecs.benchmarl.MaskedBenchmark or MaskedExperiment, or pass a new config as"
            " `model_config` and another as `critic_model_config`."
        )
    frames = 0 if experiment.on_policy else experiment.config.off_policy_init_random_frames
    if frames and _writes_a_mask(experiment):
        raise SetupError(
            f"the model {name} writes a mask, and BenchMARL's own Experiment does not run it in"
            f" its {frames:,} warm-up frames, so forbidden actions would be taken. Use"
            " torchspecs.benchmarl.MaskedBenchmark or MaskedExperiment, or set"
            " off_policy_init_random_frames = 0."
        )


def _writes_only_as_an_actor(experiment: Experiment) -> bool:
    if _writes_a_mask(experiment):
        return False
    models = [each for each in experiment.policy.modules() if isinstance(each, Model)]
    marked = [model for model in models if model.is_critic]
    for model in marked:
        model.is_critic = False
    try:
        return _writes_a_mask(experiment)
    finally:
        for model in marked:
            model.is_critic = True


def _writes_a_mask(experiment: Experiment) -> bool:
    td = experiment.test_env.fake_tensordict().to(experiment.config.train_device)
    keys = experiment.action_mask_spec.keys(True, True)
    masks = {key: torch.ones_like(td.get(key)) for key in keys}
    td.update(masks)
    with (
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        set_exploration_type(ExplorationType.DETERMINISTIC),
    ):
        td = experiment.policy(td)
    return any(td.get(key) is not mask or is_written_in_place(mask) for key, mask in masks.items())
