"""The queue of scenarios, and the assignment of their missions to agents."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, cast, get_args

import numpy as np

from torchspecs._arguments import checked_seed
from torchspecs.envs.mission_backend import EpisodeStart, describe_mission
from torchspecs.errors import SetupError, UnknownNameError, unknown_name
from torchspecs.missions.numbering import (
    MissionNames,
    Numbering,
    entry_sizes,
    extended,
    known_missions,
    numbers_of,
)
from torchspecs.missions.scenarios import Scenario, generated, surveyed
from torchspecs.missions.strategies import Strategy, choose, choose_by_weight, mixed
from torchspecs.missions.weights import checked_weights, weights_in


class Progress:
    """A seed, and how many episodes each env has begun since: from the queue, and out of turn."""

    def __init__(self, seed: int | None, envs: int) -> None:
        entropy = None if seed is None else checked_seed(seed) % 2**128
        self.key = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        self.queued = np.zeros(envs, np.int64)
        self.out_of_turn = np.zeros(envs, np.int64)
        self.share_queue(0, None)

    def share_queue(self, first_env: int, total: int | None) -> None:
        """From now on, these envs take turns with `total` in all; with None, each is on its own."""
        self._first_env = first_env
        self._total = total
        self._queued_before = self.queued.copy()

    def places(self, envs: np.ndarray, scenarios: int) -> tuple[np.ndarray, np.ndarray]:
        """Each env's next place in the cycle of assignments, and in the queue."""
        if self._total is not None:
            rounds = (self.queued - self._queued_before)[envs]
            return np.divmod(rounds * self._total + self._first_env + envs, scenarios)
        turns, numbers = np.divmod(self.queued[envs], scenarios)
        return turns + envs, numbers  # The envs of a batch start a cycle at different places.

    def episodes(self, *, queued: bool) -> np.ndarray:
        return self.queued if queued else self.out_of_turn

    def keys(self, envs: np.ndarray, *, queued: bool) -> np.ndarray:
        """The random number of each env's next episode."""
        return mixed(self.key, int(queued), envs, self.episodes(queued=queued)[envs])


class _Prepared(NamedTuple):
    """A scenario with fixed missions, what the back end makes of it, and its missions' numbers."""

    scenario: Scenario
    loaded: object
    numbers: np.ndarray


