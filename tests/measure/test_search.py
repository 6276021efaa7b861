"""The search, against the full ladder."""

from dataclasses import replace
from math import comb

import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given, settings, strategies as st
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.measure.outcomes import Outcomes
from tl_window.measure.policy import DOSES, Policy, prompt_order


def test_the_search_agrees_with_the_ladder_from_far_fewer_replies(planted, shouted):
    found, columns = (
        tw.find_windows(planted, CONTROLLER, shouting()),
        ["target", "sign", "verdict", "trigger", "control_end", "ceiling", "peak"],
    )
    pd.testing.assert_frame_equal(found.to_frame()[columns], tw.windows(shouted).to_frame()[columns])
    assert len(found.sweep) < len(shouted) / 2


def test_a_direction_has_its_neurons_window_at_any_length(planted, shouted):
    found = tw.find_windows(planted, tw.Direction(0, 7 * planted.vector(CONTROLLER), "seed"), shouting()).to_frame()
    assert found.target[0] == "L0/seed" and found.trigger[0] == tw.windows(shouted).to_frame().trigger[0]


def test_a_group_detector_sees_each_doses_replies_together(planted):
    def all_shout(prompts, replies):
        assert len(replies) == 12
        return [all(map(str.isupper, replies))] * len(replies)

    assert tw.find_windows(planted, CONTROLLER, shouting(detect=tw.GroupDetector(all_shout))).controllers == [
        str(CONTROLLER)
    ]


def test_a_behaviour_that_is_already_present_costs_no_search(planted):
    found = tw.find_windows(planted, CONTROLLER, shouting(detect=lambda prompt, reply: reply.islower()))
    assert (
        set(found.to_frame().verdict) == {"already-present"} and not len(found.sweep) and "already shows" in repr(found)
    )


def test_a_search_shows_the_detector_each_reply_once(planted):
    calls = []
    behavior = tiny.shouting(detect=lambda prompt, reply: calls.append(reply) or reply.isupper())
    found = tw.find_windows(planted, tiny.CONTROLLER, behavior, controls=0)
    assert found.controllers == [str(tiny.CONTROLLER)] and len(calls) == len(found.sweep) + len(behavior.prompts)


def searched(hit, coherent):
    """What the policy asks to see of a branch whose true outcomes are `[dose prompt]`."""
    policy, was_run = Policy(3, 0.5, tw.Criteria()), np.zeros_like(hit)
    was_run[0] = True
    while True:
        dose, prompt = np.nonzero(was_run)
        seen = Outcomes.of_replies(12, dose=dose, prompt=prompt, draw=0, hit=hit[was_run], coherent=coherent[was_run])
        if not (wanted := policy.wanted(seen)):
            return seen
        for number, prompts in wanted.items():
            was_run[number, prompt_order(12, number, policy.criteria)[:prompts]] = True


def missed_share(hits_by_dose, trials=400):
    """How often the search misses a window with this many hits at neighbouring doses, on random prompts."""
    rng, missed = np.random.default_rng(0), 0
    for _ in range(trials):
        hit, first = np.zeros((len(DOSES), 12), bool), rng.integers(1, 9)
        for dose, hits in enumerate(hits_by_dose, first):
            hit[dose, rng.permutation(12)[:hits]] = True
        coherent = np.broadcast_to(np.arange(len(DOSES))[:, None] < 12, hit.shape)
        missed += searched(hit, coherent).lowest_control().max() < 0.5
    return missed / trials


def test_the_faintest_window_is_missed_as_often_as_three_prompts_miss_it():
    # The docs' 9%: all three of a dose's first prompts are among the six that miss.
    assert missed_share([6]) == pytest.approx(comb(6, 3) / comb(12, 3), abs=0.03)


def test_hits_at_the_neighbouring_doses_lead_the_search_to_a_faint_window():
    all_three_miss = comb(6, 3) / comb(12, 3) * (comb(8, 3) / comb(12, 3)) ** 2
    assert missed_share([4, 6, 4]) == pytest.approx(all_three_miss, abs=0.01)


@given(st.integers(0, 2**32), st.integers(2, 19))
@settings(max_examples=60)
def test_the_search_finds_a_noisy_ceiling_within_a_dose_and_never_opens_what_the_ladder_closes(seed, cliff):
    rng, doses = np.random.default_rng(seed), np.arange(len(DOSES))[:, None]
    coherent = doses < cliff + rng.integers(-1, 2, 12)  # each prompt collapses at a dose of its own
    hit = (rng.random(coherent.shape) < rng.choice([0, 0.2, 0.5], doses.shape)) & (doses > 0)
    seen, collapsed = searched(hit, coherent), coherent.mean(1) < 0.5
    ceiling = collapsed.argmax() if collapsed.any() else len(DOSES)
    assert abs(seen.first_collapsed(tw.Criteria()) - ceiling) <= 1 and seen.n_doses <= max(12, ceiling + 4)
    assert (seen.lowest_control() <= (hit & coherent).mean(1)[: seen.n_doses]).all()


def test_the_searchs_first_prompts_are_a_criterion(planted):
    careful = replace(planted, criteria=tw.Criteria(first_prompts=7))
    counts = [tw.find_windows(s, "L1/F3", shouting()).sweep.rates().n.min() for s in (planted, careful)]
    assert counts == [3, 7]


def test_a_dose_from_a_later_start_leaves_the_first_letters_alone(planted):
    def late_shout(prompt, reply):
        return reply[:3].islower() and reply[3:].isupper()

    table = tw.sweep(planted, CONTROLLER, shouting(), [0.5], start=3).to_frame()
    assert table.reply[0] == "bcdEFGHIJKLMNOPQRSTU"
    assert tw.find_windows(planted, CONTROLLER, shouting(detect=late_shout), start=3).controllers == [str(CONTROLLER)]
    assert tw.find_windows(planted, CONTROLLER, shouting(detect=late_shout), start=2).controllers == []
