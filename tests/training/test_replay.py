import io

import numpy as np
import torch
from hypothesis import given, settings, strategies as st
from tensordict import TensorDict

from torchspecs.algorithms.replay.buffer import Replay
from torchspecs.spec.tensordicts import as_batch, as_tensordict

KEYS = ["time", ("next", "agents", "env"), "absent"]


def steps_of(envs, start, count):
    env, time = torch.meshgrid(torch.arange(envs), torch.arange(count) + start, indexing="ij")
    agents = TensorDict(
        env=env[..., None].expand(-1, -1, 2).bfloat16(), batch_size=[envs, count, 2]
    )
    return TensorDict({"time": time, "next": {"agents": agents}, "unused": time}, [envs, count])


def filled(envs, room, counts):
    replay = Replay(KEYS, envs, room)
    for start, count in zip(np.cumsum([0, *counts]), counts, strict=False):
        replay.add(as_batch(steps_of(envs, int(start), count)))
    return replay


def taken(replay, rows):
    return as_tensordict(replay.batch(rows))


def frames_of(td):
    envs = td["next", "agents", "env"][..., 0].flatten().long().tolist()
    return list(zip(envs, td["time"].flatten().tolist(), strict=True))


SIZES = st.integers(1, 3), st.integers(1, 7), st.lists(st.integers(1, 9), min_size=1, max_size=4)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(*SIZES, st.integers(1, 7))
def test_it_gives_every_newest_frame_and_only_consecutive_sequences(envs, room, counts, length):
    replay, end = filled(envs, room, counts), sum(counts)
    held = {(env, time) for env in range(envs) for time in range(max(end - room, 0), end)}
    assert set(frames_of(taken(replay, replay.draw(500)))) == held
    length = min(length, replay.filled)
    sample = taken(replay, replay.draw_sequences(500, length))
    assert set(frames_of(sample)) == held
    assert (sample["time"].diff() == 1).all()
    assert not sample["next", "agents", "env"].diff(dim=1).any()
    assert sample["next", "agents"].shape == (500, length, 2)
    newest = steps_of(envs, end - length, length).exclude("unused")
    torch.testing.assert_close(taken(replay, replay.newest(length)).to_dict(), newest.to_dict())


@settings(max_examples=50, derandomize=True, deadline=None)
@given(*SIZES, st.integers(1, 3), st.integers(1, 9))
def test_a_saved_buffer_goes_into_one_of_any_size(envs, room, counts, new_envs, new_room):
    old, file = filled(envs, room, counts), io.BytesIO()
    torch.save(old.state_dict(), file)
    file.seek(0)
    new = Replay(KEYS, new_envs, new_room)
    new.load_state_dict(torch.load(file, weights_only=True))
    new.add(as_batch(steps_of(new_envs, 1000, 1)))
    assert new.filled == min(len(old) // new_envs + 1, new_room)
    kept = taken(new, new.newest(new.filled))[:, :-1]
    assert len(set(frames_of(kept))) == new_envs * (new.filled - 1)
    assert set(frames_of(kept)) <= set(frames_of(taken(old, old.newest(old.filled))))
    if new_envs == envs:
        assert frames_of(kept) == frames_of(taken(old, old.newest(new.filled - 1)))


def test_a_saved_buffer_of_other_shapes_is_left_out():
    state = filled(2, 5, [3]).state_dict()
    state["columns"]["time",] = torch.zeros(6, 4)
    new = Replay(KEYS, 2, 5)
    new.load_state_dict(state)
    new.add(as_batch(steps_of(2, 0, 1)))
    assert len(new) == 2


def test_the_columns_show_the_steps_that_are_added_later():
    replay = filled(2, 5, [3])
    columns = replay.columns()
    replay.add(as_batch(steps_of(2, 3, 4)))
    found = replay.as_added(columns.rows(torch.from_numpy(replay.newest(4).ravel())))
    expected = as_batch(steps_of(2, 3, 4).reshape(-1))
    torch.testing.assert_close(found.select(KEYS), expected.select(KEYS))
