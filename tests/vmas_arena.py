"""A user's own VMAS scenario. It has missions and deaths, and counts the moves of the dead."""

import torch
from vmas.simulator.core import Agent, World
from vmas.simulator.scenario import BaseScenario

GOALS = {"left": [-0.5, 0.0], "right": [0.5, 0.0], "up": [0.0, 0.5]}
LIFETIMES = (2, 4, 99)


class Arena(BaseScenario):
    """Agent `i` dies after `LIFETIMES[i]` steps. It then sees and is paid `junk`."""

    def make_world(self, batch_dim, device, junk=0.0):
        world = World(batch_dim, device)
        for index, lifetime in enumerate(LIFETIMES):
            world.add_agent(agent := Agent(f"agent_{index}", collide=False))
            agent.lifetime, agent.goal = lifetime, torch.zeros(batch_dim, 2)
        self.age, self.junk, self.moves_of_the_dead = torch.zeros(batch_dim), junk, 0
        return world

    def reset_world_at(self, env_index=None):
        self.age[slice(None) if env_index is None else env_index] = 0
        for agent in self.world.agents:
            count = self.world.batch_dim if env_index is None else 1
            agent.set_pos(torch.rand(count, 2) * 0.1, batch_index=env_index)

    def process_action(self, agent):
        self.moves_of_the_dead += int(agent.action.u[self.marked_dead(agent)].count_nonzero())

    def post_step(self):
        self.age += 1

    def marked_dead(self, agent):
        return self.age >= agent.lifetime

    def observation(self, agent):
        seen = torch.cat([agent.state.pos, agent.goal], -1)
        return seen.masked_fill(self.marked_dead(agent).unsqueeze(-1), self.junk)

    def reward(self, agent):
        progress = (agent.state.vel * agent.goal).sum(-1)
        return progress.masked_fill(self.age > agent.lifetime, self.junk)


def set_goals(simulator, assignment):
    for agent in simulator.agents:
        agent.goal[assignment.env_index] = torch.tensor(assignment[agent.name])


def never_rests(td):
    """It forbids the only action of the dead."""
    return torch.arange(9) > 0
