"""A picture of which actions were allowed and taken over an episode."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import FuncFormatter, MaxNLocator
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchspecs.actions.groups import Group
from torchspecs.actions.limits import inactive_rows, read_limits
from torchspecs.diagnostics.figures import save_figure
from torchspecs.diagnostics.spec_checks import masked_groups
from torchspecs.envs.registry import simulation_of
from torchspecs.errors import IllegalActionError, SetupError

_CELLS = {"forbidden": "#4a5160", "allowed": "#bfe3c9", "not acting": "#ffffff"}
_TAKEN, _ILLEGAL = "#0b4fd0", "#ff3b30"
# Above this many actions or steps, a panel leaves out those in which nothing happens.
_MAX_IN_FULL = 40
_MAX_PANELS = 64
_PANELS_PER_COLUMN = 8


class _Panel(NamedTuple):
    """One branch of one agent: `allowed` is `[steps, n]`, `taken` and `acting` are `[steps]`."""

    title: str
    allowed: np.ndarray
    taken: np.ndarray
    acting: np.ndarray


def plot_masks(env: EnvBase, rollout: TensorDictBase, path: str | os.PathLike[str]) -> Path:
    """Draw which actions each agent was allowed, and took, on each step of an episode.

    Args:
        env: The env, for its specs and the names of its agents.
        rollout: From `env.rollout` or a collector. The first episode of its first env is drawn;
            index it for another.
        path: The file to write. Its suffix sets the format, such as ".png", ".svg" or ".pdf".

    Returns:
        The path.
    """
    return save_figure(lambda: mask_figure(env, rollout), path)


def mask_figure(env: EnvBase, rollout: TensorDictBase) -> Figure:
    """One panel for each branch of each agent."""
    groups = [group for group in masked_groups(env) if group.branches]
    if not groups:
        raise SetupError("this env has no discrete action, so there is no mask to draw.")
    episode = _first_episode(rollout)
    panels = [panel for group in groups for panel in _panels(env, group, episode)]
    shown = panels[:_MAX_PANELS]
    columns = -(-len(shown) // _PANELS_PER_COLUMN)
    rows = -(-len(shown) // columns)
    tallest = max(len(_actions_shown(panel)) for panel in shown)
    height = 0.6 + min(max(0.16 * tallest, 0.7), 5 if rows < 3 else 2.5)
    size = (8 if columns == 1 else 5 * columns, 0.8 + height * rows)
    figure = Figure(figsize=size, layout="constrained")
    for index, panel in enumerate(shown):
        axes = figure.add_subplot(rows, columns, index + 1)
        _draw(axes, panel)
        if index >= len(shown) - columns:
            axes.set_xlabel("step")
    if len(shown) < len(panels):
        figure.suptitle(f"The first {len(shown)} of {len(panels)} agents and branches")
    handles = [Patch(facecolor=fill, edgecolor="grey", label=name) for name, fill in _CELLS.items()]
    marks = [
        Line2D([], [], color=_TAKEN, marker="o", linestyle="", label="taken"),
        Line2D([], [], color=_ILLEGAL, marker="X", linestyle="", label="taken, illegal"),
    ]
    figure.legend(handles=[*handles, *marks], loc="outside lower center", ncols=5, frameon=False)
    return figure


def _first_episode(rollout: TensorDictBase) -> TensorDictBase:
    is_td = isinstance(rollout, TensorDictBase)
    if not (is_td and rollout.ndim and rollout.batch_size.numel()):
        kind = type(rollout).__name__
        found = f"of batch size {list(rollout.batch_size)}" if is_td else f"a {kind}"
        raise SetupError(
            f"the rollout is {found}; expected a tensordict whose last axis is time, as from"
            " env.rollout(100, policy)."
        )
    steps = rollout[(0,) * (rollout.ndim - 1)] if rollout.ndim > 1 else rollout
    done = steps.get(("next", "done"), None)
    ends = [] if done is None else done.reshape(len(steps), -1).any(1).nonzero()
    return (steps[: int(ends[0]) + 1] if len(ends) else steps).cpu()


def _panels(env: EnvBase, group: Group, episode: TensorDictBase) -> list[_Panel]:
    mask = read_limits(group, episode).mask
    if mask is None:
        raise SetupError(
            f"the rollout has no {group.mask_key!r}. Collect it from ts.with_mask(env), and pass"
            " that env."
        )
    try:
        choices = group.read_actions(episode).discrete
    except IllegalActionError as error:
        raise SetupError(f"the rollout does not fit this env: {error}") from error
    steps = len(episode)
    masks = mask.reshape(steps, -1, mask.shape[-1]).split(list(group.branches), dim=-1)
    taken = choices.reshape(steps, -1, len(group.branches)).numpy()
    acting = ~inactive_rows(group, episode).reshape(steps, -1).numpy()
    names = (simulation_of(env).group_map or {}).get(group.name, [])
    if len(names) != acting.shape[1]:
        names = [f"{group.name} {i}" if group.name else "" for i in range(acting.shape[1])]
    panels = []
    for agent, name in enumerate(names):
        for branch, allowed in enumerate(masks):
            words = [str(name), group.describe_branch(branch).removeprefix(" in ")]
            own = allowed[:, agent].numpy(), taken[:, agent, branch], acting[:, agent]
            panels.append(_Panel(", ".join(filter(None, words)), *own))
    return panels


def _actions_shown(panel: _Panel) -> np.ndarray:
    actions = np.arange(panel.allowed.shape[1])
    used = panel.allowed[panel.acting].any(0) | np.isin(actions, panel.taken[panel.acting])
    return actions if len(actions) <= _MAX_IN_FULL or not used.any() else actions[used]


def _draw(axes: Axes, panel: _Panel) -> None:
    times = np.arange(len(panel.acting))
    # In a long game, the other agents' turns would turn its panel into stripes.
    skips = len(times) > _MAX_IN_FULL and 0 < panel.acting.sum() < len(times)
    if skips:
        times = times[panel.acting]
        panel = _Panel(panel.title, *(values[times] for values in panel[1:]))
    actions, (steps, size) = _actions_shown(panel), panel.allowed.shape
    cells = np.where(panel.acting, panel.allowed[:, actions].T, 2).astype(np.uint8)
    colours = ListedColormap(list(_CELLS.values()))
    # Blending colours, where cells outnumber pixels, keeps a lone allowed action in sight.
    blend = "nearest" if len(actions) <= 250 and steps <= 400 else "hanning"
    axes.imshow(colours(cells, bytes=True), aspect="auto", origin="lower", interpolation=blend)
    moves = np.flatnonzero(panel.acting)
    taken = panel.taken[moves]
    legal = (taken >= 0) & (taken < size) & panel.allowed[moves, taken.clip(0, size - 1)]
    rows = np.searchsorted(actions, taken).clip(max=len(actions) - 1)
    area = float(np.clip(1500 / steps, 5, 30))
    axes.scatter(moves[legal], rows[legal], area, _TAKEN, edgecolors="white", linewidths=0.4)
    axes.scatter(moves[~legal], rows[~legal], 2 * area, _ILLEGAL, marker="X", linewidths=0)
    axes.set(xlim=(-0.5, steps - 0.5), ylim=(-0.5, len(actions) - 0.5), ylabel="action")
    _number(axes.xaxis, times)
    _number(axes.yaxis, actions)
    fewer = f"the {len(actions)} of {size} actions ever allowed or taken" * (len(actions) < size)
    title = ", ".join(filter(None, [panel.title, "on its own turns" * bool(skips), fewer]))
    axes.set_title(title, loc="left", fontsize=10, parse_math=False, usetex=False)


def _number(axis: Axis, numbers: np.ndarray) -> None:
    """Label cells with the steps or actions that they stand for."""
    labels = dict(enumerate(map(str, numbers)))
    axis.set_major_locator(MaxNLocator(9, integer=True, min_n_ticks=1))
    axis.set_major_formatter(FuncFormatter(lambda cell, _: labels.get(round(cell), "")))
