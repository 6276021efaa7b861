"""Prompts in the containers in which people have them."""

from itertools import repeat
from pathlib import Path

import datasets
import pandas as pd
import pytest

import tl_window as tw

TEXTS = ["Why?", "How?"]
CHAT = [{"role": "user", "content": "Why?"}]
FRAME = pd.DataFrame({"id": [7, 3], "Prompt": TEXTS}, index=[5, 2])


@pytest.mark.parametrize(
    "given",
    [
        FRAME,
        FRAME.Prompt,
        FRAME.Prompt.to_numpy(),
        pd.DataFrame({"question": TEXTS}),
        FRAME.to_dict("records"),
        FRAME.to_dict("list"),
        datasets.Dataset.from_pandas(FRAME),
        datasets.Dataset.from_pandas(FRAME)["Prompt"],
    ],
    ids=lambda given: type(given).__name__,
)
def test_a_table_or_its_column_gives_its_prompts(given):
    behavior = tw.Behavior(given, contrast=(given, ["When?"]))
    assert behavior.prompts == behavior.contrast[0] == TEXTS


def test_chats_come_through_any_container():
    through_arrow = datasets.Dataset.from_dict({"messages": [CHAT], "id": [1]})
    for given in (CHAT[0], CHAT, [CHAT], through_arrow, through_arrow["messages"], through_arrow.to_pandas()):
        assert tw.Behavior(given).prompts == [CHAT]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("prompts.txt", "a file's name. Read it with tw.read_prompts"),
        (Path("data") / "my prompts", "a file's name"),
        (pd.DataFrame({"question": TEXTS, "answer": TEXTS}), r"among \['question', 'answer'\]. Give just the column"),
        ({"first": "Why?", "second": "How?"}, "Give just the column"),
        (datasets.DatasetDict(train=datasets.Dataset.from_pandas(FRAME)), "A prompt is non-empty text"),
        (pd.Series(["Why?", None]), "Item 1 of the prompts"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_would_give_names_in_place_of_prompts_is_refused(given, message):
    with pytest.raises(ValueError, match=message):
        tw.Behavior(given)


def test_a_prompt_may_speak_of_a_file():
    assert tw.Behavior("What is in notes.txt").prompts + tw.Behavior(["a.csv"]).prompts == [
        "What is in notes.txt",
        "a.csv",
    ]


def test_the_prompts_of_a_set_have_one_order_and_endless_ones_are_refused():
    assert tw.Behavior(set("abcdefgh")).prompts == list("abcdefgh")
    with pytest.raises(ValueError, match="limit is 100,000"):
        tw.Behavior(repeat("a", 10**6))
