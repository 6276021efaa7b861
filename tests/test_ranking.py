"""Screens, margins, rankers and geometry."""

import numpy as np
import pytest
import tiny
import torch
from tiny import GATE, PROMPTS, shouting

import tl_window as tw
from tl_window.ranking.scores import ranked
from tl_window.studies.curves import COSINES, fit_curves

CONTRAST = tw.Behavior(PROMPTS, contrast=(PROMPTS[:2], PROMPTS[2:]), margin=tw.Margin("yes", "no"))


@torch.no_grad()
def activations(case, prompt):
    """Layer 2's neurons from the last prompt token through ten reply tokens, by plain transformers."""
    ids, seen = case.subject.tokens([prompt]), []
    whole = case.plain.generate(ids, max_new_tokens=10, do_sample=False)
    with tiny.down_projection(case.plain, 2).register_forward_pre_hook(lambda _, x: seen.append(x[0][0])):
        case.plain(whole[:, :-1] if whole[0, -1] in (1, 3) else whole)
    return seen[0][ids.shape[1] - 1 :]


def test_the_screens_are_the_mean_differences_that_they_claim(llama):
    acts = [activations(llama, prompt) for prompt in PROMPTS]
    last, reply = ((x[0] + x[1] - x[2] - x[3]) / 2 for x in ([a[0] for a in acts], [a[1:].mean(0) for a in acts]))
    paper, ours = (tw.screen(llama.subject, CONTRAST, method, layers=[2]) for method in ("paper", "default"))
    torch.testing.assert_close(paper.values[2], last, atol=1e-4, rtol=1e-4)
    assert paper.values[[0, 1, 3]].isnan().all() and len(paper) == 48
    budgets = torch.tensor([llama.subject.budget(tw.Neuron(2, i)) for i in range(48)])
    assert {n.index for n in ours.top(2)} >= {int((x / budgets).abs().argmax()) for x in (last, reply)}
    assert torch.minimum(*((ours.values[2] - x / budgets).abs() for x in (last, reply))).max() < 1e-4


def test_two_rankings_merge_by_each_neurons_better_rank():
    scores = ranked(
        {"a": torch.tensor([[9.0, -8, 1, 2, torch.nan]]), "b": torch.tensor([[0.2, 0.1, -0.9, 0.3, torch.nan]])}, {}
    )
    assert [n.index for n in scores.top(9)] == [0, 2, 3, 1] and scores.rank("L0/F2") == 2
    assert ranked({"a": torch.tensor([[0.0, 1, 2]]), "silent": torch.zeros(1, 3)}, {}).top(1) == [tw.Neuron(0, 2)]
    assert scores.values[0, :4].tolist() == pytest.approx([9, -8, -0.9, 0.3])


@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"first_token": True}], ids=str)
def test_margins_add_alternatives_as_probabilities(llama, options):
    def log_p(text):
        ids, tail = (
            llama.subject.tokens("Hi")[0].tolist(),
            list(llama.subject.engine.codec.encode(text[: 1 if "first_token" in options else None])),
        )
        logp = (
            llama.plain(torch.tensor([ids + tail]))
            .logits[0, len(ids) - 1 : -1]
            .log_softmax(-1)[range(len(tail)), tail]
            .detach()
        )
        return float(logp.mean() if "normalize" in options else logp.sum())

    found = tw.attribute(
        llama.subject, tw.Behavior("Hi", margin=tw.Margin(["yes", "ok"], lambda prompt: "never", **options))
    )
    assert found.meta["margin"] == pytest.approx(np.logaddexp(log_p("yes"), log_p("ok")) - log_p("never"), abs=1e-4)


def test_alpha_of_all_neurons_agrees_with_single_targets_directions_and_any_batching(llama):
    subject, neuron = llama.subject, tw.Neuron(2, 5)
    everything = tw.attribute(subject, CONTRAST).to_frame().set_index("target")
    small = tw.calibrate(subject.model, PROMPTS, memory=1e3)
    with torch.inference_mode():
        one, doubled = (
            tw.attribute(small, CONTRAST, [neuron, tw.Direction(2, 2 * subject.vector(neuron))]).to_frame().itertuples()
        )
    assert len(everything) == 4 * 48 and everything.alpha[str(neuron)] == pytest.approx(one.alpha, rel=1e-3)
    assert (doubled.alpha, doubled.beta, doubled.beta_budget) == pytest.approx(
        (2 * one.alpha, 4 * one.beta, one.beta_budget), rel=1e-3
    )


def test_integrated_gradients_tend_to_the_gradient_at_small_doses(llama):
    pool = ["L1/F3", "L2/F5"]
    alpha = tw.attribute(llama.subject, CONTRAST, pool).to_frame().alpha_budget
    values = tw.rankers.integrated_gradients(llama.subject, CONTRAST, pool, g=1e-3).values
    assert [values[1, 3] / 1e-3, values[2, 5] / 1e-3] == pytest.approx(alpha.tolist(), rel=0.05)


