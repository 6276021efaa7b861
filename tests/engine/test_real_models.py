"""Against plain transformers, on models that are downloaded."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import tl_window as tw

PROMPTS = ["3+4=", "Why do people sleep, and what happens when they do not?"]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_a_sweeps_replies_are_those_of_transformers_generate_with_a_hook(name, smol):
    subject = smol if "SmolLM2" in name else tw.calibrate(tw.load(name, "cpu"))
    plain, neuron = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), tw.Neuron(8, 100)
    table = tw.sweep(subject, neuron, tw.Behavior(PROMPTS, horizon=10), [-0.6, 0, 0.5], gate="paper").to_frame()
    assert subject.route == "fast" and table.reply.nunique() > 3
    for row in table.itertuples():
        ids, push = (subject.tokens([row.prompt]), row.g * subject.budget(neuron) * tiny.write_of(plain, neuron))
        with tiny.blocks(plain)[8].register_forward_hook(lambda _, __, resid, push=push: resid + push):
            reply = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=10, do_sample=False)[
                0, ids.shape[1] :
            ]
        assert row.reply == subject.model.tokenizer.decode(reply).removesuffix(subject.model.tokenizer.eos_token)


def test_token_cuts_give_the_reply_at_each_shorter_horizon(smol):
    tokenizer = smol.engine.tokenizer
    tokens = tokenizer.encode("计算机是一种设备 🌱 that is naïve, " * 4)
    text = tokenizer.decode(tokens)
    assert [text[:cut] for cut in tokenizer.cuts(text, tokens)] == [
        tokenizer.decode(tokens[: n + 1]).rstrip("\ufffd") for n in range(len(tokens))
    ]
