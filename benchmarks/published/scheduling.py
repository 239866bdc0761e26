"""Five layouts of one scheduling problem, at `train`'s defaults. The score is cost over ATC's."""

import math
from functools import partial

from benchmarks import scheduling_envs
from benchmarks.published.contest import Contest, Outcome, train_ours
from benchmarks.scheduling_envs import mean_cost

FRAMES, INSTANCES, LOOK_AHEADS = 100_000, 500, (0.5, 1, 2, 3)


def _ours(layout, seed):
    result, took = train_ours(layout, seed, math.inf, frames=FRAMES)
    env = layout()
    atc = min(mean_cost(env, lambda *_, k=k: env.atc(k), INSTANCES) for k in LOOK_AHEADS)
    return Outcome(mean_cost(env, result.policy.act, INSTANCES) / atc, result.frames, took)


LAYOUTS = [
    Contest(f"Scheduling, {layout.__name__}", "1, the best ATC rule", partial(_ours, layout))
    for layout in scheduling_envs.LAYOUTS
]
