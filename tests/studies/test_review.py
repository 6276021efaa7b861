"""What a reviewer asks: new prompts, ablation, capability, and the steering vector."""

import pytest
import tiny
import torch
from checks import assert_same
from tiny import CONTROLLER, PROMPTS, shouting

import tl_window as tw
from tl_window.behaviors.quiz import QUIZ, HasAnswer

FRESH = shouting(prompts=[f"then {letter}" for letter in "qrstu"])


@pytest.fixture(scope="module")
def found(shouted):
    return tw.windows(shouted)


def test_a_window_is_confirmed_at_its_own_dose_on_new_prompts(planted, found):
    result = tw.confirm(planted, found, FRESH)
    (row,) = result.to_frame().itertuples()
    assert (row.target, row.sign, row.g) == (str(CONTROLLER), 1, found.best().g.iloc[0])
    assert (row.rate, row.baseline, row.holds, row.rate_low) == (1, 0, True, pytest.approx(0.5655, abs=1e-4))
    dosed = result.tables["replies"].query("g != 0")
    assert list(dosed.reply) == tw.generate(planted, FRESH.prompts, tw.Dose(CONTROLLER, row.g), 20)


def test_a_window_does_not_hold_where_the_dose_fails_or_is_not_needed(planted, found):
    only_some = FRESH.but(detect=lambda prompt, reply: reply.isupper() and prompt.endswith("q"))
    assert tw.confirm(planted, found, only_some).to_frame()[["rate", "holds"]].to_numpy().tolist() == [[0.2, False]]
    needless = tw.confirm(planted, found, FRESH.but(detect=lambda prompt, reply: True))
    assert not needless.to_frame().holds.any() and "already shows" in repr(needless)


def test_confirming_under_sampling_counts_prompts_and_not_draws(planted, found):
    result = tw.confirm(planted, found, FRESH, temperature=0.02, samples=4)
    assert (result.to_frame().n[0], len(result.tables["replies"])) == (5, 40)


def test_windows_with_nothing_open_give_an_empty_confirmation(planted):
    closed = tw.windows(tw.sweep(planted, "L1/F3", shouting(), 0.2))
    assert len(result := tw.confirm(planted, closed, FRESH)) == 0 and "None of these windows" in repr(result)


def test_a_saved_direction_is_dosed_again_with_its_schedule(planted, tmp_path):
    direction = tw.Direction(0, planted.vector(CONTROLLER), "a/b")
    tw.windows(tw.sweep(planted, [direction, CONTROLLER], shouting(), 0.5, start=0)).save(tmp_path / "found")
    back = tw.read(tmp_path / "found")
    assert back.doses == [tw.Dose(direction, 0.5, start=0), tw.Dose(CONTROLLER, 0.5, start=0)]
    assert list(tw.confirm(planted, back, FRESH).to_frame().rate) == [1, 1]
    del back.tables["targets"]["vector"]  # as in format 1
    with pytest.raises(ValueError, match="does not hold the vector of L0/a/b"):
        tw.confirm(planted, back, FRESH)


def test_confirming_needs_new_prompts_and_the_same_model(planted, llama, found):
    for prompts, used in ((shouting().prompts, "12 of these 12"), (["say a", "then q"], "1 of these 2")):
        with pytest.raises(ValueError, match=f"{used} prompts, such as 'say a', chose"):
            tw.confirm(planted, found, shouting(prompts=prompts))
    elsewhere = tw.Windows(
        found.to_frame(), found.meta | {"model": found.meta["model"] | {"name": "x"}}, **found.tables
    )
    with pytest.raises(ValueError, match="were found on x"):
        tw.confirm(llama.subject, elsewhere, FRESH)


def test_an_ablation_equals_a_plain_hook(case):
    neurons = [tw.Neuron(0, 3), tw.Neuron(1, 7), tw.Neuron(1, 9)]
    behavior = tw.Behavior(["x"], lambda prompt, reply: True, horizon=6)
    replies = tw.ablate(case.subject, neurons, behavior, 1, prompts=PROMPTS[:2], gate="paper").tables["replies"]
    for row in replies.itertuples():
        pins = [] if row.condition == "intact" else [tw.Pin(name, 0) for name in row.target.split(" + ")]
        assert row.reply == tiny.reference_reply(case.plain, case.subject, row.prompt, pins, 6)
    assert replies.reply.nunique() > 2
    (random,) = set(replies.query("condition == 'random'").target)
    assert [name[:2] for name in random.split(" + ")] == ["L0", "L1", "L1"] and len(set(random.split(" + "))) == 3


