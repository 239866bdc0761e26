"""The numbers in an episode's last info reach evaluations, metrics and plots."""

import csv
import io
import sys
import warnings
from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics
from hypothesis import given, strategies as st
from torchrl.envs import (
    ExplorationType,
    GymWrapper,
    PettingZooWrapper,
    SerialEnv,
    exploration_type,
    set_exploration_type,
)

import torchspecs as ts
from tests.envs.zoo_toys import ParallelRunners
from tests.godot_game import Controller, Game
from tests.training.reporters import ParallelCounters, Shop, TimedBattle, TurnCounters
from tests.training.tasks import QUICK
from torchspecs._text import printable
from torchspecs.algorithms.registry import ALGORITHMS
from torchspecs.diagnostics.columns import OWN_COLUMNS, column_of, figure_in
from torchspecs.diagnostics.curve import MAX_FIGURE_PANELS, curve_figure
from torchspecs.spec.groups import groups_of
from torchspecs.training.metrics import MAX_FIGURES, Metrics
from torchspecs.training.options import ALGORITHM_OPTIONS
from torchspecs.training.progress import reporting
from torchspecs.training.worker import Worker

DRAWS_CURVES = True
SHOPS = [partial(Shop, 1), partial(Shop, 4)]


def figures(env, episodes=6):
    env = ts.with_mask(env)
    return ts.evaluate(ts.MaskedPolicy(env), env, episodes=episodes, seed=0).figures


def batch_figures(env, steps):
    """Those of two batches in a row."""
    env = ts.with_mask(env)
    columns = Metrics(groups_of(env).values())
    with closing(Worker(env, ts.MaskedPolicy(env), None, steps)) as worker:
        worker.restart()
        return [columns.of_figures(worker.collect(None)) for _ in range(2)]


def vector(mode, wrapper=gym.vector.VectorWrapper):
    return wrapper(SyncVectorEnv(SHOPS, autoreset_mode=mode))


BATCHES = {
    "sync": lambda: SyncVectorEnv(SHOPS),
    **{mode.name: partial(vector, mode) for mode in AutoresetMode},
    "async": lambda: AsyncVectorEnv(SHOPS, context="fork", autoreset_mode=AutoresetMode.SAME_STEP),
    "statistics": lambda: vector(AutoresetMode.NEXT_STEP, RecordEpisodeStatistics),
    "serial": lambda: SerialEnv(2, [lambda make=make: ts.with_mask(make()) for make in SHOPS]),
    "torchrl": lambda: SerialEnv(2, [lambda make=make: GymWrapper(make()) for make in SHOPS]),
}


@pytest.mark.parametrize("kind", BATCHES)
def test_a_batch_averages_the_episodes_that_ended_and_an_evaluation_those_that_count(kind):
    with closing(ts.with_mask(BATCHES[kind]())) as env:
        assert batch_figures(env, 3) == [{"makespan": 10}, {"makespan": (3 * 10 + 40) / 4}]
        assert figures(env) == {"makespan": (10 + 40) / 2}


@pytest.mark.parametrize("batched", [False, True])
def test_only_numbers_and_flags_are_figures(batched):
    info = {
        "late": np.float32(1.5),
        "success": np.True_,
        "cost": {"fuel": 2, "tolls": {"north": torch.tensor(3.0)}, "note": "x"},
        "invalid_actions": np.array(4),
        "text": "7",
        "none": None,
        "list": [1],
        "array": np.ones(1),
        "unknown": np.nan,
        "legal_actions": 5,
        "_hidden": 1,
        "TimeLimit.truncated": False,
        "complex": 1j,
        "episode": {"r": 1.0, "l": 3, "t": 0.1},
    }
    env = Shop(last=lambda shop: info)
    if batched:
        env = gym.vector.VectorWrapper(SyncVectorEnv([lambda: env]))
    expected = {"late": 1.5, "success": 1, "cost.fuel": 2, "cost.tolls.north": 3}
    assert figures(env) == {**expected, "invalid_actions": 4}


def test_an_info_that_holds_itself_or_a_huge_number_does_no_harm():
    info = {"huge": 10**400, 7: 1}
    info["_same"] = info["same"] = info
    found = figures(Shop(last=lambda shop: info))
    assert found["7"] == found["same.7"] == 1
    assert "huge" not in found


