"""Stops a plain `Experiment` whose warm-up would skip the mask that its model writes."""

import torch
from benchmarl.experiment import Experiment
from torchrl.envs import ExplorationType, set_exploration_type

from torchspecs._compat.benchmarl import experiment_building_its_collector, is_written_in_place
from torchspecs.errors import SetupError


def refuse_a_warm_up_without_the_model() -> None:
    """Call this while building a task's env, which is all that a plain experiment asks of us."""
    experiment = experiment_building_its_collector()
    if experiment is None or experiment.on_policy or experiment.config.restore_file is not None:
        return
    frames = experiment.config.off_policy_init_random_frames
    if frames and _writes_a_mask(experiment):
        raise SetupError(
            f"the model {experiment.model_config.associated_class().__name__} writes a mask, and"
            f" BenchMARL's own Experiment does not run it in its {frames:,} warm-up frames, so"
            " forbidden actions would be taken. Use torchspecs.benchmarl.MaskedExperiment, or"
            " MaskedBenchmark for a Benchmark, or set off_policy_init_random_frames = 0."
        )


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
