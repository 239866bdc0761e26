"""Resets a game, also one that sets `done` while it does so."""

from torchspecs.simulators.godot.connection import GodotLink, Message


class Resetter:
    """Keeps a `done` that was set by a reset from ending the episode that the reset began.

    The plugin sends that flag with the first step, where it looks like an episode of one step.
    Asking the agents tells the two apart. Only a game that shows this sign is asked: a program
    that speaks the protocol without the plugin may lack the methods.
    """

    def __init__(self, link: GodotLink) -> None:
        self._link = link
        self._sets_done: bool | None = None
        self._stepped = False

    def reset(self) -> Message:
        """Restart all agents, and return the game's reply."""
        reply = self._link.ask({"type": "reset"}, "reset")
        self._stepped = False
        if self._sets_done:
            self._forget_ending()
        return reply

    def checked(self, step: Message, groups: list[list[int]]) -> Message:
        """A step's reply, without any ending that is left from the reset before it."""
        is_first = not self._stepped
        self._stepped = True
        ended = step["done"]
        if not is_first or self._sets_done is not None:
            return step
        if not any(all(ended[agent] for agent in agents) for agents in groups):
            return step
        # Sending the flags has cleared them, so it takes another reset to see where they came from.
        start = self.reset()
        self._stepped = True
        self._sets_done = any(self._link.call("get_done"))
        if self._sets_done:
            self._forget_ending()
            ended = [False] * len(ended)
        # An episode that did not end starts over, and so has earned nothing yet.
        rewards = [paid if end else 0.0 for paid, end in zip(step["reward"], ended, strict=True)]
        return step | {"obs": start.get("obs"), "reward": rewards, "done": ended}

    def _forget_ending(self) -> None:
        self._link.call("set_done_false")
        self._link.call("zero_reward")
