"""Edges and verdicts, on made-up sweeps and on the planted controller."""

import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given, settings, strategies as st
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.measure.outcomes import Outcomes


def made_up(doses, baseline=(0, 12), readable=12, reach=1.0):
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

    how = tiny.planted().settings("sweep", tw.Behavior(["p"] * 12, tiny.shouts))
    about = pd.DataFrame(
        [
            {
                "target": "L1/F1",
                "layer": 1,
                "mode": "inject",
                "budget": 1.0,
                "c0": 0.0,
                "reach_plus": reach,
                "reach_minus": reach,
            }
        ]
    )
    return tw.Sweep(
        pd.concat(rows(c, *n) for c, n in doses.items()), how, baseline=rows(0, *baseline, readable), targets=about
    )


def ladder_with(doses, **options):
    """A sweep with a coherent miss at every tenth of the cosine, except for `doses`."""
    return made_up({tenth / 10: (0, 12) for tenth in range(1, 10)} | doses, **options)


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
    table = tw.windows(made_up({-0.4: (12, 12), -0.2: (0, 12), 0.1: (0, 0), 0.4: (0, 0)})).to_frame().set_index("sign")
    assert table.verdict.to_dict() == {1: "geometric", -1: "open"}
    assert np.isnan(table.ceiling[-1]) and table.ceiling_above[-1] == pytest.approx(0.4)


@pytest.mark.parametrize(
    ("verdict", "sweep"),
    [
        ("already-present", made_up({0.5: (12, 12)}, baseline=(6, 12))),
        ("collapsed-at-baseline", made_up({0.5: (12, 12)}, baseline=(0, 5))),
        ("unreadable", made_up({0.5: (12, 12)}, readable=5)),
        ("open", made_up({0.5: (6, 6)})),
        ("drive-capped", ladder_with({}, reach=0.19)),
        ("drive-capped", ladder_with({0.9: (12, 12)}, reach=0.4)),
        ("geometric", ladder_with({0.2: (0, 0), 0.5: (12, 12)})),
        ("weak", ladder_with({0.5: (3, 12)})),
        ("decoupled", ladder_with({0.5: (3, 12)}, baseline=(1, 12))),
        ("decoupled", ladder_with({0.5: (12, 0)})),
        ("decoupled", made_up({0.1: (0, 12), 0.2: (0, 12), 0.3: (0, 12), 0.4: (0, 0), 0.9: (0, 0)})),
        ("undetermined", made_up({0.1: (0, 12), 0.2: (0, 12), 0.3: (0, 12)})),
        ("undetermined", made_up({0.1: (0, 12), 0.3: (0, 12), 0.4: (0, 0)})),
        ("undetermined", made_up({0.9: (12, 12)}, reach=0.4)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_verdict(verdict, sweep):
    assert only(sweep).verdict == verdict


counts = st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12)), min_size=1, max_size=8)


@given(counts)
def test_any_sweep_gives_the_window_that_a_plain_walk_up_the_ladder_finds(doses):
    row = only(made_up({(i + 1) / 10: pair for i, pair in enumerate(doses)}))
    collapse = next((i for i, (_, coherent) in enumerate(doses) if coherent < 6), None)
    trigger = next((i for i, pair in enumerate(doses[:collapse]) if min(pair) >= 6), None)
    for edge, dose in ((row.ceiling, collapse), (row.trigger, trigger)):
        assert np.isnan(edge) if dose is None else dose / 10 - 1e-9 <= edge <= (dose + 1) / 10 + 1e-9
    assert (row.verdict == "open") == (trigger is not None)
    assert not row.trigger > row.control_end + 1e-9 and not row.control_end > row.ceiling + 1e-9


def test_the_planted_controller_has_the_window_it_was_built_with(shouted):
    table = tw.windows(shouted).to_frame().set_index("sign")
    assert table.verdict.to_dict() == {1: "open", -1: "decoupled"}
    assert table.trigger[1] == pytest.approx(tw.drive(tiny.SHOUTS), abs=0.03)
    assert table.ceiling.tolist() == pytest.approx([tw.drive(tiny.MUMBLES)] * 2, abs=0.03)
    assert table["sample"][1].isupper()


