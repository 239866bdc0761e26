"""Which inputs a run's networks get, where it takes its weights from a checkpoint."""

from collections.abc import Mapping
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.envs.global_state import use_global_state
from torchspecs.spec.records import from_record
from torchspecs.spec.spec import Spec
from torchspecs.storage.migrations.inputs import with_trained_inputs, with_trained_observations
from torchspecs.torchrl.spec import spec_of
from torchspecs.training.options import Options

# A checkpoint's content; empty if there is none.
Content = Mapping[str, Any]


def state_use(
    options: Options, resumed: Content, init: Content, *, own_critic: bool
) -> bool | None:
    """Whether a run reads a global state that takes time to build; None if only its user knows."""
    weights = resumed or init
    if weights and from_record(weights["specs"]).has_global_state:
        return True
    if resumed:
        return False
    if options.central_critic is True or options.algorithm == "qmix":
        return True
    return None if own_critic else False


def inputs_for_run(env: EnvBase, options: Options, resumed: Content, init: Content) -> Spec:
    """The spec to build a run's networks on.

    A new run that learns as a team gets every input, even if its critics then start untrained.
    """
    if not (resumed or init):
        return spec_of(env)
    trained = from_record((resumed or init)["specs"])
    as_team = options.central_critic or options.algorithm in ("vdn", "qmix")
    if as_team and not resumed:
        return with_trained_observations(spec_of(env), trained)
    return inputs_as_trained(env, trained)


def inputs_as_trained(env: EnvBase, trained: Spec) -> Spec:
    """The spec of `env` for weights that were `trained`. The env is told to read their state."""
    if trained.has_global_state and "state" not in env.observation_spec.keys():
        use_global_state(env, True)
    return with_trained_inputs(spec_of(env), trained)
