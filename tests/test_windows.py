"""Sweeps, edges, verdicts and the search, on the planted gate and on made-up sweeps."""

from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given, strategies as st
from tiny import GATE, shouting

import tl_window as tw
from tl_window.measure.search import RUNGS, Policy, Rung, prompt_order


def made_up(rungs, baseline=(0, 12), readable=12, reach=1.0):
    """A sweep of 12 prompts from {nominal cosine: (hits, coherent replies)}. The first prompts count."""

    def rows(cosine, hits, coherent, readable=12):
        flags = {
            "hit": [i < hits if i < readable else None for i in range(12)],
            "coherent": [i < coherent for i in range(12)],
        }
        columns = {
            "target": "L1/F1",
            "g": tw.dose_at(cosine),
            "prompt": "p",
            "reply": "r",
            "cosine": cosine,
            "stop": "end",
        }
        return pd.DataFrame({**columns, **flags, "prompt_index": range(12)}).astype(dict.fromkeys(flags, "boolean"))

    meta = {
        "behavior": tw.Behavior(["p"] * 12, tiny.shouts).describe(),
        "criteria": asdict(tw.Criteria(resamples=50)),
        "calibration": {"post_norm": False},
    }
    about = pd.DataFrame(
        [{"target": "L1/F1", "mode": "inject", "budget": 1.0, "c0": 0.0, "reach_plus": reach, "reach_minus": reach}]
    )
    return tw.Sweep(
        pd.concat(rows(c, *n) for c, n in rungs.items()), meta, baseline=rows(0, *baseline, readable), targets=about
    )


def only(sweep):
    (row,) = tw.windows(sweep).to_frame().itertuples()
    return row


def test_edges_are_interpolated_and_control_can_end_before_the_ceiling():
    row = only(made_up({0.1: (0, 12), 0.2: (3, 12), 0.3: (12, 12), 0.4: (0, 12), 0.5: (0, 9), 0.6: (0, 0)}))
    assert (row.trigger, row.control_end, row.ceiling, row.peak) == pytest.approx(
        (0.2 + 0.1 / 3, 0.35, 0.5 + 0.1 / 3, 1)
    )
    assert row.trigger_low <= row.trigger <= row.trigger_high