class Assigner:
    """Computes assignments. The position in the queue is kept by the caller, as a `Progress`.

    The names in `before` keep the numbers that they have there.
    """

    def __init__(
        self,
        scenarios: Sequence[Scenario],
        agents: Sequence[str],
        load: Callable[[Scenario], object],
        *,
        before: MissionNames,
        strategy: Strategy = "shuffle",
        allow_repeats: bool = False,
        pinned: Mapping[str, str] | None = None,
        weights: Mapping[str, float] | None = None,
    ) -> None:
        self._strategy = cast(Strategy, str(strategy).strip().lower())
        if self._strategy not in get_args(Strategy):
            raise UnknownNameError(unknown_name("strategy", strategy, get_args(Strategy)))
        if not isinstance(allow_repeats, bool):
            raise SetupError(f"allow_repeats is {allow_repeats!r:.60}; expected True or False.")
        self.scenarios = tuple(scenarios)
        self.agents = list(agents)
        self._load = load
        self._repeats = allow_repeats
        self._pinned = self._read_requests(pinned, "pinned")
        self.settings: dict[str, object] = {
            "strategy": strategy,
            "allow_repeats": allow_repeats,
            "pinned": pinned,
        }
        # A sample of a mission function shows any mistake at once.
        surveys = [surveyed(scenario) for scenario in scenarios]
        played = {sample.name: names for sample, names in surveys}
        self.numbering = Numbering(extended(before, played), played)
        self._room = entry_sizes(self.numbering.names)["mission"]
        self._places = [list(self.numbering.names).index(name) for name in played]
        self._prepared = [self._prepare(sample) for sample, _ in surveys]
        self.set_weights(weights)

    def set_weights(self, weights: object) -> None:
        """For the assignments to come. Weights that cannot serve the agents change nothing."""
        checked = checked_weights(weights, self.numbering.names)
        if checked and self._strategy != "shuffle":
            raise SetupError(
                f"weights steer a random draw, and strategy={self._strategy!r} makes none. Use"
                ' strategy="shuffle", or leave the weights out.'
            )
        samples = [prepared.scenario for prepared in self._prepared]
        arrays = [weights_in(sample, checked) for sample in samples]
        for sample, array in zip(samples, arrays, strict=True):
            self._choices(sample, array, self._pinned, np.zeros(1, np.uint64), np.zeros(1, int))
        self.weights = checked
        self._weight_arrays = arrays

    def _prepare(self, scenario: Scenario) -> _Prepared:
        known = known_missions(self.numbering.names, scenario.name)
        numbers = numbers_of(list(scenario.missions), known, self._room)
        return _Prepared(scenario, self._load(scenario), np.array(numbers))

    def _generated(self, scenario: Scenario, key: int) -> Scenario:
        episode = generated(scenario, key)
        known = self.numbering.played.get(scenario.name)
        if known is not None and not episode.missions.keys() <= set(known):
            new = next(name for name in episode.missions if name not in known)
            raise SetupError(
                f"a mission function gave the name {new!r:.60}, beyond {known!r:.200}, which it"
                " gave when the env was wrapped. The policy and the results would take that mission"
                " for another. Return every name each time, and steer the draw with weights; or"
                " return a list, whose missions go by their place."
            )
        return episode

    def peek(self, progress: Progress, env: int) -> Scenario:
        """The scenario of the env's next episode from the queue."""
        envs = np.array([env])
        _, numbers = progress.places(envs, len(self.scenarios))
        scenario = self.scenarios[numbers[0]]
        if not callable(scenario.missions):
            return scenario
        return generated(scenario, int(progress.keys(envs, queued=True)[0]))

    def assign(
        self, progress: Progress, envs: np.ndarray, asked: object, override: object
    ) -> list[EpisodeStart]:
        """The next episode of `envs`, given the reset options "missions" and "scenario"."""
        requests = self._with_pins(self._read_requests(asked, 'options["missions"]'))
        queued = override is None
        keys = progress.keys(envs, queued=queued)
        if queued:
            turns, numbers = progress.places(envs, len(self.scenarios))
        else:
            turns = progress.out_of_turn[envs] + envs
            numbers = np.full(len(envs), self._number_of(override))
        starts = []
        for number in np.unique(numbers).tolist():
            rows = np.flatnonzero(numbers == number)
            is_queued = number < len(self.scenarios)
            place = self._places[number] if is_queued else len(self.numbering.names)
            scenario = self.scenarios[number] if is_queued else cast(Scenario, override)
            # A mission function makes each env an episode of its own.
            is_generated = callable(scenario.missions)
            for some in rows[:, None] if is_generated else [rows]:
                if is_queued and not is_generated:
                    episode, loaded, shown = self._prepared[number]
                    weights = self._weight_arrays[number]
                else:
                    key = int(keys[some[0]])
                    episode = self._generated(scenario, key) if is_generated else scenario
                    _, loaded, shown = self._prepare(episode)
                    weights = weights_in(episode, self.weights)
                choices = self._choices(episode, weights, requests, keys[some], turns[some])
                starts.append(EpisodeStart(episode, loaded, place, envs[some], choices, shown))
        return starts

    def _number_of(self, scenario: object) -> int:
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

    def _read_requests(self, requests: object, source: str) -> dict[str, str]:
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
        owner = _owner(scenario)
        if count < len(self.agents) and not self._repeats:
            raise SetupError(
                f"{owner} has {count} missions for {len(self.agents)} agents. Add missions, or"
                " pass allow_repeats=True to let agents share one."
            )
        if count > self._room:
            raise SetupError(
                f'{owner} has {count} missions, and the spec of "mission" has room for'
                f" {self._room}: the most that with_missions was given. List the scenario"
                " there; a mission function must not make more than at first."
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
        self,
        scenario: Scenario,
        weights: np.ndarray | None,
        requests: dict[str, str],
        keys: np.ndarray,
        turns: np.ndarray,
    ) -> np.ndarray:
        requested = self._requested_indices(scenario, requests)
        row = np.array([requested.get(agent, -1) for agent in self.agents])
        drawing = np.flatnonzero(row < 0)
        free = np.arange(len(scenario.missions))
        if not self._repeats:
            free = np.delete(free, row[row >= 0])
        count = len(drawing)
        if weights is None or not count:
            drawn = choose(self._strategy, keys, turns, count, len(free), repeats=self._repeats)
        else:
            possible = np.count_nonzero(weights[free])
            if possible < (1 if self._repeats else count):
                raise SetupError(
                    f"{_owner(scenario)} has {possible} free missions with a weight above 0, and"
                    f" {count} agents draw from them. Give more missions a weight"
                    + (", or pass allow_repeats=True." if possible else ".")
                )
            drawn = choose_by_weight(keys, count, weights[free], repeats=self._repeats)
        choices = np.tile(row, (len(keys), 1))
        choices[:, drawing] = free[drawn]
        return choices


def _owner(scenario: Scenario) -> str:
    return f"scenario {scenario.name!r}" if scenario.name else "the episode"
