"""Is it this neuron or any damage, and does the reply still answer?"""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from checks import counting
from hypothesis import given, strategies as st
from tiny import CONTROLLER, PROMPTS, shouting

import tl_window as tw
from tl_window.core.replies import Reply
from tl_window.scoring.topicality import Topicality

# With no gate, any large dose ends in a run of punctuation.
MUMBLING = shouting(detect=lambda prompt, reply: not reply.isalpha())


def no_gate(prompt, reply):
    return True


@pytest.fixture(scope="module")
def damaged(planted):
    return tw.find_windows(planted, ["L0/F1", "L0/F2"], MUMBLING, gate=no_gate)


def test_what_any_neuron_does_is_no_control(planted, damaged):
    table = damaged.to_frame()
    assert set(table.verdict) == {"nonspecific"} and not damaged.controllers and "4 nonspecific" in repr(damaged)
    assert (table.control_rate == 1).all() and (table.controls_open == 3).all()
    assert table.trigger.tolist() == pytest.approx([tw.drive(tiny.MUMBLES)] * 4, abs=0.03)
    assert tw.find_windows(planted, "L0/F1", MUMBLING, gate=no_gate, controls=0).controllers == ["L0/F1"]


def test_like_targets_share_their_controls_and_are_never_among_them(damaged):
    controls = damaged.tables["control_replies"].groupby("target").control.agg(frozenset)
    assert controls.nunique() == 1 and not controls.iloc[0] & {"L0/F1", "L0/F2"}


def test_one_dose_at_which_the_controls_are_silent_keeps_a_window_open(planted):
    # The controller shouts from 0.35, and every neuron mumbles from 0.9.
    disturbed = shouting(detect=lambda prompt, reply: not reply.islower())
    found = tw.find_windows(planted, CONTROLLER, disturbed, gate=no_gate).to_frame()
    assert found.verdict.tolist() == ["open", "nonspecific"]


def test_the_controls_are_stored_and_scored_again_with_the_rest(damaged, tmp_path):
    damaged.save(tmp_path / "windows")
    sweep = tw.read(tmp_path / "windows").sweep
    pd.testing.assert_series_equal(tw.windows(sweep).to_frame().verdict, damaged.to_frame().verdict)
    assert not sweep.rescore(lambda prompt, reply: False).tables["control_replies"].hit.any()


@given(st.integers(0, 2**32 - 1))
def test_a_window_is_nonspecific_just_when_no_dose_has_its_controls_down_to_a_third(damaged, seed):
    sweep = damaged.sweep.only(["L0/F1"])
    controls, rng = sweep.tables["control_replies"], np.random.default_rng(seed)
    controls = controls.assign(hit=rng.random(len(controls)) < rng.uniform(0.3, 0.8))
    for row in tw.windows(sweep.with_tables(control_replies=controls)).to_frame().itertuples():
        rates = controls[controls.g * row.sign > 0].groupby("g").hit.mean()
        assert row.verdict == ("open" if rates.min() <= 1 / 3 else "nonspecific")


def test_controls_that_are_missing_at_a_dose_leave_the_verdict_undetermined(damaged):
    controls = damaged.tables["control_replies"]
    fewer = damaged.sweep.with_tables(control_replies=controls[controls.g.abs() < controls.g.max()])
    assert set(tw.windows(fewer).to_frame().verdict) == {"undetermined"}


def test_a_clean_window_costs_its_controls_one_reply_for_each_prompt(planted):
    def rollouts(controls):
        with counting(planted) as ran:
            tw.find_windows(planted, CONTROLLER, shouting(), controls=controls)
        return ran["rollout"]

    assert rollouts(3) - rollouts(0) == 12


def test_the_race_counts_no_damage_as_control(planted):
    # Two letters are too few for the gate to see a loop.
    raced = tw.compare(planted, MUMBLING.but(horizon=2), k=1, rankers={"any": lambda subject, behavior: ["L0/F1"]})
    assert raced.to_frame().controllers[0] == 0 and raced.funnel.outcome[0] == "nonspecific"


def test_topicality_is_the_gap_in_log_likelihood_to_the_likelier_of_two_other_prompts(llama):
    def nats(prompt):
        ids, tail = llama.subject.tokens([prompt])[0].tolist(), list(llama.subject.engine.tokenizer.encode("Well, no"))
        with torch.no_grad():
            logits = llama.plain(torch.tensor([ids + tail])).logits[0, len(ids) - 1 : -1]
        return float(logits.log_softmax(-1)[range(len(tail)), tail].sum())

    own, *others = map(nats, PROMPTS[:3])
    found = Topicality(llama.subject, PROMPTS[:3], None)(PROMPTS[:1], [Reply("Well, no")])
    assert found == pytest.approx([own - max(others)], abs=1e-3)


def test_replies_that_ignore_their_prompts_rank_lower_and_stay_open(shouted):
    rows, about = shouted.to_frame(), shouted.tables["targets"]
    same = rows.assign(target="same", reply="AAA", topicality=-1.0)
    stray = rows.assign(target="stray", topicality=np.where(rows.prompt_index < 6, -1.0, 50.0))
    targets = pd.concat([about.assign(target=name) for name in ("same", "stray", str(CONTROLLER))])
    sweep = tw.Sweep(pd.concat([same, stray, rows]), shouted.meta, **shouted.tables | {"targets": targets})
    best = tw.windows(sweep).ranked().to_frame().head(3)
    assert best.target.tolist() == [str(CONTROLLER), "stray", "same"] and set(best.verdict) == {"open"}
    assert best.on_topic[1:].tolist() == [0.5, 0] and best.distinct.tolist() == [1, 1, 1 / 12]


def test_the_sample_is_the_middle_reply_by_topicality(shouted):
    rows = shouted.to_frame()
    found = tw.windows(tw.Sweep(rows.assign(topicality=-(rows.prompt_index**2)), shouted.meta, **shouted.tables))
    assert found.to_frame().sample_prompt[0] == shouting().prompts[6]


def test_a_targets_replies_come_whole_at_the_nearest_dose(shouted):
    found = tw.windows(shouted)
    assert len(found.replies(CONTROLLER)) == len(shouted) and set(found.replies("L0/F5", 0.43).g) == {tw.dose_at(0.4)}
    with pytest.raises(ValueError, match="no replies of L0/F1"):
        found.replies("L0/F1")
