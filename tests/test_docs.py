"""The code in the README and the docs runs, and so does every call in the table of the paper."""

import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
from checks import assert_same
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.scoring.judges import QUESTIONS

ROOT = Path(__file__).parent.parent
PAGES = {page.name: page.read_text(encoding="utf-8") for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {
    name: "".join(blocks) for name, text in PAGES.items() if (blocks := re.findall(r"```python\n(.*?)```", text, re.S))
}
PAPER = re.findall(r"^\| ([^|]+) \|[^|]+\| `(.+)` \|$", PAGES["paper.md"], re.M)


OPEN = r"L0/F5 +\+v +open +0\.33 +0\.35 +0\.68 +1\.00"
# What each page prints, in order, when the planted model and its controller stand in for the real ones.
PRINTED = {
    "README.md": [r"1 of 1 branches open", OPEN],
    "tutorial.md": [r"1 of 1 branches open", OPEN, r"1 of 1 open windows hold on 8 new prompts", r"\['[A-Z]{32}'\]"],
    "api.md": [r"^\['ABCDEFGHijkl', 'ABCDEFGHijkl'\]$"],
    "behaviors.md": [
        r"1 of 1 branches open",
        OPEN,
        r"0\.0 +What is music\? +abcde",
        r"1 of 2 branches open, 1 undetermined",
    ],
    "targets.md": [r"L0/mean difference +\+v"],
    "export.md": ["^steered$"],
    "discovery.md": ["already shows"],
    "review.md": [r"hold on 4 new prompts", "questions", "intact model's rate is only 0.00", "over 48 texts"],
    "rankers.md": [r"undosed margin of -0\.80 nats", r"gradient +2 +0 +0 ", r"screen +2 +1 +1 +1\.00"],
}


@pytest.mark.parametrize("page", CODE)
def test_a_pages_code_prints_what_the_planted_model_was_built_to_give(page, planted, monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tw, "load", lambda name: planted.model, raising=False)
    monkeypatch.setattr(tw.behaviors, "operator", shouting)
    code = re.sub(r"L\d+/F\d+", str(CONTROLLER), CODE[page]).replace("g=-0.4", "g=0.5")
    code = re.sub(r"Answer (in capital letters|with bullet points.*')\.", "Shout!", code)
    exec(re.sub(r"matching\(.*\)", "matching('^[A-Z]')", code), names := {})
    printed = capsys.readouterr().out
    assert re.search(".*".join(PRINTED[page]), printed, re.S), printed
    if page == "README.md":
        assert (tmp_path / "window.png").read_bytes().startswith(b"\x89PNG")
        assert planted.model.tokenizer.decode(names["logits"][0, -1].argmax()) == "A"


@pytest.mark.slow
def test_the_readmes_code_runs_as_written(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(CODE["README.md"], {})
    assert re.search(r"L21/F2122 +-v +open", capsys.readouterr().out)


def test_the_example_behaviour_file_reads(tmp_path):
    (tmp_path / "times.toml").write_text(re.search(r"```toml\n(.*?)```", PAGES["behaviors.md"], re.S)[1])
    assert tw.read_behavior(tmp_path / "times.toml").system == "You are a calculator."


def test_the_docs_name_every_public_function_verdict_and_criterion():
    functions = [name for name in tw.__all__ if inspect.isfunction(getattr(tw, name))]
    assert [name for name in functions if not re.search(rf"`(tw\.)?{name}\b", "".join(PAGES.values()))] == []
    names = [*tw.Verdict, *(field.name for field in fields(tw.Criteria))]
    assert [name for name in names if f"`{name}`" not in PAGES["concepts.md"]] == []


def test_one_table_has_every_column_of_windows_and_sweeps_and_no_other(planted):
    found = tw.scan(planted, shouting(), 0, keep=1)
    rows = re.findall(r"^\| (`.+?`) \| (both|Windows|Sweep) \|", PAGES["results.md"], re.M)
    for result in (found, found.sweep):
        listed = " ".join(names for names, kind in rows if kind in ("both", type(result).__name__))
        assert set(re.findall(r"\w+", listed)) == {*result.to_frame().columns, "routed"}


def test_every_ranker_has_a_row_in_the_table():
    rows = " ".join(re.findall(r"^\| (`.+?`) \|", PAGES["rankers.md"].partition("## Measured")[0], re.M))
    assert set(re.findall(r"\w+", rows)) == set(tw.rankers.RANKERS)


def test_every_file_that_the_architecture_page_names_exists():
    paths = re.findall(r"`([\w/]+(?:\.pyi?|\.md|/))`", PAGES["architecture.md"])
    assert len(paths) > 20
    assert [path for path in paths if not any((root / path).exists() for root in (ROOT, ROOT / "tl_window"))] == []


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
        "tw": tw, "subject": planted, "base": planted, "behavior": shouting(),
        "neuron": CONTROLLER, "g": 0.5, "other": "L1/F3",
        "sweep": shouted, "found": tw.windows(shouted), "forecast": tw.fit_ceiling(planted, 3, behavior=shouting()),
        "groups": {"early": ["a"], "late": ["t"]}, "requests": ["a", "b"], "declines": str.islower,
        "judge": lambda prompt, reply: dict.fromkeys(QUESTIONS, reply.isupper()),
    }  # fmt: skip


@pytest.mark.thorough
@pytest.mark.parametrize(("place", "call"), PAPER, ids=[place for place, _ in PAPER])
def test_each_call_gives_a_result_that_shows_saves_and_draws(place, call, names, tmp_path):
    result = eval(call, names)
    assert result is not None
    if isinstance(result, tw.Result):
        result.save(tmp_path / "result")
        back = tw.read(tmp_path / "result")
        assert_same(back, result)
        assert len(back) and repr(back) == repr(result) and "<table" in back._repr_html_()
        if not isinstance(back, tw.Scores | tw.Attribution):
            figure = tw.plot.figure(back)
            assert any(axes.has_data() for axes in figure.axes) and figure._repr_png_().startswith(b"\x89PNG")
