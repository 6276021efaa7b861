"""Where a write points, and the margin against dose."""

import numpy as np
import pytest
import tiny
import torch
from tiny import CONTROLLER, PROMPTS, shouting

import tl_window as tw
from tl_window.model.peers import matched_neurons
from tl_window.studies.curves import COSINES, fit_curves

CONTRAST = tw.Behavior(PROMPTS, contrast=(PROMPTS[:2], PROMPTS[2:]), margin=tw.Margin("yes", "no"))


def test_the_readout_axis_is_the_mean_difference_and_a_write_along_it_is_on_axis(llama):
    subject = llama.subject
    axis = torch.tensor(tw.write_geometry(subject, CONTRAST, "L2/F0").tables["axes"].axis[2])
    result = tw.write_geometry(subject, CONTRAST, [tw.Direction(2, axis), "L2/F5"])
    along, neuron = result.to_frame().itertuples()
    cosine = float(torch.cosine_similarity(axis, tiny.write_of(llama.plain, tw.Neuron(2, 5)), 0))
    assert (along.on_axis, along.off_axis, along.percentile) == pytest.approx((1, 0, 100), abs=1e-3)
    assert neuron.on_axis == pytest.approx(cosine, abs=1e-4) == result.tables["pairs"].cosine[0]
    assert result.tables["growth"]["shift"][0] == pytest.approx(along.g * float(subject.norms[2]), rel=1e-3)

    @torch.no_grad()
    def mean_residual(prompt):
        ids = subject.tokens([prompt]).cpu()
        whole = llama.plain.generate(ids, max_new_tokens=10, do_sample=False)
        resid = llama.plain(
            whole[:, :-1] if whole[0, -1] in (1, 3) else whole, output_hidden_states=True
        ).hidden_states[3][0]
        return (resid[ids.shape[1] - 1] + resid[ids.shape[1] :].mean(0)) / 2

    a, b, c, d = map(mean_residual, PROMPTS)
    torch.testing.assert_close(axis, (a + b - c - d) / 2, atol=1e-3, rtol=1e-3)


def test_the_margin_crosses_zero_at_the_planted_trigger(planted, shouted):
    plus, minus = (
        tw.margin_curves(planted, shouting(), CONTROLLER, windows=tw.windows(shouted), steps=2).to_frame().itertuples()
    )
    assert plus.margin_zero == pytest.approx(tw.drive(tiny.SHOUTS), abs=0.01) and np.isnan(minus.margin_zero)
    # Near 0, M = 8(−0.1 + k(8g)²/2)/√(1+g²), with k fixed by the trigger.
    x = 8 * tw.drive(tiny.SHOUTS)
    k = 0.1 * (1 + np.exp(-x)) / x**2
    assert plus.eq7 == pytest.approx(tw.drive(np.sqrt(2 * 0.8 / (8 * 64 * k + 0.8))), rel=0.01)
    fixed = shouting(margin=tw.Margin("Z", "z"))  # the model has no memory, so its gain is the same at every step
    gains = tw.margin_curves(planted, fixed, CONTROLLER, windows=tw.windows(shouted), steps=2).to_frame().iloc[0]
    assert (gains.free_gain, gains.forced_gain) == pytest.approx((1, 1), abs=1e-3)


def test_the_fits_recover_their_own_curves():
    quadratic, tanh = -3 + COSINES + 9 * COSINES**2, -1 + 4 * np.tanh((COSINES - 0.3) / 0.1)
    assert fit_curves(quadratic, COSINES, tw.Criteria())[0] == pytest.approx(quadratic)
    assert fit_curves(tanh, COSINES, tw.Criteria())[1] == pytest.approx(tanh, abs=1e-3)


def test_susceptibility_is_the_planted_margins_mean_gain_per_cosine(planted, shouted):
    def margin(g, on_loud, squared):
        """The planted margin under a unit write with these parts on the capitals' axis and on the squared one."""
        x = 8 * tw.drive(tiny.SHOUTS)
        drive = 8 * g * squared / np.sqrt(1 + g**2)
        shout = 0.1 * (drive**2 / (1 + np.exp(-drive))) / (x**2 / (1 + np.exp(-x)))
        return 8 * (-0.1 + shout + g * on_loud) / np.sqrt(1 + g**2 + (100**2 + 1) * shout**2)

    def susceptibility(sign, on_loud, squared):
        cosines = np.array([0.05, 0.1, 0.15])
        return np.mean((margin(sign * tw.dose_at(cosines), on_loud, squared) + 0.8) / cosines)

    table = tw.margin_curves(planted, shouting(), CONTROLLER, windows=tw.windows(shouted), steps=1).to_frame()
    assert table.susceptibility.tolist() == pytest.approx([susceptibility(sign, 0, 1) for sign in (1, -1)], rel=1e-3)
    on_loud = [0.01 * (1 + neuron.index / 8) for neuron in matched_neurons(planted, CONTROLLER, 3)]
    by_chance = [np.mean([susceptibility(sign, part, 0) for part in on_loud]) for sign in (1, -1)]
    assert table.random_susceptibility.tolist() == pytest.approx(by_chance, rel=1e-2)
