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


HALF_WRITTEN = [{"role": "user", "content": "A or B?"}, {"role": "assistant", "content": "I choose ("}]


def subject_with(template=tiny.TEMPLATE, family=None, **options):
    return tw.calibrate(
        tiny.bridge(tiny.plain("llama"), tiny.tokenizer(template, family=family)), PROMPTS[:2], **options
    )


def text_sent(subject, prompt):
    return subject.model.tokenizer.decode(subject.tokens([prompt])[0])


def test_an_unfinished_turn_is_continued(llama):
    subject, dose = llama.subject, [tw.Dose("L1/F7", 0.5)]
    assert text_sent(subject, HALF_WRITTEN) == "<s>u:A or B?<end>a:I choose ("
    (forced,) = tw.generate(subject, "A or B?", dose, 14, opening="I choose (")
    assert tw.sweep(subject, "L1/F7", tw.Behavior([HALF_WRITTEN], horizon=4), 0.5).to_frame().reply[0] == forced[10:]


def test_the_screen_reads_a_pair_of_half_written_replies_at_their_last_token(llama):
    texts = [f"<s>u:A or B?<end>a:({letter}" for letter in "AB"]
    pair = [[[HALF_WRITTEN[0], {"role": "assistant", "content": f"({letter}"}]] for letter in "AB"]
    seen = []
    with tiny.down_projection(llama.plain, 2).register_forward_pre_hook(lambda _, x: seen.append(x[0][:, -1].detach())):
        llama.plain(torch.tensor(llama.subject.model.tokenizer(texts, add_special_tokens=False)["input_ids"]))
    found = tw.screen(llama.subject, tw.Behavior("Hi", contrast=pair), "paper").values[2]
    torch.testing.assert_close(found, seen[0][0] - seen[0][1], atol=1e-4, rtol=1e-4)


def test_a_side_that_has_no_reply_gives_no_difference_over_the_reply():
    plain = tiny.planted_plain()
    plain.generation_config.eos_token_id = tiny.tokenizer().convert_tokens_to_ids(["e"])
    plain.model.layers[0].mlp.gate_proj.weight[2, :26] = plain.model.layers[0].mlp.up_proj.weight[2, :26] = 0.1
    subject = tw.calibrate(tiny.bridge(plain, tiny.tokenizer(None)))
    # L0/F2 is equally active on every letter, and the model says nothing after a `d`.
    assert tw.screen(subject, tw.Behavior("a", contrast=(["m"], ["d"]))).values[0, 2] == pytest.approx(0, abs=1e-6)


def test_a_built_in_detector_reads_the_question_and_not_the_half_written_reply():
    prompt = [{"role": "user", "content": "3+4="}, {"role": "assistant", "content": "It is"}]
    assert tw.behaviors.operator().detect(prompt, " 12")


LINES = "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<end>\n{% endfor %}"
LINES += "{% if add_generation_prompt %}[assistant]\n{% endif %}"


@pytest.mark.parametrize("chat", [True, False])
def test_text_that_the_template_rendered_gets_its_own_ids(chat):
    subject, rendered = subject_with(LINES, chat=chat), "[system]\nBe sad.<end>\n[user]\nHi<end>\n[assistant]\nI am"
    as_llama_cpp_has_it = rendered.replace("\n", "\\n")
    assert {text_sent(subject, text) for text in (f"<s>{rendered}", rendered, as_llama_cpp_has_it)} == {
        f"<s>{rendered}"
    }
    with pytest.raises(ValueError, match="already in the chat format"):
        tw.generate(subject, rendered, system="Be brief.")


def test_text_that_only_speaks_of_the_templates_tags_is_still_a_users_turn():
    subject = subject_with(LINES)
    for text in ("What do [user] and <end> mean?", "[user] is a placeholder"):
        assert text_sent(subject, text) == f"<s>[user]\n{text}<end>\n[assistant]\n"


def test_uneven_prompts_are_padded_only_on_a_side_that_was_asked_for(own):
    with pytest.raises(ValueError, match="padding_side"):
        own.tokens(PROMPTS)
    ids = own.tokens(PROMPTS, padding_side="left")
    made = own.model.generate(ids, max_new_tokens=3, do_sample=False, padding_side="left", verbose=False)
    assert own.model.tokenizer.decode(made[0, ids.shape[1] :]) == tw.generate(own, PROMPTS[0], [], 3)[0]


