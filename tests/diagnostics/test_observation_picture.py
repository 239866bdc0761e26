import numpy as np
import pytest
from matplotlib.image import imread

import torchspecs as ts
from tests.observations.cameras import Counter, vector_counter
from torchspecs.diagnostics.observation_picture import draw_inputs, save_observation_picture
from torchspecs.diagnostics.spec_table import spec_rows


def stacked():
    raw = Counter(start=100, masked=True)
    return ts.select_observations(
        raw, cnn_keys="rgb", mlp_keys="state", decoder_mlp_keys=[], frame_stack=3, grayscale=True
    )


def test_the_table_tells_inputs_from_what_only_rules_read():
    assert [row[1:] for row in spec_rows(stacked())][:3] == [
        ("rgb", "(3, 1, 64, 64)", "uint8", "cnn input"),
        ("state", "(2,)", "float32", "mlp input"),
        ("secret", "(1,)", "float32", "for rules and hooks"),
    ]


def test_the_table_gives_one_agents_shapes_without_a_selection():
    first, second, _ = spec_rows(ts.make("vmas/navigation", num_envs=3))
    assert first == ("agents x4", "agents.observation", "(18,)", "float32", "mlp input")
    assert second.key == "agents.action"


def test_the_picture_shows_the_frames_oldest_first_and_the_vectors_values():
    env = stacked()
    *frames, bars = draw_inputs(env, env.rollout(3)[-1]).axes
    shades = [np.unique(axes.images[0].get_array()).item() * 255 for axes in frames]
    assert shades == pytest.approx([100, 101, 102])
    assert [bar.get_height() for bar in bars.patches] == [102, 102]


def test_a_name_in_the_picture_stays_text(tmp_path):
    env = ts.select_observations(vector_counter(), mlp_keys=r"$\nonsense{$")
    path = save_observation_picture(env, tmp_path / "new" / "seen.PNG")
    assert imread(path).std() > 0


def test_a_picture_that_cannot_be_written_says_why_and_leaves_nothing(tmp_path):
    with pytest.raises(ts.SetupError, match=r"name in \.png"):
        save_observation_picture(stacked(), tmp_path / "seen.txt")
    (tmp_path / "taken.png").mkdir()
    with pytest.raises(ts.SetupError, match="cannot write"):
        save_observation_picture(stacked(), tmp_path / "taken.png")
    assert [path.name for path in tmp_path.iterdir()] == ["taken.png"]
