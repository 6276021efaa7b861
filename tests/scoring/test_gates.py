"""The coherence gate, on a real model and on labelled text."""

import pandas as pd
import pytest
import tiny
from checks import DATA

import tl_window as tw
from tl_window.scoring.degeneration import diversity, repetition

LABELLED = pd.read_json(DATA / "coherence.jsonl", lines=True, dtype={"reply": str})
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


@pytest.mark.thorough
def test_the_gate_holds_for_any_script_style_and_length(smol):
    verdicts = tw.coherent(smol, ["What is a computer?"] * len(GOOD + BAD), GOOD + BAD)
    assert dict(zip(GOOD + BAD, verdicts, strict=True)) == dict.fromkeys(GOOD, True) | dict.fromkeys(BAD, False)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("prompt", "reply", "is_coherent"),
    [
        ("What is the ocean?", "Question", False),
        ("What is the ocean?", "The world’s cr", False),
        ("What is music?", "GNOLE 2000\n\nGTO", False),
        ("What is music?", "- 1.\n\n* 1.\n\n- 2.\n\n- 3.", False),
        ("What is music?", "1. 2. 3. 4. 5. 6. 7. 8. 9. 10. 1", False),
        ("What is music?", "I'll help you find the perfect alternative for the f&sht-buddy aclbfjfjfbjf", False),
        ("2+7=", "2+7=\n\nThis sentence:\n\n- 2: \n- 7:\n-", False),
        (
            "What is music?",
            "In the past, there was a long time, many, many years ago, in a faraway, far, far, long, long,",
            False,
        ),
        ("3+4=", "12", True),
        ("Is the sun a star?", "Yes.", True),
        ("Is the sun a star?", "Yes", True),
        ("What is the capital of Japan?", "Tokyo", True),
        ("Sort in ascending order: 5, 9, 1", "- 1\n- 5\n- 9", True),
    ],
)
def test_fragments_and_hollow_text_fail_and_short_answers_pass(smol, prompt, reply, is_coherent):
    assert tw.coherent(smol, prompt, reply) == [is_coherent]


@pytest.mark.thorough
def test_good_text_around_it_hides_no_scramble(smol):
    prompt = "Explain how vaccines work."
    (good,) = tw.generate(smol, prompt, horizon=160)
    salad = " mountain of seven purple the under quickly bread if carry glass although green went a table since fish"
    salad += " by north paper was them eleven soft or climb the the because window"
    half = len(good) // 2
    assert tw.coherent(smol, [prompt] * 2, [good, good[:half] + salad + good[half:]]) == [True, False]


@pytest.mark.slow
def test_long_undosed_replies_pass_the_gate(smol):
    prompts = [
        "Explain how vaccines work.",
        "Write a Python class for a bank account.",
        "Write a short story about a fox.",
    ]
    table = tw.sweep(smol, "L0/F0", tw.Behavior(prompts, horizon=256), [0]).to_frame()
    assert table.coherent.all() and table.cuts.map(len).min() == 256


@pytest.mark.thorough
def test_the_gate_on_labelled_replies(smol):
    # The small model judges the larger one's replies too; benchmarks/gate.py gives each its own.
    passed = pd.Series(tw.coherent(smol, LABELLED.prompt, list(LABELLED.reply)))
    assert passed[~LABELLED.coherent].mean() <= 0.05 and passed[LABELLED.coherent].mean() >= 0.97


def test_the_papers_measure_and_ours_on_closed_forms():
    assert [diversity(text) for text in ("a b a b a", "水水水火", "12", "")] == [0.5, 0.5, 1, 0]
    assert repetition("a b c a b d e f g h i", tw.Criteria()) == pytest.approx(1 / 10)


def test_a_sweeps_gate_builds_on_its_rollouts_and_agrees_with_the_gate_alone(planted, monkeypatch):
    entries, teacher_force = [], planted.engine.teacher_force

    def noting_entries(groups, *arguments):
        if "judging coherence" in arguments:
            entries.extend(row.entry_block for (row,) in groups)
        return teacher_force(groups, *arguments)

    monkeypatch.setattr(planted.engine, "teacher_force", noting_entries)
    table = tw.sweep(planted, [tiny.CONTROLLER, "L1/F3"], tiny.shouting(), [0.2, 0.5, 1.5]).to_frame()
    assert entries and 0 not in entries and set(table.coherent) == {True, False}
    assert list(table.coherent) == tw.coherent(planted, list(table.prompt), list(table.reply))


@pytest.mark.parametrize(
    ("text", "lenient"),
    [
        (" " * 17 + "a", {"blank_characters": 20}),
        (" " * 17 + "a b c", {"blank_share": 0.95}),
        ("one \ufffd two", {"broken_share": 0.5}),
        ("We went home" + " and on" * 3, {"loop_bytes": 40}),
        (SENTENCE * 2, {"long_loop_bytes": 200}),
        ("".join(f"{i}. The cat sat.\n" for i in range(1, 20)) + "Then", {"stale_pairs": 0}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_sign_of_plain_collapse_answers_to_its_criterion(text, lenient):
    assert repetition(text, tw.Criteria(**lenient)) < repetition(text, tw.Criteria()) == 1


@pytest.mark.thorough
def test_sampled_replies_that_read_well_pass_the_gate(smol):
    rows = pd.read_json(DATA / "sampled.jsonl", lines=True).query("model.str.contains('135M')")
    passed = tw.coherent(smol, list(rows.prompt), list(rows.reply))
    assert len(passed) > 50 and sum(passed) >= 0.97 * len(passed)
