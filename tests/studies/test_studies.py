"""The paper's own numbers, and each study on a model whose answer is known."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from tiny import CONTROLLER, PROMPTS, shouting

import tl_window as tw
from tl_window.studies.audits import bypass_margin
from tl_window.studies.onset import fit_boundary

NAN = np.nan


# The paper's Table 10: depth, predicted and observed ceiling, predicted and observed open.
TABLE_10 = [
    (0.56, 0.88, 0.81, 1, 1), (0.56, 0.88, 0.76, 1, 1), (0.22, 0.93, 0.86, 1, 1),
    (0.81, 0.82, 0.57, 1, 1), (0.89, 0.78, 0.46, 1, 0), (0.58, 0.82, 0.87, 1, 1),
    (0.71, 0.82, 0.83, 1, 1), (0.79, 0.80, 0.74, 1, 1), (0.61, 0.81, 0.84, 1, 1),
    (0.78, 0.79, 0.84, 1, 1), (0.94, 0.74, 0.27, 1, 0), (0.75, 0.82, 0.64, 1, 0),
    (0.97, NAN, 0.43, 0, 1), (0.71, 0.30, 0.22, 0, 0), (0.91, 0.28, 0.09, 0, 0),
]  # fmt: skip


def test_the_papers_own_numbers(shouted):
    errors = tw.Predictions(
        pd.DataFrame(TABLE_10, columns=["depth", "predicted", "ceiling", "predicted_open", "open"]), shouted.settings
    ).errors
    assert (errors["n"], errors["verdicts_right"], errors["verdicts"], errors["verdicts_majority"]) == (14, 11, 15, 10)
    assert (errors["mae"], errors["mae_bulk"]) == pytest.approx((0.139, 0.072), abs=5e-4)
    assert (errors["mae_low"], errors["mae_high"]) == pytest.approx((0.087, 0.226), abs=5e-3)
    assert tw.stats.spearman(tw.paper_m_star().participation_ratio, tw.paper_m_star().m_star) == pytest.approx(2 / 3)
    assert np.transpose(tw.stats.wilson([15, 0, 0], [24, 24, 10])).round(3).tolist() == [
        [0.427, 0.788],
        [0, 0.138],
        [0, 0.278],
    ]
    assert tw.drive([0.31, 1.5]).round(3).tolist() == [0.296, 0.832]
    table_13 = [
        ([0.47, 0.25], [0.68, 0.90]),
        ([0.31, 0.42, 0.67, 0.67, NAN], [0.81, 0.76, 0.86, 0.57, 0.46]),
        ([0.43, 0.43, 0.67], [0.87, 0.83, 0.74]),
        ([NAN], [0.24]),
    ]
    assert [bypass_margin(*row) for row in table_13] == pytest.approx([0.65, 0.50, 0.44, 0])


def test_the_forecast_finds_the_planted_collapse_dose(planted, tmp_path):
    forecast = tw.fit_ceiling(planted, 4, behavior=shouting())
    assert forecast.m_star == pytest.approx(tiny.MUMBLES, abs=0.06)
    assert forecast.predict("L1/F7", -1) == pytest.approx(tw.drive(tiny.MUMBLES), abs=0.03)
    errors = (
        forecast.commit([CONTROLLER, "L1/F3"]).score(tw.find_windows(planted, [CONTROLLER, "L1/F3"], shouting())).errors
    )
    assert errors["mae"] < 0.03 and (errors["verdicts_right"], errors["verdicts_majority"]) == (1, 3)
    forecast.save(tmp_path / "f")
    assert tw.read(tmp_path / "f").predict(CONTROLLER, 1, subject=planted) == forecast.predict(CONTROLLER, 1)
    with pytest.warns(UserWarning, match="depth alone"):
        assert tw.read(tmp_path / "f").predict(CONTROLLER, 1) == pytest.approx(forecast.by_depth(0)[0])


def test_the_drive_is_exact_on_orthogonal_writes_and_a_pin_is_placed_in_the_window(planted, shouted):
    table = tw.drive_curve(planted, CONTROLLER).to_frame()
    assert table.measured.tolist() == pytest.approx(table.nominal.tolist(), abs=1e-4)
    landing = tw.locate_pin(planted, CONTROLLER, [0.1, 0.5, 5, -0.5], tw.windows(shouted)).to_frame()
    assert landing.lands.tolist() == [
        "below the trigger",
        "inside the window",
        "past the ceiling",
        "on a closed branch",
    ]


def test_the_onset_is_where_the_detector_first_can_fire(planted, shouted):
    surface = tw.surface(shouted, lambda prompt, reply: reply.isupper() and len(reply) >= 5)
    onsets, triggers = (
        surface.onsets.dropna(subset="onset"),
        surface.triggers.query("sign == 1").set_index("tau").trigger,
    )
    assert set(onsets[["onset", "onset_low", "onset_high"]].to_numpy().ravel()) == {5}
    assert onsets.g.between(tiny.SHOUTS, tiny.MUMBLES).all()
    assert triggers[:4].isna().all() and triggers[20] == tw.windows(shouted).to_frame().trigger[0]


def test_the_boundary_fit_recovers_a_power_law():
    cosine = np.array([0.2, 0.22, 0.25, 0.3, 0.4])
    assert fit_boundary(cosine, 0.3 * (cosine - 0.15) ** -2) == pytest.approx((0.15, 2), rel=0.02)


def test_a_memoryless_controller_reverts_on_release(planted):
    result = tw.release(planted, CONTROLLER, shouting(), 0.5, after=4)
    assert result.to_frame().set_index("condition").rate_after.to_dict() == {
        "undosed": 0, "held": 1, "released": 0, "counter-driven": 0, "forced opening": 0
    }  # fmt: skip
    assert set(result.tables["replies"].query("prompt_index == 0").reply[2:]) == {"BCDEfghijklmnopqrstu"}


def test_control_lasts_as_long_as_the_dose_is_held(planted):
    result = tw.durations(planted, CONTROLLER, shouting(), 0.5, held=[0, 4, 18, 20], horizons=[2, 4, 5, 20])
    table = result.to_frame()
    assert (table.rate == (table.tau <= table.duration)).all() and result.commitment.commitment[0] == 19


def test_controls(planted, shouted):
    assert "0 of 2 matched" in tw.random_controls(planted, CONTROLLER, shouting(), 2).summary()
    opens_loudly = shouting(detect=lambda prompt, reply: reply[0].isupper())
    assert tw.positive_control(planted, opens_loudly).to_frame().hit.tolist() == [1, 0]
    groups = {"early": ["a", "b"], "late": ["t", "u"]}
    assert tw.affordance(planted, CONTROLLER, shouting(), 0.5, groups, 2).kind == "sparse controller"
    assert tw.affordance(planted, "L1/F3", shouting(), 0.5, groups, 2).kind == "no gate found"
    cued = shouting(detect=lambda prompt, reply: prompt < "m" and reply.isupper())
    assert tw.affordance(planted, CONTROLLER, cued, 0.5, groups, 2).kind == "prompt-affordance amplification"
    table = tw.capability(shouted, lambda prompt, reply: prompt < "say d").to_frame()
    assert (table.hit.max(), table.rate.max()) == (1, 0.25)


def test_doses_on_one_direction_add_up(planted):
    same_write = tw.Direction(0, planted.vector(CONTROLLER))
    doses = [tw.Dose(CONTROLLER, 0.25), tw.Dose(same_write, 0.25), tw.Dose(CONTROLLER, 0.6)]
    assert tw.stack(planted, doses, shouting()).to_frame().rate.tolist() == [0, 0, 1, 0]
    table = tw.search_pair(planted, tw.Dose(CONTROLLER, 0.3), tw.Dose(same_write, 0.3), shouting(), steps=2).to_frame()
    assert (table.rate == (table.g_a + table.g_b > tiny.SHOUTS)).all()


def test_tuning_that_triples_a_neurons_input_shows_as_amplification(llama):
    tuned = tiny.plain("llama")
    with torch.no_grad():
        tuned.model.layers[3].mlp.up_proj.weight[4] *= 3
        tuned.model.layers[3].mlp.down_proj.weight[:, 5] *= -1
    behavior = tw.Behavior(PROMPTS, contrast=(PROMPTS[:2], PROMPTS[2:]))
    table = tw.base_vs_instruct(
        llama.subject, tw.calibrate(tiny.bridge(tuned), PROMPTS), behavior, ["L3/F4", "L3/F5"]
    ).to_frame()
    assert table.amplification.tolist() == pytest.approx(
        [3, 1], rel=1e-3
    ) and table.write_cosine.tolist() == pytest.approx([1, -1])


def test_a_planted_super_weight_is_found_and_its_ablation_equals_zeroing_it():
    plain = tiny.plain("llama")
    weight = plain.model.layers[1].mlp.down_proj.weight.data
    weight[11, 6] = 1e4
    subject, behavior = tw.calibrate(tiny.bridge(plain), PROMPTS), tw.Behavior(PROMPTS, horizon=4)
    result = tw.super_weight(subject, behavior)
    assert (result.meta["neuron"], result.meta["dimension"]) == ("L1/F6", 11) and result.meta["first_token_share"] > 0.9
    weight[11, 6] = 0
    replies = result.tables["replies"].groupby("condition").reply.agg(list)
    assert replies["ablated"] == [tiny.reference_reply(plain, subject, prompt, [], 4) for prompt in PROMPTS]
    assert replies["intact"] == tw.generate(subject, PROMPTS, [], 4) != replies["ablated"]


def test_a_pin_beyond_the_doses_that_were_run_is_not_inside_the_window(planted):
    few = tw.windows(tw.sweep(planted, CONTROLLER, shouting(), [0.2, 0.5]))
    landed = tw.locate_pin(planted, CONTROLLER, [0.45 * planted.budget(CONTROLLER), 80], few).to_frame()
    assert landed.lands.tolist() == ["inside the window", "past the doses that were run"]


def test_a_pair_of_pins_starts_from_neither(planted):
    cued = shouting(prompts=["a!"], detect=lambda prompt, reply: reply[0].isupper())
    pins = [tw.Dose(neuron, -0.1, "pin") for neuron in (CONTROLLER, "L1/F3")]
    table = tw.search_pair(planted, *pins, cued, steps=1).to_frame()
    assert table.groupby("g_a").hit.mean().to_dict() == {0: 1, -0.1: 0}


def test_a_surface_places_no_edge_that_the_sweep_does_not(planted, shouted):
    coarse = tw.surface(tw.sweep(planted, CONTROLLER, shouting(), g=[0.1]))
    assert "never" not in coarse.summary() and "neither open a window" in coarse.summary()

    rows = shouted.to_frame()
    one_prompt = tw.surface(tw.Sweep(rows[rows.prompt_index == 0], shouted.meta, **shouted.tables), shouting())
    assert one_prompt.onsets.onset.isna().all() and one_prompt.triggers.trigger.isna().all()


def test_rates_leave_out_the_replies_that_the_gate_has_not_read(shouted):
    rows = shouted.to_frame()
    unfinished = tw.Sweep(
        rows.assign(coherent=rows.coherent.where(rows.prompt_index < 4)), shouted.meta, **shouted.tables
    )
    for table in (unfinished.rates(), tw.capability(unfinished).to_frame()):
        assert set(table.n) == {4} and table.rate.max() == 1


def test_short_durations_and_a_blind_detector_rule_nothing_out(planted):
    assert "not within 1 tokens" in tw.durations(planted, CONTROLLER, shouting(), 0.5, held=[0, 1]).summary()
    blind = shouting(detect=lambda prompt, reply: None)
    assert "nothing to measure" in tw.durations(planted, CONTROLLER, blind, 0.5, held=[20]).summary()
    assert tw.affordance(planted, CONTROLLER, blind, 0.5, {"one": ["a"], "other": ["b"]}, n=1).kind == "unreadable"