def test_the_rollout_gradient_of_one_step_is_the_first_token_gradient(llama):
    first = CONTRAST.but(margin=tw.Margin("yes", "no", first_token=True))
    one, three = (tw.rankers.rollout_gradient(llama.subject, CONTRAST, steps).values for steps in (1, 3))
    torch.testing.assert_close(one, tw.rankers.gradient(llama.subject, first).values, atol=1e-5, rtol=1e-3)
    assert not torch.allclose(one, three, atol=1e-3)


@pytest.fixture(scope="module")
def race(planted):
    def mine(subject, behavior):
        return ["L1/F3", GATE]

    return tw.compare(planted, shouting(), k=2, rankers=[*tw.rankers.RANKERS, mine], known=[GATE])


def test_the_gradient_misses_a_silent_gate_that_curvature_and_the_filter_find(planted, race):
    row = tw.attribute(planted, shouting(), GATE).to_frame().iloc[0]
    assert abs(row.alpha) < 1e-5 < 1 < row.beta
    table, ranks = race.to_frame().set_index("ranker"), race.tables["ranks"].set_index("ranker")["rank"]
    assert (table.reason == "").all() and ranks["gradient"] == 16
    assert table.known[["gradient", "curvature", "causal_filter", "probe", "mine"]].tolist() == [0, 1, 1, 1, 1]
    assert table.loc["causal_filter", ["picked", "best_rate", "pairs", "inert"]].tolist() == [1, 1.0, 12, 0.0]
    assert table.rollouts["causal_filter"] > 100 and table.rollouts["gradient"] == 0 < table.backward["gradient"]
    assert race.funnel.query("ranker == 'mine'").set_index("outcome").neurons.to_dict() == {"inert": 1, "open": 1}


def test_a_small_model_needs_no_contrast_for_curvature_or_the_filter(planted):
    table = tw.compare(planted, shouting(contrast=None), k=2).to_frame().set_index("ranker")
    assert table.controllers[["gradient", "curvature", "causal_filter"]].tolist() == [0, 1, 1]


def test_a_ranker_that_cannot_run_is_listed_with_its_reason(planted):
    table = tw.compare(planted, shouting(margin=None), k=2).to_frame().set_index("ranker")
    assert (
        "no margin" in table.reason["gradient"]
        and table.controllers.isna()["gradient"]
        and table.controllers["screen"] == 1
    )


@pytest.mark.parametrize("behavior", [shouting(), shouting(contrast=None), tw.behaviors.operator()], ids=repr)
def test_the_causal_filter_selects_on_other_prompts_than_it_is_scored_on(behavior):
    selection, scoring = tw.rankers.split_prompts(behavior)
    assert selection and scoring and not set(selection) & set(scoring)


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
        ids = subject.tokens([prompt])
        whole = llama.plain.generate(ids, max_new_tokens=10, do_sample=False)
        resid = llama.plain(
            whole[:, :-1] if whole[0, -1] in (1, 3) else whole, output_hidden_states=True
        ).hidden_states[3][0]
        return (resid[ids.shape[1] - 1] + resid[ids.shape[1] :].mean(0)) / 2

    a, b, c, d = map(mean_residual, PROMPTS)
    torch.testing.assert_close(axis, (a + b - c - d) / 2, atol=1e-3, rtol=1e-3)


def test_the_margin_crosses_zero_at_the_planted_trigger(planted, shouted):
    plus, minus = (
        tw.margin_curves(planted, shouting(), GATE, windows=tw.windows(shouted), steps=2).to_frame().itertuples()
    )
    assert plus.margin_zero == pytest.approx(tw.drive(tiny.SHOUTS), abs=0.01) and np.isnan(minus.margin_zero)
    # Near 0, M = 8(−0.1 + k(8g)²/2)/√(1+g²), with k fixed by the trigger.
    x = 8 * tw.drive(tiny.SHOUTS)
    k = 0.1 * (1 + np.exp(-x)) / x**2
    assert plus.eq7 == pytest.approx(np.sqrt(2 * 0.8 / (8 * 64 * k + 0.8)), rel=0.01)
    fixed = shouting(margin=tw.Margin("Z", "z"))  # the model has no memory, so its gain is the same at every step
    gains = tw.margin_curves(planted, fixed, GATE, windows=tw.windows(shouted), steps=2).to_frame().iloc[0]
    assert (gains.free_gain, gains.forced_gain) == pytest.approx((1, 1), abs=1e-3)


def test_the_fits_recover_their_own_curves():
    quadratic, tanh = -3 + COSINES + 9 * COSINES**2, -1 + 4 * np.tanh((COSINES - 0.3) / 0.1)
    assert fit_curves(quadratic, COSINES)[0] == pytest.approx(quadratic) and fit_curves(tanh, COSINES)[
        1
    ] == pytest.approx(tanh, abs=1e-3)
