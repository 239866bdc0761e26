"""`python -m benchmarks [TOPIC ...]` prints each ratio with its range, and draws the chart."""

import importlib
import logging
import os
import sys

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", ORT_DISABLE_TELEMETRY="1")
os.environ["KINETO_LOG_LEVEL"] = "6"  # Otherwise the memory profiler logs every start.

import torch
from matplotlib.figure import Figure

from benchmarks.harness import Result

TOPICS = (
    "categorical",
    "multi_categorical",
    "collection",
    "dqn_update",
    "observations",
    "missions",
    "act",
    "onnx_latency",
    "growth",
    "saturation",
    "collector_step",
    "own_loop",
    "equal_settings",
    "off_the_plain_case",
    "dqn_training",
    "mappo",
    "search",
    "other_work",
    "shaped",
    "taxi",
    "set_ups",
    "wall_clock",
)
CHART = "docs/img/performance.png"


def row(result: Result) -> str:
    """Format a result as a Markdown table row."""
    spread = f"{min(result.ratios):.3g} to {max(result.ratios):.3g}"
    verdict = ""
    if result.target is not None:
        verdict = f"{result.target:.3g}" + ("" if result.median >= result.target else ", missed")
    cells = (result.name, result.peer, f"**{result.median:.3g}**", spread, verdict, result.note)
    return f"| {' | '.join(cells)} |"


def draw(results: list[Result]) -> None:
    """Plot the speed-ups whose target is above 1."""
    shown = [result for result in results if (result.target or 0) > 1][::-1]
    figure = Figure(figsize=(9, 0.32 * len(shown) + 1.1), dpi=110, layout="constrained")
    axes = figure.subplots()
    rows = range(len(shown))
    axes.barh(rows, [result.median - 1 for result in shown], left=1, color="#9ecae1")
    for place, result in enumerate(shown):
        beyond = 1.06 * max(result.median, result.target or 0)
        axes.text(beyond, place, f"{result.median:.3g}x", va="center", fontsize=9)
    axes.plot([result.target for result in shown], rows, "k|", markersize=12, label="target")
    axes.set_yticks(rows, [result.name for result in shown], fontsize=9)
    axes.set(xscale="log", xlabel="speed-up over the baseline", xlim=(1, None))
    axes.margins(x=0.1)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(CHART)


def main(topics: list[str]) -> None:
    torch.set_num_threads(1)
    logging.disable(logging.INFO)
    results = []
    print("| Benchmark | Baseline | Ratio | Range | Target | Measured |\n|---|---|---|---|---|---|")
    for topic in topics or TOPICS:
        for result in importlib.import_module(f"benchmarks.{topic}").run():
            print(row(result), flush=True)
            results.append(result)
    if not topics:
        draw(results)


if __name__ == "__main__":
    main(sys.argv[1:])
