"""The queue of scenarios, and the assignment of their missions to agents."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, get_args

import numpy as np

from torchspecs._arguments import checked_seed
from torchspecs.envs.mission_backend import EpisodeStart, describe_mission
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.missions.scenarios import Scenario, generated
from torchspecs.missions.strategies import Strategy, choose, mixed


class Progress:
    """A seed, and how many episodes each env has begun since: from the queue, and out of turn."""

    def __init__(self, seed: int | None, envs: int) -> None:
        entropy = None if seed is None else checked_seed(seed) % 2**128
        self.key = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        self.queued, self.out_of_turn = np.zeros((2, envs), np.int64)

    def episodes(self, *, queued: bool) -> np.ndarray:
        return self.queued if queued else self.out_of_turn

    def keys(self, envs: np.ndarray, *, queued: bool) -> np.ndarray:
        """The random number of each env's next episode."""
        return mixed(self.key, int(queued), envs, self.episodes(queued=queued)[envs])


class Assigner:
    """Computes assignments. The position in the queue is kept by the caller, as a `Progress`."""

    def __init__(
        self,
        scenarios: Sequence[Scenario],
        agents: Sequence[str],
        load: Callable[[Scenario], Any],
        *,
        strategy: Strategy,
        allow_repeats: bool,
        pinned: Mapping[str, str] | None,
    ) -> None:
        self._strategy: Any = str(strategy).strip().lower()
        if self._strategy not in get_args(Strategy):
            raise UnknownNameError(unknown_name("strategy", strategy, get_args(Strategy)))
        if not isinstance(allow_repeats, bool):
            raise SetupError(f"allow_repeats is {allow_repeats!r:.60}; expected True or False.")
        self.scenarios, self.agents, self._load = tuple(scenarios), list(agents), load
        self._repeats = allow_repeats
        self._pinned = self._read_requests(pinned, "pinned")
        # One call of a mission function shows how many it makes, and any mistake, at once.
        self.samples = [generated(s, 0) if callable(s.missions) else s for s in scenarios]
        self.most_missions = max(len(sample.missions) for sample in self.samples)
        self._loaded = [load(sample) for sample in self.samples]
        for sample in self.samples:
            self._requested_indices(sample, self._pinned)

    def peek(self, progress: Progress, env: int) -> Scenario:
        """The scenario of the env's next episode from the queue."""
        scenario = self.scenarios[progress.queued[env] % len(self.scenarios)]
        if not callable(scenario.missions):
            return scenario
        return generated(scenario, int(progress.keys(np.array([env]), queued=True)[0]))

    def assign(
        self, progress: Progress, envs: np.ndarray, requests: Any, override: Any
    ) -> list[EpisodeStart]:
        """The next episode of `envs`, given the reset options "missions" and "scenario"."""
        requests = self._with_pins(self._read_requests(requests, 'options["missions"]'))
        queued = override is None
        keys, turns = progress.keys(envs, queued=queued), progress.episodes(queued=queued)[envs]
        if queued:
            turns, numbers = np.divmod(turns, len(self.scenarios))
        else:
            numbers = np.full(len(envs), self._number_of(override))
        turns = turns + envs  # The envs of a batch start a cycle at different places.
        starts = []
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            known = number < len(self.scenarios)
            scenario = self.scenarios[number] if known else override
            parts: list[tuple[Scenario, Any]] = [(scenario, rows)]
            if callable(scenario.missions):
                parts = [(generated(scenario, int(keys[row])), [row]) for row in rows]
            for part, some in parts:
                loaded = self._loaded[number] if known and part is scenario else self._load(part)
                choices = self._choices(part, requests, keys[some], turns[some])
                starts.append(EpisodeStart(part, loaded, number, envs[some], choices))
        return starts

    def _number_of(self, scenario: Any) -> int:
        """A scenario's place in the queue; one past the end for an object that is not in it."""
        names = [known.name for known in self.scenarios]
        if isinstance(scenario, Scenario):
            places = (number for number, known in enumerate(self.scenarios) if known is scenario)
            return next(places, len(names))
        if not isinstance(scenario, str | int):
            raise SetupError(
                f'options["scenario"] is a {type(scenario).__name__}; expected a name or a'
                " ts.Scenario(name, missions, world)."
            )
        if str(scenario) not in names:
            raise UnknownNameError(unknown_name("scenario", scenario, filter(None, names)))
        return names.index(str(scenario))

    def _read_requests(self, requests: Any, source: str) -> dict[str, str]:
        if requests is None:
            return {}
        if not isinstance(requests, Mapping):
            raise SetupError(
                f"{source} is {requests!r:.60}; expected {{agent: mission name}}, such as"
                f" {{{self.agents[0]!r}: name}}."
            )
        agents = set(self.agents)
        for agent in requests:
            if agent not in agents:
                raise UnknownNameError(unknown_name("agent", agent, self.agents))
        return {agent: str(name) for agent, name in requests.items()}

    def _with_pins(self, requests: dict[str, str]) -> dict[str, str]:
        for agent, name in self._pinned.items():
            if requests.get(agent, name) != name:
                raise SetupError(
                    f"{agent!r} is pinned to mission {name!r}, and this reset asks for"
                    f" {requests[agent]!r}. Leave it out of the options, or do not pin it."
                )
        return self._pinned | requests

    def _requested_indices(self, scenario: Scenario, requests: dict[str, str]) -> dict[str, int]:
        """The mission index of each agent in `requests`, if the scenario can serve all agents."""
        count = len(scenario.missions)
        owner = f"scenario {scenario.name!r}" if scenario.name else "the episode"
        if count < len(self.agents) and not self._repeats:
            raise SetupError(
                f"{owner} has {count} missions for {len(self.agents)} agents. Add missions, or"
                " pass allow_repeats=True to let agents share one."
            )
        if count > self.most_missions:
            raise SetupError(
                f'{owner} has {count} missions, and the spec of "mission" has room for'
                f" {self.most_missions}: the most that with_missions was given. List the scenario"
                " there; a mission function must make the same number each time."
            )
        indices = {name: index for index, name in enumerate(scenario.missions)} if requests else {}
        holders: dict[str, str] = {}
        for agent, name in requests.items():
            if name not in indices:
                place = f"in {owner}: " if scenario.name else ""
                raise UnknownNameError(place + unknown_name("mission", name, indices))
            if holders.setdefault(name, agent) != agent and not self._repeats:
                how = " (pinned)" if holders[name] in self._pinned else ""
                raise SetupError(
                    f"{describe_mission(scenario, name)} is given twice, to"
                    f" {holders[name]!r}{how} and {agent!r}. Give one of them another, or pass"
                    " allow_repeats=True."
                )
        return {agent: indices[name] for agent, name in requests.items()}

    def _choices(
        self, scenario: Scenario, requests: dict[str, str], keys: np.ndarray, turns: np.ndarray
    ) -> np.ndarray:
        requested = self._requested_indices(scenario, requests)
        row = np.array([requested.get(agent, -1) for agent in self.agents])
        free, drawing = np.arange(len(scenario.missions)), np.flatnonzero(row < 0)
        if not self._repeats:
            free = np.delete(free, row[row >= 0])
        drawn = choose(self._strategy, keys, turns, len(drawing), len(free), repeats=self._repeats)
        choices = np.tile(row, (len(keys), 1))
        choices[:, drawing] = free[drawn]
        return choices
