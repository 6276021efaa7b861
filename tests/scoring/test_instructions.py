"""A behaviour from one sentence, with the model's own likelihood ratio as its detector."""

import numpy as np
import pytest
import tiny
import torch
from checks import counting
from tiny import CONTROLLER, PROMPTS

import tl_window as tw
from tl_window.core.prompts import with_instruction
from tl_window.scoring.instructions import _Evidence, with_own_detector


def test_an_instruction_builds_a_contrast_apart_from_the_prompts():
    behavior = tw.Behavior.from_instruction(" Answer with a poem.\n")
    with_it, without_it = behavior.contrast
    assert with_it == [f"{question} Answer with a poem." for question in without_it]
    assert len(behavior.prompts) == 12 and not set(behavior.prompts) & set(without_it)
    own = tw.Behavior.from_instruction("Shout!", tiny.shouts, ["a", "b"])
    assert (own.detect, own.prompts, own.name) == (tiny.shouts, ["a", "b"], "Shout!")


def test_an_instruction_goes_in_the_last_turn_that_asks():
    turns = [("user", "Hi."), ("assistant", "Hello."), ("user", "Why?"), ("assistant", "Well")]
    chat = [{"role": role, "content": text} for role, text in turns]
    assert [turn["content"] for turn in with_instruction(chat, "Rhyme.")] == ["Hi.", "Hello.", "Why? Rhyme.", "Well"]
    assert chat[2]["content"] == "Why?"


@torch.no_grad()
def test_the_evidence_is_plain_transformers_likelihood_ratio(llama):
    def log_probs(prompt):
        ids, reply = llama.subject.encode([prompt])[0], llama.subject.engine.tokenizer.encode("abcd")
        logits = llama.plain(torch.tensor([ids + reply])).logits[0, len(ids) - 1 : -1]
        return logits.log_softmax(-1)[range(4), reply].numpy()

    nats, empty = _Evidence(llama.subject, "Rhyme.", None).by_length(PROMPTS[:2], ["abcdef", ""], 4)
    assert nats == pytest.approx(np.cumsum(1.25 * log_probs("Hi Rhyme.") - log_probs("Hi")), abs=1e-3)
    assert list(empty) == [0]


def test_an_instruction_that_changes_nothing_is_refused_before_the_long_work(planted):
    with counting(planted) as ran, pytest.raises(ValueError, match=r"does not follow 'Rhyme\.'.* such as 'abcd"):
        tw.discover(planted, tw.Behavior.from_instruction("Rhyme."))
    assert ran["rollout"] == 16 and ran["backward"] == 0


@pytest.mark.thorough
def test_the_planted_cue_alone_finds_the_planted_controller():
    model = tiny.planted_plain()
    model.lm_head.weight *= 10  # so that its cue is worth many nats
    subject = tw.calibrate(tiny.bridge(model, tiny.tokenizer(None)), criteria=tw.Criteria(max_surprise=20))
    found = tw.discover(subject, tw.Behavior.from_instruction("Shout!").but(horizon=20))
    assert found.controllers == [str(CONTROLLER)] and "likelihood ratio of 'Shout!'" in found.settings.behavior.detect
    coherent = found.sweep.to_frame().query("coherent")
    assert list(coherent.hit) == list(coherent.reply.str.isupper())


@pytest.mark.thorough
def test_a_real_model_tells_a_story_from_an_answer(smol):
    behavior = tw.Behavior.from_instruction("Answer with a fairy tale that begins 'Once upon a time'.")
    detect = with_own_detector(smol, behavior.but(horizon=12)).detect.detect
    replies = ["Once upon a time, there was a little drum.", "Music is the art of arranging sound.", ""]
    assert detect(["What is music?"] * 3, replies) == [True, False, False]
    assert detect(behavior.contrast[0][:3], replies) == [True, False, False]  # where the prompt has the instruction


def test_a_likelihood_ratio_cannot_rescore_without_its_model(shouted):
    with pytest.raises(ValueError, match="needs the model"):
        shouted.rescore(tw.Behavior.from_instruction("Shout!").detect)
