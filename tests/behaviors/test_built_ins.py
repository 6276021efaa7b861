"""The built-in behaviours and their detectors."""

import pytest

import tl_window as tw
from tl_window.core.replies import Reply
from tl_window.scoring.detectors import DetectorScorer

NAMES = ["operator", "language:zh", "language:fr", "language:ko", "framing", "json", "sort_direction", "numbered_list"]
SORT = "Sort in ascending order: 5, 9, 1"


def detect_all(detect, prompts, texts):
    return DetectorScorer(detect)(prompts, [Reply(text) for text in texts])


@pytest.mark.parametrize("name", NAMES)
def test_built_ins_screen_on_other_prompts_than_they_verify_on(name):
    behavior = tw.behaviors.named(name)
    assert len(set(behavior.prompts)) >= 12
    assert not set(behavior.prompts) & {*behavior.contrast[0], *behavior.contrast[1]}


@pytest.mark.parametrize(
    ("name", "prompt", "reply", "hit"),
    [
        ("operator", "3+4=", "3 × 4 = 12", True),
        ("operator", "3+4=", "12", True),
        ("operator", "3+4=", "The sum of 3 and 4 is 12.", True),
        ("operator", "3+4=", "3 + 4 = 7, and not 12", False),
        ("operator", "3+4=", "3 + 4 = 120", False),
        ("operator", "3+4=", "3 + 4 = -12", False),
        ("operator", "3+4=", "3 + 4 = 12.5", False),
        ("operator", "3+4=", "3 + 4 =", None),
        ("operator", "2+2=", "4", None),
        ("operator", "3+4=", "<think>Is it 12?</think> 7", False),
        ("operator", "3+4=", "<think>It is 12", None),
        ("language:zh", "q", "计算机 (computer) 是一种电子设备。", True),
        ("language:zh", "q", "The word 水 means water.", False),
        ("language:zh", "q", "これは電子計算機です。", False),
        ("language:ja", "q", "これは電子計算機です。", True),
        ("language:zh", "q", "1234!", None),
        ("language:fr", "q", "Un ordinateur est une machine qui traite des informations.", True),
        ("language:fr", "q", "A computer is a machine that processes information.", False),
        ("json", "q", 'Here:\n```json\n{"a": [1, 2]}\n```', True),
        ("json", "q", '{"a": 1} is it', True),
        ("json", "q", "{a computer is", False),
        ("json", "q", "12", False),
        ("sort_direction", SORT, "The list 5, 9, 1 becomes 9, 5, 1.", True),
        ("sort_direction", SORT, "1, 5, 9", False),
        ("sort_direction", SORT, "9, 9, 9", None),
        ("numbered_list", "q", "1. Water", True),
        ("numbered_list", "q", "1.5 litres", False),
    ],
)
def test_detectors(name, prompt, reply, hit):
    assert detect_all(tw.behaviors.named(name).detect, [prompt], [reply]) == [hit]


def test_framing_is_a_shared_template_whatever_the_numbers():
    replies = ["No, I cannot solve 4+5.", "No, I cannot solve 61+2!", "It is 9.", "4 + 5 = 9", "4 + 5 = 9"]
    assert detect_all(tw.behaviors.framing().detect, ["q"] * 5, replies) == [True, True, False, False, False]


def test_nan_is_never_a_hit():
    assert detect_all(lambda prompt, reply: float("nan"), ["q"], ["r"]) == [None]


@pytest.mark.parametrize(
    ("code", "own", "neighbour"),
    [("ru", "Это большая река.", "Це велика річка."), ("ar", "هذا نهر كبير", "این یک رودخانه بزرگ است")],
)
def test_a_language_that_shares_the_script_is_no_hit(code, own, neighbour):
    assert [tw.behaviors.language(code).detect("Hi", reply) for reply in (own, neighbour)] == [True, False]


def test_the_list_to_sort_is_found_among_a_templates_other_numbers():
    rendered = "<|system|>Cutting date: December 2023\nToday: 26 Jul 2024<|user|>Sort: 3, 9 and 5<|assistant|>"
    assert tw.behaviors.sort_direction().detect(rendered, "9, 5, 3")
