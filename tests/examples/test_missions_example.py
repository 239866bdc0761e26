import runpy

from examples import curriculum
from tests.docs_code import ROOT


def test_the_picture_shows_the_mission_that_was_asked_for(tmp_path):
    main = runpy.run_path(str(ROOT / "examples" / "missions.py"))["main"]
    figure = main(num_envs=2, episodes=1, out=tmp_path / "missions.png")
    assert (tmp_path / "missions.png").read_bytes().startswith(b"\x89PNG")
    assert [axes.texts[1].get_text() for axes in figure.axes] == ["north", "north"]


def test_the_curriculum_reaches_the_hardest_start(tmp_path, capsys):
    result = curriculum.main(out=tmp_path)
    assert result.by_mission == dict.fromkeys(curriculum.STARTS, 1.0)
    assert result.frames < 20_000
    assert capsys.readouterr().out.count("mastered") == len(curriculum.STARTS)