def test_a_sweep_without_a_detector_can_be_scored_later(planted):
    sweep = tw.sweep(planted, CONTROLLER, shouting(detect=None), [0.2, 0.5])
    assert sweep.to_frame().hit.isna().all() and len(sweep) == 24
    with pytest.raises(ValueError, match="rescore"):
        tw.windows(sweep)
    assert tw.windows(sweep.rescore(tiny.shouts)).controllers == [str(CONTROLLER)]
    assert only(sweep.rescore(tiny.shouts, gate=lambda prompt, reply: reply.islower())).peak == 0


def test_pins_are_reported_in_the_measured_cosine(planted):
    row = only(tw.sweep(planted, CONTROLLER, shouting(), [0.3, 0.4], mode="pin"))
    assert row.coordinate == "measured" and row.trigger == pytest.approx(np.mean(tw.drive([0.3, 0.4])), abs=1e-3)


TRIGGER, CEILING = tw.drive([tiny.SHOUTS, tiny.MUMBLES])


@pytest.mark.parametrize("g", [0.1, 1])
def test_one_dose_closes_no_window_and_places_no_edge(planted, g):
    row = only(tw.sweep(planted, CONTROLLER, shouting(), [g]))
    assert row.verdict == "undetermined" and np.isnan([row.trigger, row.ceiling]).all()
    assert row.trigger_above <= TRIGGER and row.ceiling_above <= CEILING


def test_an_edges_interval_spans_the_gap_between_its_doses(planted, shouted):
    few = tw.windows(tw.sweep(planted, CONTROLLER, shouting(), [-0.5, 0, 0.5]))
    assert few.summary() == "1 of 2 branches open, 1 undetermined"
    assert few.best().iloc[0][["trigger_low", "trigger_high"]].tolist() == pytest.approx([0, tw.drive(0.5)])
    row = tw.windows(shouted).best().iloc[0]
    assert [row.trigger_low, row.trigger_high, row.ceiling_low, row.ceiling_high] == pytest.approx(
        [0.3, 0.35, 0.65, 0.7]
    )


def test_prompts_that_were_not_run_are_not_misses(planted):
    searched = tw.find_windows(planted, CONTROLLER, shouting(detect=lambda prompt, reply: False)).sweep
    table = tw.windows(searched.rescore(tiny.shouts)).to_frame().set_index("sign")
    assert table.verdict.to_dict() == {1: "undetermined", -1: "decoupled"}
    assert table.peak[1] == 1 and table.peak_low[1] < 0.6 and table.trigger_above[1] <= TRIGGER

    # Three prompts ran at each dose. Their hits prove a level of a quarter.
    row = tw.windows(searched.rescore(tiny.shouts), level=0.25).best().iloc[0]
    assert row.verdict == "open" and row.trigger_low < TRIGGER < row.trigger_high
    assert row.trigger == pytest.approx(TRIGGER, abs=0.03)


def random_sweep(shouted, rng):
    """The planted ladder's rows, with scores that come and go from dose to dose as no real model's would."""

    def scored(rows, hit_rates, coherent_rates):
        _, dose = np.unique(rows.g, return_inverse=True)
        hit, coherent = (rng.random(len(rows)) < rng.choice(rates, 39)[dose] for rates in (hit_rates, coherent_rates))
        return rows.assign(hit=pd.array(hit, "boolean"), coherent=pd.array(coherent, "boolean"))

    table = scored(shouted.to_frame(), [0] * 9 + [0.3, 0.6, 1], [1] * 12 + [0.6, 0.3])
    baseline = scored(shouted.tables["baseline"], [0, 0, 0, 0.4], [1, 1, 1, 0.6])
    return tw.Sweep(table, shouted.meta, **shouted.tables | {"baseline": baseline})


def random_part(sweep, rng):
    """What an interrupt or a user's filter could leave: fewer rows, doses, prompts or undosed replies."""
    table, baseline = sweep.to_frame(), sweep.tables["baseline"]
    kept = [
        rng.random(len(table)) < rng.choice([0.3, 0.8, 0.99]),
        table.g.isin(rng.choice(table.g.unique(), rng.integers(5, 90))),
        table.prompt_index < rng.integers(3, 12),
        table.index < rng.integers(20, len(table)),
        table.g.abs() < rng.uniform(0.2, 3),
    ][rng.integers(5)]
    return tw.Sweep(table[kept], sweep.meta, **sweep.tables | {"baseline": baseline.head(rng.choice([12] * 9 + [3]))})


