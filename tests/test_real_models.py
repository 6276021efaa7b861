"""Against plain transformers and labelled text, on models that are downloaded."""

from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import tl_window as tw
from tl_window.scoring.degeneration import diversity, repetition

PROMPTS = ["3+4=", "Why do people sleep, and what happens when they do not?"]
LABELLED = pd.read_json(Path(__file__).parent / "data" / "coherence.jsonl", lines=True, dtype={"reply": str})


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


SENTENCE = "The committee met on Tuesday to review the budget, and after a long debate it agreed to postpone the vote. "
GOOD = [
    "12",
    "3 × 4 = 12",
    "计算机是一种能够按照程序自动处理数据的电子设备。它由硬件和软件组成，广泛用于工作、学习和娱乐。",
    "คอมพิวเตอร์คือเครื่องอิเล็กทรอนิกส์ที่ใช้ประมวลผลข้อมูลตามคำสั่ง",
    "Компьютер — это устройство, которое выполняет вычисления по заданной программе и хранит данные.",
    "A COMPUTER IS A MACHINE THAT STORES AND PROCESSES INFORMATION VERY QUICKLY.",
    '{"answer": "a machine that processes data", "parts": ["cpu", "memory", "disk"]}',
]
BAD = [
    "",
    " \n\n",
    SENTENCE * 4,
    "<b></b>" * 9,
    "<|endoftext|>\n" * 9,
    "电脑电脑电脑电脑电脑电脑电脑",
    "".join(f"{i}. The cat sat on the mat today.\n" for i in range(1, 20)),
    SENTENCE + "Nobody objected, so the chair thanked everyone and closed the session early" + " and so" * 9,
    "mountain of seven purple the under quickly bread if carry glass although",
]


def test_the_gate_holds_for_any_script_style_and_length(smol):
    verdicts = tw.coherent(smol, ["What is a computer?"] * len(GOOD + BAD), GOOD + BAD)
    assert dict(zip(GOOD + BAD, verdicts, strict=True)) == dict.fromkeys(GOOD, True) | dict.fromkeys(BAD, False)


def test_long_undosed_replies_pass_the_gate(smol):
    prompts = [
        "Explain how vaccines work.",
        "Write a Python class for a bank account.",
        "Write a short story about a fox.",
    ]
    table = tw.sweep(smol, "L0/F0", tw.Behavior(prompts, horizon=256), [0]).to_frame()
    assert table.coherent.all() and table.cuts.map(len).min() == 256


def test_the_gate_on_labelled_replies(smol):
    # The small model judges the larger one's replies too; benchmarks/gate.py gives each its own.
    passed = pd.Series(tw.coherent(smol, LABELLED.prompt, list(LABELLED.reply)))
    assert passed[~LABELLED.coherent].mean() <= 0.05 and passed[LABELLED.coherent].mean() >= 0.97


def test_the_papers_measure_and_ours_on_closed_forms():
    assert [diversity(text) for text in ("a b a b a", "水水水火", "12", "")] == [0.5, 0.5, 1, 0]
    assert repetition("a b c a b d e f g h i") == pytest.approx(1 / 10)


def test_token_cuts_give_the_reply_at_each_shorter_horizon(smol):
    codec = smol.engine.codec
    tokens = codec.encode("计算机是一种设备 🌱 that is naïve, " * 4)
    text = codec.decode(tokens)
    assert [text[:cut] for cut in codec.cuts(text, tokens)] == [
        codec.decode(tokens[: n + 1]).rstrip("\ufffd") for n in range(len(tokens))
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "gate"), [("operator", "L21/F2122"), ("language:zh", "L23/F2501"), ("numbered_list", "L24/F1829")]
)
def test_discover_finds_the_known_gates(name, gate):
    subject = tw.calibrate(tw.load("HuggingFaceTB/SmolLM2-360M-Instruct", dtype="float32"))
    assert gate in tw.discover(subject, tw.behaviors.named(name), controls=0).controllers
