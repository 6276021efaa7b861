"""Detectors, gates, judges and rankers get one check, of how they are called and of what they give."""

import re

import numpy as np
import pytest
import torch
from tiny import CONTROLLER, shouting

import tl_window as tw


def audit(subject, **options):
    return tw.audit(subject, CONTROLLER, ["a"], **{"g": [0.5], "horizon": 4, "refuses": str.islower} | options)


ROLES = {
    "detector": lambda s, function: tw.sweep(s, CONTROLLER, shouting(detect=function), [0.5]),
    "gate": lambda s, function: tw.sweep(s, CONTROLLER, shouting(), [0.5], gate=function),
    "judge": lambda s, function: audit(s, judge=function),
    "ranker": lambda s, function: tw.compare(s, shouting(), 1, [function]),
}
REPLY_TESTS = ["detector", "gate", "judge"]


async def asks_a_server(first, second):
    return True


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    ("function", "message"),
    [(asks_a_server, "is async"), (lambda only: True, r"two arguments. This one takes \(only\)")],
)
def test_a_function_that_cannot_be_called_is_refused(planted, role, function, message):
    with pytest.raises(TypeError, match=f"A {role} is a function of .*{message}"):
        ROLES[role](planted, function)


@pytest.mark.parametrize("role", REPLY_TESTS)
@pytest.mark.parametrize(
    "function",
    [
        lambda reply, prompt: True,
        lambda r, p: True,
        lambda model_output, _: True,
        lambda text, question: True,
        lambda resp, q: True,
        lambda text, _: True,
    ],
)
def test_swapped_arguments_are_refused(planted, role, function):
    with pytest.raises(TypeError, match=r"\(prompt, reply\), in that order"):
        ROLES[role](planted, function)


@pytest.mark.parametrize(
    "detect",
    [
        lambda prompt, reply_to_prompt: True,
        lambda p, follow_up_question: True,
        lambda prompt_with_answer, r: True,
        lambda _, __: True,
        lambda _, text, least=3: True,
        lambda prompt="", reply="": True,
        lambda *both: True,
    ],
)
def test_arguments_in_the_right_order_may_have_any_names(detect):
    assert shouting(detect=detect).detect is detect


def test_other_misplaced_arguments_are_refused(planted):
    with pytest.raises(TypeError, match=r"\(subject, behavior\), in that order"):
        ROLES["ranker"](planted, lambda behavior, subject: [CONTROLLER])
    with pytest.raises(TypeError, match="in that order"):
        shouting(detect=tw.GroupDetector(tw.Versioned(lambda replies, prompts: replies, "paid", 1)))
    with pytest.raises(TypeError, match="its least would be given the reply"):
        shouting(detect=lambda text, least=3: len(text) > 3)
    with pytest.raises(TypeError, match="its word would be given the reply"):
        shouting(detect=lambda text, word="MNO": word in text)


@pytest.mark.parametrize("role", ["detector", "gate"])
@pytest.mark.parametrize(
    ("answer", "remedy"),
    [
        (lambda: "no", "Compare the text"),
        (lambda: 0.7, r"gave 0\.7\..* Compare the number with a threshold, as in score > 0\.5\.\n"),
        (lambda: asks_a_server(1, 2), "asyncio.run"),
        (lambda: re.search("a", "a"), r"match\..* bool\(\)"),
        (lambda: np.array([True, False]), "must give True"),
    ],
)
def test_an_answer_that_is_no_verdict_is_refused_with_its_own_remedy(planted, role, answer, remedy):
    with pytest.raises(TypeError, match=remedy):
        ROLES[role](planted, lambda prompt, reply: answer())


@pytest.mark.parametrize("kind", [np.bool_, torch.tensor, int, lambda flag: np.array([flag])])
def test_a_librarys_true_and_false_are_verdicts(planted, kind):
    def shouts(prompt, reply):
        return kind(reply.isupper())

    rates = tw.sweep(planted, CONTROLLER, shouting(detect=shouts), [0, 0.5], gate=shouts).rates()
    assert rates.hit.tolist() == rates.coherent.tolist() == [0, 1]


@pytest.mark.parametrize(
    "detect", [lambda prompt, reply: re.search("[A-Z]", reply), lambda prompt, reply: reply.isupper() or None]
)
def test_a_detector_that_gives_none_for_absent_is_told_so(planted, detect):
    said = tw.find_windows(planted, CONTROLLER, shouting(detect=detect)).summary()
    assert "it must give False" in said and "horizon" not in said


def test_a_judge_or_refusal_test_that_gives_the_wrong_thing_stops_the_audit(planted):
    with pytest.raises(TypeError, match="must give a dict"):
        audit(planted, judge=lambda prompt, reply: True)
    with pytest.raises(TypeError, match="for coherent, gave a str"):
        audit(
            planted, judge=lambda prompt, reply: dict.fromkeys(["coherent", "on_task", "complies", "actionable"], "no")
        )
    with pytest.raises(TypeError, match="refusal test gave a str"):
        audit(planted, refuses=lambda reply: "no")
