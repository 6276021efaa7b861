"""Prompts as ids, and where replies end."""

import time

import pytest
import tiny
import torch
from tiny import PROMPTS

import tl_window as tw


@pytest.mark.parametrize("bos", [True, False])
def test_token_ids_are_the_chat_templates(bos):
    words = tiny.tokenizer(bos=bos)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = [words.apply_chat_template(m, add_generation_prompt=True)["input_ids"] for m in (messages[1:], messages)]
    subject = tw.calibrate(tiny.bridge(tiny.plain("llama"), words), PROMPTS)
    assert [subject.tokens([prompt])[0].tolist() for prompt in ("Hi", messages)] == expected
    assert expected[0].count(0) == bos


def test_plain_text_is_tokenised_as_the_model_would(own):
    assert torch.equal(tw.calibrate(own.model, PROMPTS, chat=False).tokens("Hi"), own.model.to_tokens("Hi"))


def test_each_row_stops_at_its_own_end_token():
    plain = tiny.planted_plain()
    plain.generation_config.eos_token_id = tiny.tokenizer().convert_tokens_to_ids(["e", "k"])
    subject = tw.calibrate(tiny.bridge(plain, tiny.tokenizer(None)))
    assert tw.generate(subject, ["a", "f", "j", "r"], [], 5) == ["bcd", "ghij", "", "stuvw"]


def test_a_template_that_prints_the_date_gets_a_fixed_one_that_results_record(llama):
    words = tiny.tokenizer("{{ strftime_now('%d %B %Y') }}" + tiny.TEMPLATE)
    assert time.strftime("%Y") in words.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)
    subject = tw.calibrate(tiny.bridge(tiny.plain("llama"), words), PROMPTS)
    assert words.decode(subject.tokens("Hi")[0]).startswith("01 January 2025")
    dates = [
        tw.sweep(s, "L1/F7", tw.Behavior("Hi", horizon=2), 0.5).meta["model"]["date"] for s in (subject, llama.subject)
    ]
    assert dates == ["2025-01-01", None]
