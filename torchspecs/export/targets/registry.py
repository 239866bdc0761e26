"""Picks a target, and prepares a policy for tracing and verifying."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torchrl.modules import set_recurrent_mode

from torchspecs.errors import ExportError, SetupError, UnknownNameError, unknown_name
from torchspecs.export.graph.ports import Ports
from torchspecs.export.graph.teammates import reads_active_teammates
from torchspecs.export.targets.base import Settings, Target
from torchspecs.export.targets.generic import Generic
from torchspecs.export.targets.godot import Godot
from torchspecs.export.targets.unity import Unity
from torchspecs.torchrl.policies.base import PolicyBase, actor_of, with_actor

TARGETS: dict[str, type[Target]] = {"generic": Generic, "unity": Unity, "godot": Godot}


def require_policy(policy: object) -> None:
    """Raise unless `policy` is one of ours, with all its weights."""
    if not isinstance(policy, PolicyBase):
        raise SetupError(
            f"expected a MaskedPolicy or MaskedQPolicy, got a {type(policy).__name__}. Wrap a net"
            " with ts.MaskedPolicy(env, net), or read a run's policy with ts.load(run_folder)."
            " Give the function of a MaskHook to the policy as `mask_hook`, or the model lacks it."
        )
    if any(map(torch.nn.parameter.is_lazy, policy.parameters())):
        raise SetupError("the net has lazy layers without weights yet. Run the policy once first.")


def _make_target(policy: PolicyBase, settings: Settings, native: bool) -> Target:
    """The target that `settings` name, fit to the policy."""
    if settings.target not in TARGETS:
        raise UnknownNameError(unknown_name("target", settings.target, TARGETS))
    for option in ("logits", "agent_axis"):
        if getattr(settings, option) and settings.target != "generic":
            raise SetupError(
                f"{option}=True is for the generic target; the {settings.target} target's inputs"
                " and outputs are fixed by the engine."
            )
    if settings.action_order and settings.target != "godot":
        raise SetupError(
            f"action_order is for the godot target; the {settings.target} target keeps the"
            " policy's order. Leave it out."
        )
    ports = Ports(policy, agent_axis=settings.agent_axis, native=native)
    target = TARGETS[settings.target](ports, settings)
    with _user_errors_explained():
        if not reads_active_teammates(ports):
            return target
    if not settings.agent_axis:
        raise ExportError(
            f"a hook or the net reads {ports.group.active_key!r} of other agents, and a row of this"
            ' model is one agent. Export with target="generic" and agent_axis=True, which makes it'
            " an input, or put what is needed into each agent's observation."
        )
    ports = Ports(policy, agent_axis=True, native=native, with_active=True)
    return TARGETS[settings.target](ports, settings)


@contextmanager
def _user_errors_explained() -> Iterator[None]:
    try:
        yield
    except ExportError:
        raise
    except Exception as error:  # The user's code meets states that it has not met before.
        raise ExportError(
            f"the net or a hook failed on random states: {type(error).__name__}:"
            f" {error!s:.300}\nTo be exported, each must take a batch of any size, with any"
            " observations that the env's specs allow, and read no other entry."
        ) from error


@contextmanager
def prepared_target(
    policy: PolicyBase, settings: Settings, *, native: bool = True
) -> Iterator[Target]:
    """The target for one group's policy, with the errors of user code explained.

    Its policy is in eval mode, in float32 on the CPU, and raises no error for an empty row. The
    policy and torch's random state are restored afterwards. `native` is as for `Ports`.
    """
    actor = actor_of(policy, settings.group)
    view = with_actor(policy, actor.for_export(actor.group.agent_shape))
    tensors = list(chain(view.parameters(), view.buffers()))
    if any(not t.is_cpu or (t.is_floating_point() and t.dtype != torch.float32) for t in tensors):
        view = copy.deepcopy(view).cpu().float()
    modes = [(module, module.training) for module in view.modules()]
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]), set_recurrent_mode(False):
            torch.default_generator.manual_seed(0)
            target = _make_target(view.eval(), settings, native)
            with _user_errors_explained():
                yield target
    finally:
        for module, training in modes:
            module.training = training
