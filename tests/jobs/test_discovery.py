"""From a behaviour to its controllers."""

import re
import sys

import pytest
import tiny
from checks import assert_same, counting
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.jobs import screening
from tl_window.measure.pilots import pilot
from tl_window.ranking.shortlists import shortlist


def begins_loud(**changes):
    """After a `!` the planted model gives one capital letter, so this detector fires on the first contrast list."""
    return shouting(detect=lambda prompt, reply: reply[:1].isupper()).but(**changes)


@pytest.mark.parametrize("margin", [shouting().margin, None], ids=["margin", "no margin"])
def test_discover_finds_the_planted_controller_and_searches_nothing_else(planted, margin):
    found = tw.discover(planted, begins_loud(margin=margin))
    (row,) = found.to_frame().itertuples()
    assert (row.target, row.sign, row.verdict) == (str(CONTROLLER), 1, "open")
    assert (row.controls, row.controls_open, row.control_rate) == (3, 0, 0)
    funnel = found.tables["funnel"].set_index("stage").kept
    assert (funnel.neurons, funnel.hit, funnel.searched, funnel.controllers) == (16, 1, 1, 1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "controllers"),
    [
        ("operator", {"L21/F2122", "L23/F2509"}),
        ("language:zh", {"L4/F2262", "L10/F344"}),
        ("numbered_list", {"L15/F2085"}),
    ],
)
def test_discover_finds_the_known_controllers(name, controllers):
    subject = tw.calibrate(tw.load("HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32"))
    assert controllers <= set(tw.discover(subject, tw.behaviors.named(name)).controllers)


@pytest.mark.thorough
def test_a_repeated_call_runs_nothing_and_gives_the_same(planted, tmp_path):
    first = tw.discover(planted, begins_loud(), out=tmp_path)
    with counting(planted) as ran:
        again = tw.discover(planted, begins_loud(), out=tmp_path)
    assert not ran
    assert_same(first, again)
    assert_same(first, tw.discover(planted, begins_loud()))


@pytest.mark.thorough
@pytest.mark.parametrize("favourites", [4, 0])
def test_a_controller_is_shown_once_and_a_favourite_before_any_probe(planted, monkeypatch, capsys, favourites):
    def marked(*arguments):
        print("probing", file=sys.stderr)
        return shortlist(*arguments)

    monkeypatch.delenv("TQDM_DISABLE")
    monkeypatch.setattr(screening, "FAVOURITES", favourites)
    monkeypatch.setattr(screening, "shortlist", marked)
    tw.discover(planted, begins_loud())
    told = re.findall(r"^probing$|L0/F5 on \+v shows", capsys.readouterr().err, re.MULTILINE)
    assert told == (["L0/F5 on +v shows", "probing"] if favourites else ["probing", "L0/F5 on +v shows"])


@pytest.mark.thorough
@pytest.mark.parametrize("overlap", [False, True])
def test_no_neuron_is_chosen_on_a_prompt_that_it_is_measured_on(planted, monkeypatch, overlap):
    behavior = begins_loud()
    if overlap:
        behavior = behavior.but(contrast=([f"{prompt}!" for prompt in behavior.prompts], behavior.prompts))
    piloted_on = []

    def noting_prompts(selection, *arguments, **options):
        piloted_on.extend(selection.behavior.prompts)
        return pilot(selection, *arguments, **options)

    monkeypatch.setattr("tl_window.jobs.discovery.pilot", noting_prompts)
    found = tw.discover(planted, behavior)
    chosen_on = {*piloted_on, *found.settings.behavior.contrast[1]}
    assert found.controllers == [str(CONTROLLER)] and piloted_on
    assert not chosen_on & set(found.sweep.to_frame().prompt)


@pytest.mark.thorough
@pytest.mark.parametrize("without_it", [["go x", "go y"], [f"go {letter}" for letter in "zyxwvutsrq"]], ids=len)
def test_contrast_lists_may_be_unequal_and_unpaired(planted, without_it):
    behavior = begins_loud(contrast=(shouting().contrast[0], without_it), margin=None)
    assert tw.discover(planted, behavior).controllers == [str(CONTROLLER)]


def test_a_detector_that_never_fires_is_told_so_early_and_gets_no_search(planted, tmp_path):
    with pytest.warns(UserWarning, match="fired on no reply to the first contrast list"):
        found = tw.discover(planted, shouting(detect=lambda prompt, reply: False), out=tmp_path)
    assert len(found) == len(found.sweep) == 0 and "fired on no reply" in repr(tw.read(tmp_path))


@pytest.mark.thorough
def test_a_margin_finds_what_the_first_contrast_list_never_shows(planted):
    quiet = shouting(contrast=([f"to {letter}" for letter in "mnop"], shouting().contrast[1]))
    with pytest.warns(UserWarning, match="fired on no reply"):
        assert tw.discover(planted, quiet).controllers == [str(CONTROLLER)]


@pytest.mark.thorough
def test_a_detector_that_knows_only_its_own_prompts_is_measured_on_two_thirds_of_them(planted):
    known = dict.fromkeys(shouting().prompts, str.isupper)
    with pytest.warns(UserWarning, match="fired on no reply"):
        found = tw.discover(planted, shouting(detect=lambda prompt, reply: known[prompt](reply)))
    assert found.controllers == [str(CONTROLLER)] and len(found.tables["baseline"]) == 8


@pytest.mark.thorough
def test_the_effort_sets_how_many_are_probed(llama):
    def shortlisted(effort):
        behavior = tw.Behavior(["a", "b"], lambda prompt, reply: False, (tiny.PROMPTS[:2], tiny.PROMPTS[2:]), horizon=2)
        with pytest.warns(UserWarning, match="fired on no reply"):
            found = tw.discover(llama.subject, behavior, effort=effort, gate=lambda prompt, reply: True)
        return found.tables["funnel"].set_index("stage").kept.shortlisted

    assert shortlisted(0.01) <= 5 * 8 and shortlisted(1000) == 2 * 4 * 48
    with pytest.raises(ValueError, match="effort is 0"):
        tw.discover(llama.subject, shouting(), effort=0)
