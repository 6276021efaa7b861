"""Bad input gets an error that names the cause, before any reply is generated."""

import pytest
import torch
from tiny import CONTROLLER, shouting

import tl_window as tw

NAN = float("nan")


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
    "Give one reply for each": lambda s: tw.coherent(s, ["a", "b"], ["c"]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_before_any_work(planted, message):
    before = planted.engine.passes["rollout"]
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](planted)
    assert planted.engine.passes["rollout"] == before


def test_a_detector_that_gives_a_score_is_refused(planted):
    with pytest.raises(TypeError, match="True, False, or None"):
        tw.sweep(planted, CONTROLLER, shouting(detect=lambda prompt, reply: 0.7), [0.1])
