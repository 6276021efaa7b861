"""Bad input gets an error that names the cause, before any reply is generated."""

import pytest
import tiny
import torch
import transformers as hf
from tiny import GATE, shouting

import tl_window as tw

NAN = float("nan")
BAD_CALLS = {
    "layers 0-1 and neurons 0-7": lambda s: tw.sweep(s, "L40/F7", shouting()),
    "L0/F8 is outside": lambda s: tw.find_windows(s, [GATE, "L0/F8"], shouting()),
    "L-1/F0 is outside": lambda s: s.budget(tw.Neuron(-1, 0)),
    "is not a target": lambda s: tw.inject(s, "21/2122", 0.3),
    "targets is empty": lambda s: tw.sweep(s, [], shouting()),
    "There are no prompts": lambda s: tw.Behavior([]),
    "Item 1 of the prompts": lambda s: tw.Behavior(["a", None]),
    "exceeds the model's context of 160": lambda s: tw.discover(s, shouting(horizon=158)),
    "is nan. Pass a finite number": lambda s: tw.sweep(s, GATE, shouting(), [0.1, NAN]),
    "is inf": lambda s: tw.pin(s, GATE, float("inf")),
    "zero or not finite": lambda s: tw.Direction(0, torch.zeros(64)),
    "d_model 64": lambda s: s.budget(tw.Direction(0, torch.ones(5))),
    "has no activation": lambda s: tw.pin(s, tw.Direction(0, torch.ones(64)), 1),
    "no mode 'add'": lambda s: tw.sweep(s, GATE, shouting(), mode="add"),
    "no gate 'strict'": lambda s: tw.sweep(s, GATE, shouting(), gate="strict"),
    "is not a dose": lambda s: tw.generate(s, "a", 0.4),
    "horizon must be": lambda s: shouting(horizon=0),
    "two arguments": lambda s: shouting(detect=lambda reply: True),
    "has no detector": lambda s: tw.discover(s, shouting(detect=None)),
    "has no contrast": lambda s: tw.screen(s, shouting(contrast=None)),
    "a pair of lists": lambda s: shouting(contrast=("a", "b")),
    "has no margin": lambda s: tw.attribute(s, shouting(margin=None), GATE),
    "tokenise to nothing": lambda s: tw.attribute(s, shouting(margin=tw.Margin("", "a")), GATE),
    "the same tokens": lambda s: tw.attribute(s, shouting(margin=tw.Margin("a", ["a"])), GATE),
    "the same first token": lambda s: tw.rankers.probe(s, shouting(margin=tw.Margin("ab", "ac"))),
    "The pool is empty": lambda s: tw.compare(s, shouting(), pool=[]),
    "Cannot race": lambda s: tw.compare(s, shouting(), rankers=["gradeint"]),
    "not a band": lambda s: tw.scan(s, shouting(), layers=[2]),
    "L0/F99 is outside": lambda s: tw.scan(s, shouting(), layers=0, neurons=range(100)),
    "need a chat template": lambda s: tw.generate(s, "a", system="Be brief."),
    "limit is 5,000,000": lambda s: tw.sweep(s, GATE, shouting(prompts=["a"] * 100_000), range(51)),
    "limit is 100,000": lambda s: tw.Behavior(["a"] * 100_001),
    "Give one reply for each": lambda s: tw.coherent(s, ["a", "b"], ["c"]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_call_is_refused_before_any_work(planted, message):
    before = planted.engine.passes["rollout"]
    with pytest.raises((ValueError, TypeError), match=message):
        BAD_CALLS[message](planted)
    assert planted.engine.passes["rollout"] == before


def test_a_plain_transformers_model_is_told_how_to_wrap_itself():
    with pytest.raises(TypeError, match="boot_transformers"):
        tw.calibrate(tiny.plain("llama"))


def test_a_mixture_of_experts_has_no_neurons_but_takes_directions():
    subject = tw.calibrate(tiny.bridge(tiny.plain("mixtral")), tiny.PROMPTS)
    with pytest.raises(ValueError, match="mixture of experts"):
        subject.budget("L1/F0")
    dose = [tw.Dose(tw.Direction(1, torch.arange(32.0)), 0.8)]
    assert tw.generate(subject, "Hi", dose, 4) == [tiny.reference_reply(tiny.plain("mixtral"), subject, "Hi", dose, 4)]


def test_an_encoder_is_refused(tmp_path):
    encoder = hf.BertForMaskedLM(
        hf.BertConfig(vocab_size=260, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    )
    encoder.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="decoder-only"):
        tw.load(tmp_path)
    with pytest.raises(ValueError, match="decoder-only"):
        tw.calibrate(tiny.bridge(encoder))


def test_a_model_that_does_not_exist_is_named(tmp_path):
    with pytest.raises(ValueError, match=r"Could not load the model .*nowhere"):
        tw.load(tmp_path / "nowhere")


def test_a_quantised_down_projection_is_refused():
    subject = tw.calibrate(tiny.bridge(tiny.plain("llama")), tiny.PROMPTS)
    weight = subject.model.blocks[1].mlp.out.weight.requires_grad_(False)
    weight.data = (weight * 100).to(torch.int8)
    with pytest.raises(ValueError, match="quantised"):
        subject.budget("L1/F0")


def test_a_detector_that_gives_a_score_is_refused(planted):
    with pytest.raises(TypeError, match="True, False, or None"):
        tw.sweep(planted, GATE, shouting(detect=lambda prompt, reply: 0.7), [0.1])
