"""Against plain transformers, on models that are downloaded."""

import gc

import pytest
import tiny
import tiny_experts
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

import tl_window as tw

PROMPTS = ["3+4=", "Why do people sleep, and what happens when they do not?"]


@pytest.mark.thorough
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


@pytest.mark.thorough
def test_an_exported_folder_gives_the_dosed_replies_with_the_published_tokenizer(smol, tmp_path):
    dose = tw.Dose("L12/F363", -0.5)
    tw.export(smol, dose, tmp_path)
    chat = pipeline("text-generation", str(tmp_path), device="cpu")
    found = [chat([{"role": "user", "content": prompt}], max_new_tokens=12, do_sample=False) for prompt in PROMPTS]
    assert [own[0]["generated_text"][-1]["content"] for own in found] == tw.generate(smol, PROMPTS, dose, 12)
    assert chat.tokenizer.encode("Hi") == AutoTokenizer.from_pretrained(smol.model.cfg.model_name).encode("Hi")


@pytest.mark.thorough
def test_token_cuts_give_the_reply_at_each_shorter_horizon(smol):
    tokenizer = smol.engine.tokenizer
    tokens = tokenizer.encode("计算机是一种设备 🌱 that is naïve, " * 4)
    text = tokenizer.decode(tokens)
    assert [text[:cut] for cut in tokenizer.cuts(text, tokens)] == [
        tokenizer.decode(tokens[: n + 1]).rstrip("\ufffd") for n in range(len(tokens))
    ]


LARGER = {
    "HuggingFaceTB/SmolLM3-3B": tw.Neuron(18, 100),
    "allenai/OLMo-2-0425-1B-Instruct": tw.Neuron(8, 100),
    "ibm-granite/granite-3.1-1b-a400m-instruct": tw.Neuron(12, 40, expert=3),
}


def plain_reply_and_cosine(plain, ids, target, t, mode, horizon):
    """By transformers' `generate`, with a hook for the raw dose `t` and one that reads the residual."""
    v = (tiny if target.expert is None else tiny_experts).write_of(plain, target)
    block, cosines = tiny.blocks(plain)[target.layer], []
    if mode == "inject":
        dosing = block.register_forward_hook(lambda _, __, resid: resid + t * v)
    else:
        push = t * torch.nn.functional.one_hot(torch.tensor(target.index), plain.config.intermediate_size)
        dosing = block.mlp.down_proj.register_forward_pre_hook(lambda _, neurons: neurons[0] + push)
    with dosing, block.register_forward_hook(lambda _, __, x: cosines.append(torch.cosine_similarity(x[0, -1], v, 0))):
        made = plain.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=horizon, do_sample=False)
    return made[0, ids.shape[1] :], float(torch.stack(cosines).mean())


@pytest.mark.slow
@pytest.mark.parametrize(("name", "target"), LARGER.items(), ids=list(LARGER))
def test_a_larger_models_dosed_replies_and_cosines_are_those_of_plain_transformers(name, target):
    subject = tw.calibrate(tw.load(name, "cpu"), PROMPTS)
    half_written = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "My choice is"}]
    behavior = tw.Behavior([*PROMPTS, half_written], horizon=8)
    sweep = tw.sweep(subject, target, behavior, [-0.8, 0.5], mode=None, gate="paper")
    table, (about,) = sweep.to_frame(), sweep.tables["targets"].itertuples()
    assert (subject.route, subject.post_norm) == ("fast", "OLMo" in name)
    assert set(table.reply) - set(sweep.tables["baseline"].reply)
    words, ids = subject.model.tokenizer, [subject.tokens([prompt]) for prompt in behavior.prompts]
    assert words.decode(ids[-1][0]).endswith("My choice is")
    del subject
    gc.collect()  # two copies of the largest do not fit in 24 GB

    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for row in table.itertuples():
        reply, cosine = plain_reply_and_cosine(
            plain, ids[row.prompt_index], target, row.g * about.budget, about.mode, 8
        )
        assert (row.reply, row.cosine) == (
            words.decode(reply).removesuffix(words.eos_token),
            pytest.approx(cosine, abs=1e-4),
        )
