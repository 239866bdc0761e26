"""Keeps a stored run's networks to the inputs that they were built with."""

from collections.abc import Mapping
from typing import Any

from torchrl.data import Composite
from torchrl.envs import EnvBase

from torchspecs.envs.global_state import use_global_state
from torchspecs.observations.own_inputs import OtherMaskInfo, with_own_inputs
from torchspecs.spec.groups import groups_of
from torchspecs.torchrl.envs.wrapped import wrap
from torchspecs.torchrl.masking.action_spec import mask_info
from torchspecs.training.options import Options


def state_use(
    options: Options, resumed: Mapping[str, Any], init: Mapping[str, Any], *, own_critic: bool
) -> bool | None:
    """Whether a run reads a global state that takes time to build; None if only its user knows."""
    weights = resumed or init
    if weights and _has_state(weights["specs"]):
        return True
    if resumed:
        return False
    if options.central_critic is True or options.algorithm == "qmix":
        return True
    return None if own_critic else False


def _has_state(record: Mapping[str, Any]) -> bool:
    return "state" in record["observation_spec"]["entries"]


def inputs_for_run(
    env: EnvBase, options: Options, resumed: Mapping[str, Any], init: Mapping[str, Any]
) -> EnvBase:
    """The specs to build a run's networks on, given the checkpoints that it takes weights from.

    A new run that learns as a team gets every input, even if its critics then start untrained.
    """
    as_team = options.central_critic or options.algorithm in ("vdn", "qmix")
    if as_team and init and not resumed:
        return with_stored_observations(env, init["specs"])
    return with_stored_inputs(env, (resumed or init).get("specs"))


def with_stored_observations(env: EnvBase, record: Mapping[str, Any]) -> EnvBase:
    """`env`, less the observations that a run's networks took for bookkeeping."""
    forms = record.get("native", {})
    return with_own_inputs(env, {name: form.get("own_names", ()) for name, form in forms.items()})


def with_stored_inputs(env: EnvBase, record: Mapping[str, Any] | None) -> EnvBase:
    """`env`'s specs, less a global state and teams that a run's recorded specs lack.

    Normalisers, central critics and mixers have weights for both. The result is for building
    those, and not for stepping.
    """
    if not record:
        return env
    env = with_stored_observations(env, record)
    if "" in groups_of(env):  # A single agent's "state" is its own observation.
        return env
    had_state = _has_state(record)
    if had_state and "state" not in env.observation_spec.keys():
        use_global_state(env, True)
    hides_state = not had_state and "state" in env.observation_spec.keys()
    info = mask_info(env)
    had_teams = any(form.get("team") for form in record.get("native", {}).values())
    hides_teams = not had_teams and any(form.team for form in info.native.values())
    if hides_teams:
        forms = {name: form._replace(team=None) for name, form in info.native.items()}
        info = info._replace(native=forms)
    if hides_state:
        return wrap(env, _WithoutState(info))
    return wrap(env, OtherMaskInfo(info)) if hides_teams else env


class _WithoutState(OtherMaskInfo):
    def transform_observation_spec(self, observation_spec: Composite) -> Composite:
        del observation_spec["state"]
        return observation_spec