def test_a_figure_of_some_episodes_is_averaged_over_those():
    def last(shop):
        return {"number": shop.episodes} if shop.episodes % 3 == 0 else {}

    def envs():
        return gym.vector.VectorWrapper(SyncVectorEnv([partial(Shop, n, last) for n in (1, 2)]))

    assert figures(Shop(last=last), 7) == figures(envs(), 14) == {"number": (3 + 6) / 2}
    assert batch_figures(envs(), 2) == [{}, {"number": 3}]


def test_the_number_of_names_is_capped_over_a_whole_run():
    env = Shop(1, lambda shop: {f"job {shop.episodes}": 1, "all": 2})
    with pytest.warns(UserWarning, match=f"more than {MAX_FIGURES} different") as caught:
        first, second = batch_figures(env, MAX_FIGURES + 18)
    assert (len(first), second) == (MAX_FIGURES, {"all": 2})
    assert sum("different" in str(one.message) for one in caught) == 1


@pytest.mark.parametrize(
    "wrap", [lambda env: env, partial(PettingZooWrapper, use_mask=True, done_on_any=False)]
)
def test_each_agent_reports_once_as_it_goes_out(wrap):
    class Plain(ParallelCounters):
        def _info(self, agent):
            return {"moves": self.moves[agent]}

    expected = {"moves": pytest.approx((1 + 3 + 4) / 3)}
    assert figures(wrap(Plain())) == expected
    assert batch_figures(wrap(Plain()), 4) == [expected] * 2


def test_in_a_turn_based_game_the_figures_are_those_of_the_policys_seat():
    assert figures(TurnCounters(), 1) == {"win_rate": 0, "moves": 1, "first": 1}
    assert figures(TurnCounters(), 3)["moves"] == pytest.approx((1 + 3 + 4) / 3)


def test_a_smac_style_team_reports_its_battles():
    assert figures(TimedBattle(), 12) == {"battle_won": 1, "spare": 0}


def test_vmas_reports_the_info_of_the_last_step():
    def make():
        return ts.make("vmas/navigation", num_envs=2, seed=0, max_steps=3)

    policy = ts.MaskedPolicy(make())
    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        last = make().rollout(3, policy)[:, -1]["next", "agents", "info"]
    expected = {name: pytest.approx(value.double().mean().item()) for name, value in last.items()}
    assert last["pos_rew"].any()
    assert ts.evaluate(policy, make(), episodes=2, seed=0).figures == expected


# One policy: three episodes of each agent. Two: the first six to begin, five of them short.
@pytest.mark.parametrize(("names", "laps"), [("aa", (1 + 4) / 2), ("ab", (5 * 1 + 4) / 6)])
def test_a_godot_game_reports_each_agents_info(names, laps):
    def tell(game, reply):
        reply["info"] = [{"laps": agent.length} for agent in game.agents]

    agents = [Controller(length=length) for length in (1, 4)]
    for agent, name in zip(agents, names, strict=True):
        agent.policy_name = name
    with closing(ts.GodotEnv(port=Game(agents, tell).start())) as env:
        assert figures(env) == {"laps": laps}
        assert batch_figures(env, 4) == [{"laps": (4 * 1 + 4) / 5}] * 2


def test_an_envs_own_win_rate_is_the_evaluations():
    env = ts.with_mask(Shop(last=lambda shop: {"win_rate": shop.episodes % 4 == 0}))
    assert ts.evaluate(ts.MaskedPolicy(env), env, episodes=8).win_rate == 0.25


def test_figures_leave_specs_and_tensordicts_alone():
    env = ts.with_mask(Shop())
    before = env.specs.clone(), set(env.rollout(4).keys(True, True))
    assert figures(env)
    assert (env.specs, set(env.rollout(4).keys(True, True))) == before
    assert env.adapter.infos is None  # Or a user's own loop would fill the memory with them.


@given(st.sampled_from(["", "info/", "greedy/", "info/info/", "train_return/"]), st.data())
def test_a_column_gives_back_its_figures_name(prefix, data):
    name = prefix + data.draw(st.sampled_from(sorted(OWN_COLUMNS)) | st.text(min_size=1))
    assert column_of(name) not in OWN_COLUMNS
    assert figure_in(column_of(name)) == name


