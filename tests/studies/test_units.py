"""Under a norm after the MLP a dose says little of its cosine. What stands side by side must be in one coordinate."""

import numpy as np
import pandas as pd
import pytest
import tiny

import tl_window as tw

N = tw.Neuron(0, 3)


@pytest.fixture(scope="module")
def olmo():
    return tw.calibrate(tiny.bridge(tiny.plain("olmo2")), tiny.PROMPTS)


def committed(sweep, predicted):
    table = pd.DataFrame({"target": str(N), "sign": [1, -1], "depth": 0.0, "predicted": predicted})
    return tw.Predictions(table.assign(predicted_open=False), sweep.meta)


def collapsing_at(sweep, is_collapsed):
    """The sweep's windows, had its replies collapsed where `is_collapsed(rows)`."""
    rows = sweep.to_frame()
    return tw.windows(tw.Sweep(rows.assign(coherent=~is_collapsed(rows)), sweep.meta, **sweep.tables))


@pytest.fixture(scope="module")
def driven(olmo):
    behavior = tw.Behavior(tiny.PROMPTS, lambda prompt, reply: False, horizon=2)
    return tw.sweep(olmo, N, behavior, mode="neuron", gate=lambda prompt, reply: True)


def test_a_forecast_is_graded_against_the_injection_that_reaches_the_same_cosine(olmo, driven):
    found = collapsing_at(driven, lambda rows: rows.g.abs() > 0.5)
    scored, c0 = committed(driven, 0.5).score(found).to_frame(), olmo.baseline_cosine(N)
    reached = scored.sign * tw.drive(scored.sign * tw.dose_at(scored.ceiling), c0)
    assert abs(c0) > 0.05 and reached.tolist() == pytest.approx(found.to_frame().ceiling.tolist())


def test_a_drive_that_ends_before_any_collapse_is_no_ceiling_to_grade(driven):
    assert committed(driven, 0.9).score(tw.windows(driven)).errors["n"] == 0


def test_a_margins_curve_and_zeros_are_in_its_triggers_coordinate(olmo, driven):
    behavior = tw.Behavior(tiny.PROMPTS, margin=tw.Margin("n", "y"))
    curves = tw.margin_curves(olmo, behavior, N, windows=tw.windows(driven), steps=1).tables["curves"]
    reached = tw.drive_curve(olmo, N, tw.dose_at(np.linspace(0, 0.7, 15))).to_frame().query("mode == 'neuron'")
    assert curves.query("sign == 1").cosine.tolist() == pytest.approx(reached.measured.tolist(), abs=1e-5)


def test_a_doses_cosine_in_a_table_is_in_the_coordinate_of_the_edges(driven):
    measured = driven.to_frame().groupby("g").cosine.mean()
    assert tw.capability(driven).to_frame().cosine.tolist() == pytest.approx(measured.tolist())
