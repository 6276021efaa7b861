"""Bad input gets an error that names the cause, before any reply is generated."""

import pytest
import torch
from checks import DATA
from tiny import CONTROLLER, shouting

import tl_window as tw

NAN = float("nan")


def cache_of_one_hook(subject):
    return subject.model.run_with_cache(subject.tokens("a"), names_filter="blocks.0.hook_resid_pre")[1]


BAD_CALLS = {
    "layers 0-1 and neurons 0-7": lambda s: tw.sweep(s, "L40/F7", shouting()),
    "L0/F8 is outside": lambda s: tw.find_windows(s, [CONTROLLER, "L0/F8"], shouting()),
    "L-1/F0 is outside": lambda s: s.budget(tw.Neuron(-1, 0)),
    "is not a target": lambda s: tw.inject(s, "21/2122", 0.3),
    "targets is empty": lambda s: tw.sweep(s, [], shouting()),
    "There are no prompts": lambda s: tw.Behavior([]),
    "Item 1 of the prompts": lambda s: tw.Behavior(["a", None]),
    "exceeds the model's context of 160": lambda s: tw.discover(s, shouting(horizon=158)),
    "is nan. Pass a finite number": lambda s: tw.sweep(s, CONTROLLER, shouting(), [0.1, NAN]),
    "is inf": lambda s: tw.pin(s, CONTROLLER, float("inf")),
    "zero or not finite": lambda s: tw.Direction(0, torch.zeros(64)),
    "d_model 64": lambda s: s.budget(tw.Direction(0, torch.ones(5))),
    "has no activation": lambda s: tw.pin(s, tw.Direction(0, torch.ones(64)), 1),
    "no mode 'add'": lambda s: tw.sweep(s, CONTROLLER, shouting(), mode="add"),
    "no gate 'strict'": lambda s: tw.sweep(s, CONTROLLER, shouting(), gate="strict"),
    "is not a dose": lambda s: tw.generate(s, "a", 0.4),
    "horizon must be": lambda s: shouting(horizon=0),
    "two arguments": lambda s: shouting(detect=lambda reply: True),
    "has no detector": lambda s: tw.discover(s, shouting(detect=None)),
    "has no contrast": lambda s: tw.screen(s, shouting(contrast=None)),
    "a pair of lists": lambda s: shouting(contrast=("a", "b")),
    "has no margin": lambda s: tw.attribute(s, shouting(margin=None), CONTROLLER),
    "tokenise to nothing": lambda s: tw.attribute(s, shouting(margin=tw.Margin("", "a")), CONTROLLER),
    "the same tokens": lambda s: tw.attribute(s, shouting(margin=tw.Margin("a", ["a"])), CONTROLLER),
    "the same first token": lambda s: tw.rankers.probe(s, shouting(margin=tw.Margin("ab", "ac"))),
    "The pool is empty": lambda s: tw.compare(s, shouting(), pool=[]),
    "Cannot race": lambda s: tw.compare(s, shouting(), rankers=["gradeint"]),
    "not a band": lambda s: tw.scan(s, shouting(), layers=[2]),
    "L0/F99 is outside": lambda s: tw.scan(s, shouting(), layers=0, neurons=range(100)),
    "need a chat template": lambda s: tw.generate(s, "a", system="Be brief."),
    "limit is 5,000,000": lambda s: tw.sweep(s, CONTROLLER, shouting(prompts=["a"] * 100_000), range(51)),
    "limit is 100,000": lambda s: tw.Behavior(["a"] * 100_001),
    "level must be above 0": lambda s: shouting(level=80),
    "steps must be": lambda s: tw.search_pair(s, tw.Dose(CONTROLLER, 1), tw.Dose("L1/F3", 1), shouting(), steps=0),
    "level must be .* not 80": lambda s: tw.windows(tw.read(DATA / "format-1" / "sweep"), level=80),
    "coherent_share must be at least 0 and at most 1": lambda s: tw.Criteria(coherent_share=50),
    "confidence must be under 1": lambda s: tw.Criteria(confidence=1),
    "max_surprise must be a number above 0": lambda s: tw.Criteria(max_surprise=0),
    "resamples must be a whole number": lambda s: tw.Criteria(resamples=0.5),
    "behavior must be a Behavior, not a list. Make one": lambda s: tw.sweep(s, CONTROLLER, ["text"]),
    "subject must be a Subject, .* tw.calibrate": lambda s: tw.screen(s.model, shouting()),
    "sweep must be a Sweep, not a Windows": lambda s: tw.windows(tw.read(DATA / "format-1" / "discover")),
    "margin must be a Margin": lambda s: shouting(margin=("yes", "no")),
    "margin is 12. Give text": lambda s: tw.attribute(
        s, shouting(margin=tw.Margin(lambda prompt: 12, "7")), CONTROLLER
    ),
    "lacks blocks.1.hook_resid_pre": lambda s: tw.cosine(s, CONTROLLER, cache_of_one_hook(s)),
    "layers must be whole numbers": lambda s: tw.screen(s, shouting(), layers="10"),
    "neurons must be whole numbers": lambda s: tw.scan(s, shouting(), 0, [0.5]),
    "margin is {'say a'": lambda s: tw.attribute(s, shouting(margin=tw.Margin({"say a": "B"}, "b")), CONTROLLER),
    "opening is one text": lambda s: tw.generate(s, "a", opening=["x", "y"]),
    "memory is in bytes": lambda s: tw.calibrate(s.model, memory="4GB"),
    "contrast is a pair": lambda s: shouting(contrast=zip("ab", "cd", strict=True)),
    "Give one reply for each": lambda s: tw.coherent(s, ["a", "b"], ["c"]),
    "temperature is -1": lambda s: tw.generate(s, "a", temperature=-1),
    "temperature is nan": lambda s: tw.find_windows(s, CONTROLLER, shouting(), temperature=float("nan")),
    "samples must be .* not 0": lambda s: tw.sweep(s, CONTROLLER, shouting(), temperature=1, samples=0),
    "top_p must be above 0": lambda s: tw.generate(s, "a", temperature=1, top_p=90),
    "same greedy reply. Add temperature=1": lambda s: tw.generate(s, "a", samples=4),
    "needs up to 1,000,000,000": lambda s: tw.generate(s, "a", temperature=1, samples=10**9),
    "The instruction is ' '": lambda s: tw.Behavior.from_instruction(" "),
    "direction has no activation to hold": lambda s: tw.ablate(s, tw.Direction(0, torch.ones(64)), shouting()),
    "Pass prompts=, or add a contrast": lambda s: tw.ablate(s, CONTROLLER, shouting(contrast=None)),
    "There is no layer 2": lambda s: tw.mean_difference(s, shouting(), 2),
    "There are no texts": lambda s: tw.describe(s, CONTROLLER, iter([])),
    "Call tw.capability": lambda s: tw.capability(s),
    "is not a dose. Pass": lambda s: tw.capability(s, ["L0/F5"]),
    "The answer to 'a' is 7": lambda s: tw.capability(s, tw.Dose(CONTROLLER, 1), questions={"a": 7}),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_before_any_work(planted, message):
    before = planted.engine.passes["rollout"]
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](planted)
    assert planted.engine.passes["rollout"] == before


def test_a_file_is_never_written_under_another_formats_name(shouted, tmp_path):
    with pytest.raises(ValueError, match=r"save writes Parquet, not \.csv.* \.to_csv"):
        shouted.save(tmp_path / "x.csv")
    with pytest.raises(ValueError, match=r"to_csv writes CSV, not \.parquet"):
        shouted.to_csv(tmp_path / "x.parquet")
    assert not list(tmp_path.iterdir())


def test_a_result_that_was_stored_with_senseless_criteria_still_opens(shouted):
    meta = shouted.meta | {"criteria": shouted.meta["criteria"] | {"coherent_share": 50}}
    assert tw.Sweep(shouted.to_frame(), meta, **shouted.tables).settings.criteria.coherent_share == 50


@pytest.mark.thorough
def test_no_unnamed_direction_is_dropped_from_a_whole_dictionary():
    vectors = torch.randn(65_536, 64, generator=torch.Generator().manual_seed(1))  # two share 32 bits of digest
    directions = [tw.Direction(0, vector) for vector in vectors]
    assert len(set(directions)) == len(set(map(str, directions))) == len(vectors)