def test_the_curve_has_a_panel_per_figure_and_keeps_names_as_text():
    names = ["$\\x$", "北\x1b", "frames", *(f"n{i}" for i in range(20))]
    row = {"frames": 1, "entropy": 5, **{column_of(name): i for i, name in enumerate(names)}}
    row |= {"greedy/frames": 7, "train_return/$\\y$": 1, "greedy_return/_prey": 2}
    figure = curve_figure([row], "北 $\\z$")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        figure.savefig(io.BytesIO())
    returns, _, *panels = figure.axes
    assert len(panels) == MAX_FIGURE_PANELS
    assert [axes.get_ylabel() for axes in panels[:3]] == ["$\\x$", "\\u5317\\x1b", "frames"]
    assert [list(line.get_ydata()) for line in panels[2].lines] == [[2], [7]]
    assert [list(line.get_ydata()) for line in returns.lines] == [[1], [], [], [2]]


@pytest.mark.parametrize(("encoding", "north"), [("cp1252", "\\u5317"), ("utf-8", "北")])
def test_the_progress_bar_prints_names_as_text(monkeypatch, encoding, north):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("COLUMNS", "200")
    with reporting("北\x1b[2J", 10, bar=True, tensorboard=None) as report:
        report({"frames": 10, "[/b]北\x1b": 3})
    stream.seek(0)
    shown = stream.read()
    assert f"{north}\\x1b[2J" in shown
    assert f"[/b]{north}\\x1b 3.00" in shown


def test_tensorboard_gets_names_as_text(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    with reporting("", 10, bar=False, tensorboard=tmp_path) as report:
        report({"frames": 10, "北\x1b": 3})
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.value for event in events.Scalars("北\\x1b")] == [3]


@given(st.text(st.characters(exclude_categories=())), st.sampled_from(["ascii", "cp1252", "utf-8"]))
def test_any_text_becomes_printable(text, encoding):
    shown = printable(text, encoding)
    assert shown.isprintable()
    assert shown.encode(encoding).decode(encoding) == shown
    assert shown == text or "\\" in shown


def metrics(run):
    with (run / "metrics.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def clashing_shop():
    return Shop(last=lambda shop: {"makespan": 30, "frames": 7, "entropy": 9, "return": 11})


@pytest.mark.parametrize("workers", [0, pytest.param(2, marks=pytest.mark.slow)])
def test_figures_reach_the_metrics_and_the_result_and_displace_no_column(tmp_path, workers):
    result = ts.train(clashing_shop, out=tmp_path, workers=workers, **QUICK)
    assert result.figures == {"makespan": 30, "frames": 7, "entropy": 9, "return": 11}
    assert result.mean_return == 3
    for row, frames in zip(metrics(tmp_path), (64, 128), strict=True):
        own = [float(row[name]) for name in ("makespan", "info/frames", "info/entropy", "frames")]
        assert own == [30, 7, 9, frames]
        assert float(row["entropy"]) < 1
    assert float(row["greedy/frames"]) == 7


def test_an_evaluations_episodes_stay_out_of_the_training_figures(tmp_path):
    env = Shop(2, lambda shop: {"sampled": exploration_type() == ExplorationType.RANDOM})
    ts.train(env, frames=24, steps=8, eval_every=8, eval_episodes=5, out=tmp_path)
    pairs = [(float(row["sampled"]), float(row["greedy/sampled"])) for row in metrics(tmp_path)]
    assert pairs == [(1, 0)] * 3


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_no_algorithms_column_passes_for_a_figure(tmp_path, algorithm):
    options = {"warmup": 32} if "warmup" in ALGORITHM_OPTIONS[algorithm].own else {}
    task = "gym/CartPole-v1" if algorithm in ("ppo", "dqn", "sac") else ParallelRunners
    ts.train(task, algorithm=algorithm, out=tmp_path, **QUICK, **options)
    assert not [column for column in metrics(tmp_path)[-1] if figure_in(column)]


def test_predators_and_prey_get_a_return_each(tmp_path):
    env_kwargs = {"max_steps": 4, "shape_agent_rew": True}
    result = ts.train("vmas/simple_tag", env_kwargs=env_kwargs, out=tmp_path, **QUICK)
    hunters, prey = result.by_group["adversary"], result.by_group["agent"]
    assert hunters != prey
    assert result.mean_return == pytest.approx((3 * hunters + prey) / 4)
    row = {name: float(value) for name, value in metrics(tmp_path)[-1].items() if value}
    assert (row["greedy_return/adversary"], row["greedy_return/agent"]) == (hunters, prey)
    weighted = (3 * row["train_return/adversary"] + row["train_return/agent"]) / 4
    assert row["train_return"] == pytest.approx(weighted)
    assert row["train_return/adversary"] != row["train_return/agent"]