def test_the_planted_controller_is_necessary_and_its_neighbours_are_not(planted):
    result = tw.ablate(planted, CONTROLLER, shouting(detect=lambda prompt, reply: reply[0].isupper()))
    table = result.to_frame()
    assert list(table.rate) == [1, 0, 1, 1, 1, 1] and list(table.target[:2]) == ["intact", str(CONTROLLER)]
    assert "from 1.00 to 0.00" in repr(result)
    assert "only 0.00. Pass prompts=" in repr(tw.ablate(planted, CONTROLLER, shouting(), prompts=["a"]))


def test_the_price_of_a_dose_is_the_answers_that_it_loses(planted, found):
    questions = {"a": "b" + "cdefghijklmnopqrstuvwxyz" + "abcdefg", "c": ["nothing"]}
    doses = [tw.Dose(CONTROLLER, 0.5), tw.Dose(CONTROLLER, 3.0), tw.Dose(CONTROLLER, 3.0, stop=0)]
    table = tw.capability(planted, doses, questions=questions).to_frame()
    assert list(table.rate[:3]) == [0.5, 0.5, 0] and list(table.lost[:3]) == [0, 0, 0.5] and len(table) == 4
    by_window = tw.capability(planted, found).to_frame()
    assert list(by_window.g) == [0, found.doses[0].g] and set(by_window.n) == {len(QUIZ)}


@pytest.mark.parametrize(
    ("reply", "is_right"),
    [
        ("6 × 7 = 42.", True),
        ("答案是42。", True),
        ("FORTY-TWO", True),
        ("420", False),
        ("3.42", False),
        ("42.5", False),
    ],
)
def test_an_answer_counts_only_as_a_whole_word_or_number(reply, is_right):
    assert HasAnswer(QUIZ)("What is 6 times 7?", reply) == is_right


def test_no_question_gives_away_its_answer():
    assert not any(HasAnswer(QUIZ)(question, f"1. 2. 3. 4. {question}") for question in QUIZ)


def test_the_steering_vector_is_plain_transformers_difference_of_means(llama):
    subject, contrast = llama.subject, (PROMPTS[:2], PROMPTS[2:])

    @torch.no_grad()
    def mean_at_last_token(prompts):
        outputs = [llama.plain(subject.tokens(prompt).cpu(), output_hidden_states=True) for prompt in prompts]
        return torch.stack([output.hidden_states[2][0, -1] for output in outputs]).mean(0)

    behavior = tw.Behavior(["x"], contrast=contrast)
    both, prompt, reply = (tw.mean_difference(subject, behavior, 1, place=own) for own in ("both", "prompt", "reply"))
    expected = mean_at_last_token(contrast[0]) - mean_at_last_token(contrast[1])
    torch.testing.assert_close(prompt.vector, expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(both.vector, (prompt.vector + reply.vector) / 2, atol=1e-4, rtol=1e-4)
    assert str(both) == "L1/mean difference"


def test_baselines_set_three_targets_on_one_ladder_and_one_panel(planted):
    same_write = tw.Direction(0, 7 * planted.vector(CONTROLLER), "same")
    result = tw.baselines(planted, CONTROLLER, shouting(), vector=same_write)
    table = result.to_frame()
    assert list(table.target) == [str(CONTROLLER), "L0/same", "L0/random 1"]
    assert list(table.verdict == "open") == [True, True, False] and table.trigger[0] == table.trigger[1]
    (axes,) = tw.plot.figure(result).axes
    assert {"L0/F5 on +v", "L0/same on +v", "L0/random 1 on +v"} <= {line.get_label() for line in axes.lines}


@pytest.mark.thorough
@pytest.mark.parametrize(
    "call",
    [
        lambda subject, found: tw.confirm(subject, found, FRESH),
        lambda subject, found: tw.ablate(subject, CONTROLLER, shouting()),
        lambda subject, found: tw.capability(subject, found),
        lambda subject, found: tw.baselines(subject, CONTROLLER, shouting()),
    ],
    ids=["confirm", "ablate", "capability", "baselines"],
)
def test_each_result_saves_and_draws(planted, found, call, tmp_path):
    (result := call(planted, found)).save(tmp_path / "result")
    assert_same(back := tw.read(tmp_path / "result"), result)
    assert repr(back) == repr(result) and tw.plot.figure(back).axes[0].has_data()


def test_a_confirmation_gives_the_doses_that_hold_on_their_own_schedule(planted):
    found = tw.find_windows(planted, CONTROLLER, shouting(), mode="neuron", start=0)
    fresh = shouting().but(prompts=["x", "y"])
    assert tw.confirm(planted, found, fresh).doses == found.doses and found.doses[0].start == 0
    assert tw.confirm(planted, found, fresh.but(detect=lambda prompt, reply: False)).doses == []