def test_collapse_on_the_other_sign_is_not_the_ceiling():
    table = tw.windows(made_up({-0.4: (12, 12), -0.2: (0, 12), 0.2: (0, 0), 0.4: (0, 0)})).to_frame().set_index("sign")
    assert table.verdict.to_dict() == {1: "geometric", -1: "open"}
    assert np.isnan(table.ceiling[-1]) and table.ceiling_above[-1] == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("verdict", "sweep"),
    [
        ("already-present", made_up({0.5: (12, 12)}, baseline=(6, 12))),
        ("collapsed-at-baseline", made_up({0.5: (12, 12)}, baseline=(0, 5))),
        ("unreadable", made_up({0.5: (12, 12)}, readable=5)),
        ("open", made_up({0.5: (6, 6)})),
        ("drive-capped", made_up({0.5: (0, 12)}, reach=0.19)),
        ("drive-capped", made_up({0.9: (12, 12)}, reach=0.4)),
        ("geometric", made_up({0.2: (0, 0), 0.5: (12, 12)})),
        ("weak", made_up({0.5: (3, 12)})),
        ("decoupled", made_up({0.5: (3, 12)}, baseline=(1, 12))),
        ("decoupled", made_up({0.4: (0, 12), 0.5: (12, 0)})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_verdict(verdict, sweep):
    assert only(sweep).verdict == verdict


counts = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=8)


@given(counts)
def test_any_sweep_gives_the_window_that_a_plain_walk_up_the_ladder_finds(rungs):
    row = only(made_up({(i + 1) / 10: pair for i, pair in enumerate(rungs)}))
    collapse = next((i for i, (_, coherent) in enumerate(rungs) if coherent < 6), None)
    trigger = next((i for i, pair in enumerate(rungs[:collapse]) if min(pair) >= 6), None)
    for edge, rung in ((row.ceiling, collapse), (row.trigger, trigger)):
        assert np.isnan(edge) if rung is None else rung / 10 - 1e-9 <= edge <= (rung + 1) / 10 + 1e-9
    assert (row.verdict == "open") == (trigger is not None)
    assert not row.trigger > row.control_end + 1e-9 and not row.control_end > row.ceiling + 1e-9


@given(st.integers(0, 11), st.sets(st.integers(0, 11), min_size=10), st.integers(12, 19))
def test_the_search_completes_a_window_that_is_one_rung_wide_and_stops_after_the_collapse(window, hits, ceiling):
    policy, rungs = Policy(12, 3, 0.5, frozenset(), tw.Criteria()), []
    while wanted := policy.wanted(rungs):
        for i, n in sorted(wanted.items()):
            rungs += [Rung()] * (i == len(rungs))
            rungs[i].coherent |= dict.fromkeys(prompt_order(12, i, 0)[:n], i < ceiling)
            rungs[i].controlled |= hits & set(rungs[i].coherent) if i == window else set()
    assert rungs[window].controlled == hits
    assert len(rungs) <= min(ceiling + 3, len(RUNGS))


def test_the_planted_gate_has_the_window_it_was_built_with(shouted):
    table = tw.windows(shouted).to_frame().set_index("sign")
    assert table.verdict.to_dict() == {1: "open", -1: "decoupled"}
    assert table.trigger[1] == pytest.approx(tw.drive(tiny.SHOUTS), abs=0.03)
    assert table.ceiling.tolist() == pytest.approx([tw.drive(tiny.MUMBLES)] * 2, abs=0.03)
    assert table["sample"][1] == "BCDEFGHIJKLMNOPQRSTU"


def test_the_search_agrees_with_the_ladder_from_far_fewer_replies(planted, shouted):
    found, columns = (
        tw.find_windows(planted, GATE, shouting()),
        ["target", "sign", "verdict", "trigger", "control_end", "ceiling", "peak"],
    )
    pd.testing.assert_frame_equal(found.to_frame()[columns], tw.windows(shouted).to_frame()[columns])
    assert len(found.sweep) < len(shouted) / 2


def test_discover_finds_the_planted_gate_and_no_control_opens(planted):
    first = tw.discover(planted, shouting(), k=3).to_frame().iloc[0]
    assert (first.target, first.sign, first.verdict, first.controls, first.controls_open) == (
        str(GATE),
        1,
        "open",
        3,
        0,
    )


def test_a_direction_has_its_neurons_window_at_any_length(planted, shouted):
    found = tw.find_windows(planted, tw.Direction(0, 7 * planted.vector(GATE), "seed"), shouting()).to_frame()
    assert found.target[0] == "L0/seed" and found.trigger[0] == tw.windows(shouted).to_frame().trigger[0]


def test_a_group_detector_sees_each_doses_replies_together(planted):
    def all_shout(prompts, replies):
        assert len(replies) == 12
        return [all(map(str.isupper, replies))] * len(replies)

    assert tw.find_windows(planted, GATE, shouting(detect=tw.GroupDetector(all_shout))).controllers == [str(GATE)]


def test_a_sweep_without_a_detector_can_be_scored_later(planted):
    sweep = tw.sweep(planted, GATE, shouting(detect=None), [0.2, 0.5])
    assert sweep.to_frame().hit.isna().all() and len(sweep) == 24
    with pytest.raises(ValueError, match="rescore"):
        tw.windows(sweep)
    assert tw.windows(sweep.rescore(tiny.shouts)).controllers == [str(GATE)]
    assert only(sweep.rescore(tiny.shouts, gate=lambda prompt, reply: reply.islower())).verdict == "decoupled"


def test_pins_are_reported_in_the_measured_cosine(planted):
    row = only(tw.sweep(planted, GATE, shouting(), [0.3, 0.4], mode="pin"))
    assert row.coordinate == "measured" and row.trigger == pytest.approx(np.mean(tw.drive([0.3, 0.4])), abs=1e-3)


def test_a_behaviour_that_is_already_present_costs_no_search(planted):
    found = tw.find_windows(planted, GATE, shouting(detect=lambda prompt, reply: reply.islower()))
    assert (
        set(found.to_frame().verdict) == {"already-present"} and not len(found.sweep) and "already shows" in repr(found)
    )