@pytest.mark.thorough
@settings(max_examples=60)
@given(st.integers(0, 2**32), st.sampled_from([0.25, 0.5]))
def test_no_part_of_a_sweep_claims_what_the_whole_contradicts(shouted, seed, level):
    rng = np.random.default_rng(seed)
    whole = random_sweep(shouted, rng)
    truths = tw.windows(whole, level).to_frame().set_index("sign")
    for part in tw.windows(random_part(whole, rng), level).to_frame().itertuples():
        truth = truths.loc[part.sign]
        assert part.verdict in ("undetermined", truth.verdict)
        for edge in ("trigger", "control_end", "ceiling"):
            assert not getattr(part, f"{edge}_above") > truth[edge] + 1e-9
        assert np.isnan(part.ceiling) or part.ceiling == pytest.approx(truth.ceiling)
        assert np.isnan(part.control_end) or part.control_end == pytest.approx(truth.control_end)
        assert not part.trigger_low > truth.trigger + 1e-9 and not part.trigger_high < truth.trigger - 1e-9


def test_a_part_of_a_sweep_still_gives_the_verdict_that_its_rows_prove(shouted):
    table = shouted.to_frame()
    parts = {
        "to the ceiling": table.g.abs() < 1,
        "into the window": table.g.abs() < 0.5,
        "half": table.prompt_index < 6,
    }
    found = {name: tw.windows(tw.Sweep(table[kept], shouted.meta, **shouted.tables)) for name, kept in parts.items()}
    assert {name: each.to_frame().verdict.tolist() for name, each in found.items()} == {
        "to the ceiling": ["open", "decoupled"],
        "into the window": ["open", "undetermined"],
        "half": ["open", "undetermined"],
    }


@pytest.mark.thorough
def test_no_round_of_a_search_claims_what_its_end_contradicts(planted):
    def gate(prompt, reply):
        """It fails five of the twelve shouts, so that the first few replies at a dose can mislead."""
        return reply.islower() or (reply.isalpha() and prompt[-1] in "acfgjkl")

    def stopping_after(calls):
        left = [True] * calls
        return lambda prompt, reply: left.pop() and reply.isupper()

    finished = tw.find_windows(planted, CONTROLLER, shouting(), gate=gate)
    truths = finished.to_frame().set_index("sign").verdict
    for calls in range(13, len(finished.sweep), 30):
        with pytest.raises(IndexError):
            tw.find_windows(planted, CONTROLLER, shouting(detect=stopping_after(calls)), gate=gate)
        so_far = tw.windows(planted.interrupted.rescore(tiny.shouts)).to_frame()
        assert all(row.verdict in ("undetermined", truths[row.sign]) for row in so_far.itertuples())


def test_a_pin_at_zero_ablates_the_neuron(planted, tmp_path):
    cued = shouting(prompts=["a!", "b!"], detect=lambda prompt, reply: reply[0].isupper())
    sweep = tw.sweep(planted, CONTROLLER, cued, [0], mode="pin", out=tmp_path)
    assert sweep.tables["baseline"].hit.all() and not sweep.to_frame().hit.any()
    (tmp_path / "sweep.parquet").unlink()
    assert tw.read(tmp_path).to_frame().reply.tolist() == sweep.to_frame().reply.tolist()


def test_a_prompt_counts_once_however_many_draws_it_has():
    outcomes = Outcomes.of_replies(
        3, dose=[0] * 5, prompt=[0, 0, 0, 0, 1], draw=[0, 1, 2, 3, 0], hit=[1, 1, 1, 0, 0], coherent=True
    )
    assert outcomes.was_run.shape == (1, 3, 4) and outcomes.prompts_run.tolist() == [2]
    rates = outcomes.lowest_control(), outcomes.rate(outcomes.controlled)
    assert np.concatenate(rates) == pytest.approx([0.75 / 3, 0.75 / 2])
