"""The code in the README and the docs runs, and so does every call in the table of the paper."""

import re
from pathlib import Path

import pytest
from test_storage import assert_same
from tiny import GATE, shouting

import tl_window as tw
from tl_window.scoring.judges import QUESTIONS

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {
    name: "".join(blocks) for name, text in PAGES.items() if (blocks := re.findall(r"```python\n(.*?)```", text, re.S))
}
PAPER = re.findall(r"^\| ([^|]+) \|[^|]+\| `(.+)` \|$", PAGES["paper.md"], re.M)


@pytest.mark.parametrize("page", CODE)
def test_a_pages_code_runs_on_the_planted_model(page, planted, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tw, "load", lambda name: planted.model, raising=False)
    monkeypatch.setattr(tw.behaviors, "operator", shouting)
    exec(re.sub(r"L\d+/F\d+", str(GATE), CODE[page]), {})
    assert capsys.readouterr().out


@pytest.mark.slow
def test_the_readmes_code_runs_as_written(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(CODE["README.md"], {})
    assert re.search(r"L21/F2122 +-v +open", capsys.readouterr().out)


def test_the_example_behaviour_file_reads(tmp_path):
    (tmp_path / "times.toml").write_text(re.search(r"```toml\n(.*?)```", PAGES["behaviors.md"], re.S)[1])
    assert tw.read_behavior(tmp_path / "times.toml").system == "You are a calculator."


def test_every_link_leads_somewhere():
    for name, text in PAGES.items():
        for link in re.findall(r"\]\((?!http)([^)#]+)", text):
            assert (ROOT / ("" if name == "README.md" else "docs") / link).exists(), (name, link)


def test_the_table_has_every_figure_and_table_of_the_paper():
    places = " ".join(place for place, _ in PAPER)
    for kind, last in (("Fig", 19), ("Table", 15)):
        listed = re.findall(rf"{kind}s?\.? ((?:\d+(?:, )?)+)", places)
        assert {int(number) for numbers in listed for number in re.findall(r"\d+", numbers)} == set(range(1, last + 1))


@pytest.fixture(scope="module")
def names(planted, shouted):
    return {
        "tw": tw, "subject": planted, "base": planted, "behavior": shouting(), "gate": GATE, "g": 0.5, "other": "L1/F3",
        "sweep": shouted, "found": tw.windows(shouted), "forecast": tw.fit_ceiling(planted, 3, behavior=shouting()),
        "groups": {"early": ["a"], "late": ["t"]}, "requests": ["a", "b"], "declines": str.islower,
        "judge": lambda prompt, reply: dict.fromkeys(QUESTIONS, reply.isupper()),
    }  # fmt: skip


@pytest.mark.parametrize(("place", "call"), PAPER, ids=[place for place, _ in PAPER])
def test_each_call_gives_a_result_that_shows_saves_and_draws(place, call, names, tmp_path):
    result = eval(call, names)
    assert repr(result)
    if isinstance(result, tw.Result):
        result.save(tmp_path / "result")
        back = tw.read(tmp_path / "result")
        assert_same(back, result)
        assert len(back) and repr(back) == repr(result) and "<table" in back._repr_html_()
        if not isinstance(back, tw.Scores | tw.Attribution):
            tw.plot.figure(back).savefig(tmp_path / f"{type(back).__name__}.png")
