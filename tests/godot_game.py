"""A stand-in for a Godot game: the Sync node's side of the protocol, and a small game on it.

It needs only the standard library, and runs as a program too, taking the plugin's arguments.
"""

import contextlib
import json
import math
import random
import socket
import sys
import threading
import time

SPACES = {
    # Not in alphabetical order, which a sorted dict would impose.
    "10+5": {"turn": (10, "discrete"), "item": (5, "discrete")},
    "2+2c": {"jump": (2, "discrete"), "aim": (2, "continuous")},
    "1c+10": {"throttle": (1, "continuous"), "gear": (10, "discrete")},
}


class Controller:
    """An AIController. Each step pays up to 1, for matching a cue that the agent observes.

    Half the time the mask forbids the cue of a discrete action, and the next choice is the one
    that pays. The observation does not show that, so only a masked policy can earn it all.
    """

    policy_name = "shared_policy"

    def __init__(self, space="10+5", length=4, seed=0, image=False):
        self.space, self.length, self.image = SPACES[space], length, image
        self.random = random.Random(seed)
        self.reward, self.done, self.illegal, self.resets, self.actions = 0.0, False, 0, 0, []
        self.reset()

    def reset(self):
        self.steps = 0
        self.deal()

    def deal(self):
        self.cue, self.allowed = self.random.randrange(2), {}
        for name, (size, kind) in self.space.items():
            if kind == "discrete":
                self.allowed[name] = [self.random.random() < 0.5 for _ in range(size)]
                self.allowed[name][(self.cue + 1) % size] = True

    def get_action_space(self):
        return {name: {"size": n, "action_type": kind} for name, (n, kind) in self.space.items()}

    def get_obs_space(self):
        space = {"obs": {"size": [3], "space": "box"}}
        if self.image:
            space["camera_2d"] = {"size": [3, 4, 5], "space": "box"}
        size = sum(map(len, self.allowed.values()))
        return {**space, "action_mask": {"size": [size], "space": "box"}}

    def get_obs(self):
        obs = {"obs": [self.cue, 1 - self.cue, self.steps / 8]}
        if self.image:
            obs["camera_2d"] = bytes(range(self.steps, self.steps + 60)).hex()
        return {**obs, "action_mask": [float(x) for row in self.allowed.values() for x in row]}

    def best(self, name):
        return self.cue if self.allowed[name][self.cue] else (self.cue + 1) % self.space[name][0]

    def set_action(self, action):
        self.actions.append(action)
        for name, (size, kind) in self.space.items():
            if kind == "discrete":
                self.illegal += not self.allowed[name][action[name]]
                score = action[name] == self.best(name)
            else:
                assert len(action[name]) == size
                score = 1 - sum(abs(x - (self.cue - 0.5)) for x in action[name]) / size
            self.reward += score / len(self.space)
        self.steps += 1
        self.done = self.steps == self.length
        self.reset() if self.done else self.deal()

    def get_done(self):
        return self.done

    def set_done_false(self):
        self.done = False

    def zero_reward(self):
        self.reward = 0.0

    def illegal_count(self):
        return self.illegal


def argmax_from(start, logits):
    """The plugin's argmax. It starts from -inf since September 2025, and from 0 before."""
    return logits.index(max(logits)) if max(logits) > start else 0


def plugin_actions(output, action_space, start=-math.inf):
    """One agent's actions, taken from a model's `output` by the rules of the plugin."""
    kinds = {entry["action_type"] for entry in action_space.values()}
    total = sum(entry["size"] for entry in action_space.values())
    stride = 1 if kinds == {"continuous"} and total == len(output) else 2
    actions = {}
    for name, entry in action_space.items():
        block = output[: entry["size"]]
        if entry["action_type"] == "discrete":
            actions[name], output = argmax_from(start, block), output[len(block) :]
        else:
            actions[name] = [min(max(value, -1), 1) for value in block]
            output = output[stride * len(block) :]
    assert not output
    return actions


def framed(body):
    return len(body).to_bytes(4, "little") + body


class Game:
    """The Sync node. `tamper(game, reply)` may change a reply, or return bytes to send for it."""

    def __init__(self, agents, tamper=None):
        self.agents, self.tamper, self.received = agents, tamper, []

    def play(self, port):
        self.socket = _connect(port)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with self.socket, self.socket.makefile("rb") as stream, contextlib.suppress(OSError):
            while header := stream.read(4):
                message = json.loads(stream.read(int.from_bytes(header, "little")))
                self.received.append(message)
                if message["type"] == "close":
                    return
                if reply := getattr(self, f"on_{message['type']}")(message):
                    raw = self.tamper and self.tamper(self, reply)
                    sent = raw if isinstance(raw, bytes) else framed(json.dumps(reply).encode())
                    self.socket.sendall(sent)

    def start(self):
        """Play in a thread, and return the free loopback port on which to listen for it."""
        port = free_port()
        self.thread = threading.Thread(target=self.play, args=(port,), daemon=True)
        self.thread.start()
        return port

    def on_handshake(self, message):
        assert (message["major_version"], message["minor_version"]) == ("0", "7")

    def on_env_info(self, message):
        return {
            "type": "env_info",
            "observation_space": [agent.get_obs_space() for agent in self.agents],
            "action_space": [agent.get_action_space() for agent in self.agents],
            "n_agents": len(self.agents),
            "agent_policy_names": [agent.policy_name for agent in self.agents],
        }

    def on_reset(self, message):
        for agent in self.agents:
            agent.resets += 1
            agent.reset()
        return {"type": "reset", **self.observed()}

    def on_action(self, message):
        for agent, action in zip(self.agents, message["action"], strict=True):
            agent.set_action(action)
        reply = {
            "type": "step",
            "reward": [agent.reward for agent in self.agents],
            "done": [agent.done for agent in self.agents],
            **self.observed(),
        }
        for agent in self.agents:
            agent.reward, agent.done = 0.0, False
        return reply

    def on_call(self, message):
        returns = [getattr(agent, message["method"])() for agent in self.agents]
        return {"type": "call", "returns": returns}

    def observed(self):
        return {"obs": [agent.get_obs() for agent in self.agents], "info": [{}] * len(self.agents)}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _connect(port):
    for _ in range(2000):
        with contextlib.suppress(ConnectionRefusedError):
            return socket.create_connection(("127.0.0.1", port))
        time.sleep(0.005)
    raise TimeoutError(f"nothing listens on port {port}")


if __name__ == "__main__":
    options = dict(word.lstrip("-").partition("=")[::2] for word in sys.argv[1:])
    seed, count = int(options["env_seed"]), int(options.get("agents", 16))
    space = options.get("space", "10+5")
    Game([Controller(space, seed=1000 * seed + n) for n in range(count)]).play(int(options["port"]))
