"""Keeps a stored run's networks to the inputs that they were built with."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torchrl.envs import EnvBase

from torchspecs.envs.global_state import use_global_state
from torchspecs.spec.groups import groups_of
from torchspecs.spec.spec import Spec
from torchspecs.torchrl.spec import spec_of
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
) -> Spec:
    """The specs to build a run's networks on, given the checkpoints that it takes weights from.

    A new run that learns as a team gets every input, even if its critics then start untrained.
    """
    as_team = options.central_critic or options.algorithm in ("vdn", "qmix")
    if as_team and init and not resumed:
        return with_stored_observations(spec_of(env), init["specs"])
    return with_stored_inputs(env, (resumed or init).get("specs"))


def with_stored_observations(spec: Spec, record: Mapping[str, Any]) -> Spec:
    """`spec`, less the observations that a run's networks took for bookkeeping."""
    forms = record.get("native", {})
    return spec.with_own_names({name: form.get("own_names", ()) for name, form in forms.items()})


def with_stored_inputs(env: EnvBase, record: Mapping[str, Any] | None) -> Spec:
    """`env`'s specs, less a global state and teams that a run's recorded specs lack.

    Normalisers, central critics and mixers have weights for both.
    """
    if not record:
        return spec_of(env)
    if "" in groups_of(env):  # A single agent's "state" is its own observation.
        return with_stored_observations(spec_of(env), record)
    had_state = _has_state(record)
    if had_state and "state" not in env.observation_spec.keys():
        use_global_state(env, True)
    spec = with_stored_observations(spec_of(env), record)
    if not any(form.get("team") for form in record.get("native", {}).values()):
        native = {name: form._replace(team=None) for name, form in spec.native.items()}
        spec = replace(spec, native=native)
    if not had_state and "state" in spec.observation_spec.keys():
        observations = spec.observation_spec.clone()
        del observations["state"]
        spec = replace(spec, observation_spec=observations)
    return spec
