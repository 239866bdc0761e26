"""Latency of one greedy action: the exported model in onnxruntime against the torch policy."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torchrl.envs import ExplorationType, set_exploration_type

import torchspecs as ts
from benchmarks.harness import Result, compare


def one_action(name: str, task: str, group: str | None = None, **kwargs: int) -> Result:
    import onnxruntime

    env = ts.make(task, seed=0, **kwargs)
    policy, state = ts.MaskedPolicy(env), env.reset()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        path = ts.export_onnx(policy, Path(folder) / "policy.onnx")
        session = onnxruntime.InferenceSession(path, options)
    rows = state[group].reshape(-1) if group else state.reshape(-1)
    feed = {value.name: rows[value.name].numpy() for value in session.get_inputs()}
    # For a fair baseline, run torch without autograd, both with and without validation.
    unchecked = ts.MaskedPolicy(env, validate_args=False)
    baselines = {
        "Torch policy": lambda: policy(state),
        "Torch policy, validate_args=False": lambda: unchecked(state),
    }
    with torch.inference_mode(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return compare(name, lambda: session.run(None, feed), baselines, target=3)


def run() -> Iterator[Result]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when onnxruntime is imported.
    yield one_action("One Taxi action in onnxruntime", "gym/Taxi-v4")
    yield one_action(
        "One action for 4 VMAS agents in onnxruntime", "vmas/navigation", "agents", num_envs=1
    )
