"""Keeps the networks of an earlier run to the inputs that its weights were trained with.

Later releases gave networks more: observations that are named like bookkeeping, a PettingZoo env's
global state, and what the other groups of a team observe.
"""

from dataclasses import replace

from torchspecs.spec.spec import Spec


def with_trained_observations(env: Spec, trained: Spec) -> Spec:
    """`env`, less the observations that the trained networks took for bookkeeping."""
    return env.with_own_names({name: form.own_names for name, form in trained.native.items()})


def with_trained_inputs(env: Spec, trained: Spec) -> Spec:
    """The same, and less a global state and teams that `trained` lacks.

    Normalisers, central critics and mixers have weights for both.
    """
    env = with_trained_observations(env, trained)
    if not any(form.team for form in trained.native.values()):
        native = {name: form._replace(team=None) for name, form in env.native.items()}
        env = replace(env, native=native)
    if env.has_global_state and not trained.has_global_state:
        observations = env.observation_spec.clone()
        del observations["state"]
        env = replace(env, observation_spec=observations)
    return env
