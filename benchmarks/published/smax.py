"""`smax/2s3z` at the task's defaults. MaskablePPO has no teams, so there is no peer."""

from functools import partial

import torchspecs as ts
from benchmarks.published.contest import Contest, Outcome, train_ours

TASK, EPISODES = "smax/2s3z", 500


def _ours(seconds, seed, **options):
    result, took = train_ours(TASK, seed, seconds, **options)
    wins = ts.evaluate(result.policy, TASK, episodes=EPISODES, seed=10**6).win_rate
    return Outcome(100 * wins, result.frames, took)


MAPPO = Contest(f"{TASK}, MAPPO", "95% wins", partial(_ours, 300, central_critic=True), None, 300)
QMIX = Contest(f"{TASK}, QMIX", "80% wins", partial(_ours, 900, algorithm="qmix"), None, 900)