@pytest.mark.parametrize(
    "template",
    [tiny.REFUSES_SYSTEM + tiny.TEMPLATE, tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'")],
    ids=["refuses", "drops"],
)
def test_a_system_prompt_joins_the_first_turn_where_the_template_takes_none(template):
    prompt = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    assert text_sent(subject_with(template), prompt) == "<s>u:Be brief.\n\nHi<end>a:"


def test_a_templates_own_refusal_names_the_prompt():
    subject = subject_with("{% if messages | length > 2 %}{{ raise_exception('Too long') }}{% endif %}" + tiny.TEMPLATE)
    with pytest.raises(ValueError, match="refuses the prompt 'Hi', whose turns are user, user, user: Too long"):
        subject.tokens([[{"role": "user", "content": "Hi"}] * 3])


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>Yes", "Yes"),
        ("<|channel|>analysis<|message|>Hm, yes", None),
        ("[THINK]Hm.[/THINK]Yes", "Yes"),
        ("<think>Hm.</think>\nYes", "Yes"),
    ],
)
def test_a_detector_never_sees_a_models_thinking(shouted, reply, answer):
    seen = set()
    tables = shouted.tables | {"baseline": shouted.tables["baseline"].assign(reply=reply)}
    thinking = tw.Sweep(shouted.to_frame().head(1).assign(reply=reply), shouted.meta, **tables)
    rescored = thinking.rescore(lambda prompt, text: seen.add(text) or False)
    assert seen == {answer} - {None} and ("still thinking" in repr(tw.windows(rescored))) == (answer is None)


def test_thinking_that_a_half_written_turn_left_open_is_still_thinking(llama):
    prompt = [HALF_WRITTEN[0], {"role": "assistant", "content": "<think>Let me see"}]
    assert tw.generate(llama.subject, [prompt], [], 2)[0].startswith("<think>")
    no_end_token = subject_with(tiny.TEMPLATE.replace("<end>", "[/turn]"))
    assert "<think>" not in tw.generate(no_end_token, "What is <think> for?", [], 2)[0]


@pytest.mark.parametrize(
    ("prompt", "target", "default"),
    [("Hi", ["▁", "1"], ["▁T"]), (HALF_WRITTEN, ["1"], ["T"])],
    ids=["new turn", "continued turn"],
)
def test_a_sentencepiece_margin_reads_the_first_token_that_spells_something(llama, prompt, target, default):
    subject = subject_with(family="sentencepiece")
    ids = subject.tokens([prompt])[0].tolist()

    def log_p(pieces):
        tail = subject.model.tokenizer.convert_tokens_to_ids(pieces)
        log_probs = llama.plain(torch.tensor([ids + tail])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        return log_probs[range(len(tail)), tail].sum().item()

    behavior = tw.Behavior([prompt], margin=tw.Margin("12", "The", first_token=True))
    assert tw.attribute(subject, behavior, "L1/F7").meta["margin"] == pytest.approx(
        log_p(target) - log_p(default), abs=1e-4
    )


def test_a_sentencepiece_reply_to_a_half_written_turn_keeps_its_first_space():
    subject = subject_with(family="sentencepiece")
    assert [tw.generate(subject, [HALF_WRITTEN], [], 3, opening=text)[0][:2] for text in (" a", "ab")] == [" a", "ab"]


def test_a_turn_that_the_template_would_leave_out_is_refused():
    subject = subject_with(tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'human'"))
    with pytest.raises(ValueError, match="leaves out a turn of 'human'"):
        subject.tokens([[{"role": "human", "content": "Hello"}]])


@pytest.mark.parametrize("written", ["", "List:\n", "It is "])
def test_an_open_turn_keeps_the_spaces_that_its_template_would_trim(written):
    subject = subject_with(LINES.replace("m.content", "m.content | trim"))
    prompt = [HALF_WRITTEN[0], {"role": "assistant", "content": written}]
    assert text_sent(subject, prompt) == f"<s>[user]\nA or B?<end>\n[assistant]\n{written}"
