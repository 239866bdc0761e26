"""Stand-ins for the Unity player, under the real classes of mlagents_envs."""

import io
import random

import numpy as np
from mlagents_envs.base_env import (
    ActionSpec,
    BaseEnv,
    BehaviorSpec,
    DecisionSteps,
    DimensionProperty,
    ObservationSpec,
    ObservationType,
    TerminalSteps,
)
from mlagents_envs.communicator_objects.agent_info_pb2 import AgentInfoProto
from mlagents_envs.communicator_objects.brain_parameters_pb2 import (
    ActionSpecProto,
    BrainParametersProto,
)
from mlagents_envs.communicator_objects.command_pb2 import RESET
from mlagents_envs.communicator_objects.observation_pb2 import PNG, ObservationProto
from mlagents_envs.communicator_objects.unity_output_pb2 import UnityOutputProto
from mlagents_envs.environment import UnityEnvironment
from mlagents_envs.mock_communicator import MockCommunicator
from PIL import Image


def unity_over(communicator):
    """A real UnityEnvironment that talks to `communicator`, and opens no port."""

    class Unity(UnityEnvironment):
        _get_communicator = staticmethod(lambda *arguments: communicator)

    return Unity()


class Arena(MockCommunicator):
    """A player whose agents earn up to 1 a decision, for matching a cue that they observe.

    Agent `i` decides every `periods[i]` steps, and its episode has 4 decisions. Half the time the
    mask forbids the cue, and the next choice pays; the observation does not show which.
    """

    NAME = "Runner?team=0"

    def __init__(self, periods=(1, 1, 2), camera=False):
        super().__init__()
        self.periods, self.camera = dict(enumerate(periods, start=10)), camera
        self.random, self.illegal, self.decisions, self.alive = random.Random(0), 0, 0, True

    def initialize(self, inputs, poll_callback=None):
        output = super().initialize(inputs)
        output.rl_initialization_output.ClearField("brain_parameters")
        return output

    def exchange(self, inputs, poll_callback=None):
        if not self.alive:
            return None
        output = UnityOutputProto()
        infos = output.rl_output.agentInfos[self.NAME].value
        if inputs.rl_input.command == RESET:
            actions = ActionSpecProto(
                num_continuous_actions=1, num_discrete_actions=2, discrete_branch_sizes=[4, 2]
            )
            brain = BrainParametersProto(brain_name=self.NAME, action_spec=actions)
            output.rl_initialization_output.brain_parameters.append(brain)
            self.clock, self.asked = 0, {}
            self.moves, self.owed = dict.fromkeys(self.periods, 0), dict.fromkeys(self.periods, 0)
        given = inputs.rl_input.agent_actions[self.NAME].value
        for (agent, (cue, allowed)), action in zip(self.asked.items(), given, strict=True):
            first, second = action.discrete_actions
            self.illegal += not (allowed[first] and allowed[4 + second])
            self.decisions += 1
            self.owed[agent] += first == (cue if allowed[cue] else cue + 1)
            self.moves[agent] += 1
            if self.moves[agent] == 4:
                infos.append(self._info(agent, 0, done=True))
                self.moves[agent] = 0
        self.asked = {}
        for agent, period in self.periods.items():
            if self.clock % period == 0:
                cue, allowed = (
                    self.random.randrange(2),
                    [self.random.random() < 0.5 for _ in "123456"],
                )
                allowed[cue + 1] = allowed[4 + cue] = True
                self.asked[agent] = cue, allowed
                infos.append(self._info(agent, cue, action_mask=[not x for x in allowed]))
        self.clock += 1
        return output

    def _info(self, agent, cue, **fields):
        data = ObservationProto.FloatData(data=[cue, 1 - cue])
        observations = [ObservationProto(shape=[2], float_data=data)]
        if self.camera:
            png = io.BytesIO()
            Image.new("RGB", (24, 20), (255, 51 * cue, 0)).save(png, "PNG")
            picture = {"compressed_data": png.getvalue(), "compression_type": PNG}
            observations.insert(0, ObservationProto(shape=[3, 20, 24], **picture))
        reward, self.owed[agent] = self.owed[agent], 0
        return AgentInfoProto(id=agent, reward=reward, observations=observations, **fields)


def behaviour(continuous=0, branches=(3,), shapes=((1,),)):
    sensors = [
        ObservationSpec(shape, (DimensionProperty.NONE,) * len(shape), ObservationType.DEFAULT, "")
        for shape in shapes
    ]
    return BehaviorSpec(sensors, ActionSpec(continuous, branches))


class Scripted(BaseEnv):
    """Plays frames, then the last for ever. A frame is `{behaviour: {"decide": ..., "end": ...}}`.

    Those are lists of ids; "cut" lists the ends that are interruptions, and "forbidden" is Unity's
    mask. In frame `t`, agent `i` observes and earns `100 t + i` on deciding, and minus that on
    ending; its group earns 0.5.
    """

    def __init__(self, frames, **behaviours):
        self.frames, self.specs = frames, behaviours or {"A": behaviour()}
        self.time, self.known, self.actions, self.closed = 0, {}, [], 0

    @property
    def behavior_specs(self):
        return self.known

    def frame(self):
        return self.frames[min(self.time, len(self.frames) - 1)]

    def reset(self):
        self.time = -1
        self.step()

    def step(self):
        self.time += 1
        self.known.update({name: self.specs[name] for name in self.frame()})

    def close(self):
        self.closed += 1

    def get_steps(self, name):
        events, spec = self.frame().get(name, {}), self.specs[name]

        def common(kind, sign):
            ids = np.array(events.get(kind, []), np.int32)
            values = (sign * (100 * self.time + ids)).astype(np.float32)
            obs = [np.multiply.outer(values, np.ones(s.shape, "f")) for s in spec.observation_specs]
            groups = {"group_id": ids * 0, "group_reward": np.full(len(ids), 0.5, np.float32)}
            return {"obs": obs, "reward": values, "agent_id": ids, **groups}

        masks = [np.array(branch, bool) for branch in events.get("forbidden", [])] or None
        cut = np.isin(events.get("end", []), events.get("cut", []))
        return (
            DecisionSteps(**common("decide", 1), action_mask=masks),
            TerminalSteps(**common("end", -1), interrupted=cut),
        )

    def set_actions(self, name, action):
        ids = self.frame()[name]["decide"]
        self.specs[name].action_spec._validate_action(action, len(ids), name)
        self.actions.append((name, ids, action))

    def set_action_for_agent(self, name, agent_id, action):
        raise AssertionError("actions should go as one batch")
