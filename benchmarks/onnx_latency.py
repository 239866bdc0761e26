"""One greedy action from the exported model under onnxruntime, against the policy in torch."""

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
    # Torch at its best: no autograd, and both of its modes of validation as peers.
    unchecked = ts.MaskedPolicy(env, validate_args=False)
    peers = {
        "the torch policy": lambda: policy(state),
        "the torch policy, unvalidated": lambda: unchecked(state),
    }
    with torch.inference_mode(), set_exploration_type(ExplorationType.DETERMINISTIC):
        return compare(name, lambda: session.run(None, feed), peers, target=3)


def run() -> Iterator[Result]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Read when onnxruntime is imported.
    yield one_action("One Taxi action under onnxruntime", "gym/Taxi-v4")
    yield one_action(
        "One action for 4 VMAS agents under onnxruntime", "vmas/navigation", "agents", num_envs=1
    )
