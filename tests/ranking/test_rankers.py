"""Screens, margins and rankers, against plain transformers."""

from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from tiny import CONTROLLER, PROMPTS, shouting

import tl_window as tw
from tl_window.model.features import neurons_of
from tl_window.ranking.scores import ranked

CONTRAST = tw.Behavior(PROMPTS, contrast=(PROMPTS[:2], PROMPTS[2:]), margin=tw.Margin("yes", "no"))


@torch.no_grad()
def activations(case, prompt, residual=False):
    """Layer 2's neurons, or its residual, from the last prompt token through ten more, by plain transformers."""
    ids, seen = case.subject.tokens([prompt]).cpu(), []
    whole = case.plain.generate(ids, max_new_tokens=10, do_sample=False)
    module = tiny.blocks(case.plain)[2] if residual else tiny.down_projection(case.plain, 2)
    with module.register_forward_hook(lambda _, x, output: seen.append(output[0] if residual else x[0][0])):
        case.plain(whole[:, :-1] if whole[0, -1] in (1, 3) else whole)
    return seen[0][ids.shape[1] - 1 :]


def test_the_screens_are_the_mean_differences_that_they_claim(llama):
    acts = [activations(llama, prompt) for prompt in PROMPTS]
    last, reply = ((x[0] + x[1] - x[2] - x[3]) / 2 for x in ([a[0] for a in acts], [a[1:].mean(0) for a in acts]))
    paper, ours = (tw.screen(llama.subject, CONTRAST, method, layers=[2]) for method in ("paper", "default"))
    torch.testing.assert_close(paper.values[2], last, atol=1e-4, rtol=1e-4)
    assert paper.values[[0, 1, 3]].isnan().all() and len(paper) == 48
    writes = tiny.down_projection(llama.plain, 2).weight.detach().T
    resid = [activations(llama, prompt, residual=True) for prompt in PROMPTS]
    axes = (x[0] + x[1] - x[2] - x[3] for x in ([r[0] for r in resid], [r[1:].mean(0) for r in resid]))
    sums = [
        sum(x / x.square().mean().sqrt() for x in (gap * writes.norm(dim=-1), torch.cosine_similarity(writes, axis)))
        for gap, axis in zip((last, reply), axes, strict=True)
    ]
    assert {n.index for n in ours.top(2)} >= {int(x.abs().argmax()) for x in sums}
    assert torch.minimum(*((ours.values[2] - x).abs() for x in sums)).max() < 1e-3


def test_two_rankings_merge_by_each_neurons_better_rank(planted):
    neurons, settings = neurons_of(planted, 0), planted.settings("test")

    def first(*values):
        return neurons.values_for({f"L0/F{i}": value for i, value in enumerate(values)})

    scores = ranked(neurons, {"a": first(9, -8, 1, 2), "b": first(0.2, 0.1, -0.9, 0.3)}, settings)
    assert [n.index for n in scores.top(9)] == [0, 2, 3, 1] and scores.rank("L0/F2") == 2
    assert ranked(neurons, {"a": first(0, 1, 2), "silent": first(0, 0, 0)}, settings).top(1) == [tw.Neuron(0, 2)]
    assert scores.values[0, :4].tolist() == pytest.approx([9, -8, -0.9, 0.3])


@pytest.mark.parametrize("options", [{}, {"normalize": True}, {"first_token": True}], ids=str)
def test_margins_add_alternatives_as_probabilities(llama, options):
    def log_p(text):
        ids, tail = (
            llama.subject.tokens("Hi")[0].tolist(),
            list(llama.subject.engine.tokenizer.encode(text[: 1 if "first_token" in options else None])),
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


LAYER = 2


@pytest.fixture(scope="module")
def by_hand(llama):
    """The writes, budgets, Δa and α of `LAYER`, and any layer's readout axis, from plain transformers alone."""
    writes = tiny.down_projection(llama.plain, LAYER).weight.detach().T
    a, b, c, d = (activations(llama, prompt)[0] for prompt in PROMPTS)

    def margin(push, start):
        total = 0
        for prompt in PROMPTS:
            ids = llama.subject.tokens([prompt])[0].tolist()
            for answer, sign in (("yes", 1), ("no", -1)):
                tail = llama.subject.model.tokenizer.encode(answer, add_special_tokens=False)
                dosed = torch.arange(len(ids + tail))[:, None] >= (0 if start is None else len(ids) - 1 + start)
                with tiny.blocks(llama.plain)[LAYER].register_forward_hook(
                    lambda _, __, x, dosed=dosed: x + dosed * push
                ):
                    logits = llama.plain(torch.tensor([ids + tail])).logits[0, len(ids) - 1 : -1]
                total += sign * logits.log_softmax(-1)[range(len(tail)), tail].sum()
        return total / len(PROMPTS)

    def alpha(start=None):
        push = torch.zeros(32, requires_grad=True)
        return writes @ torch.autograd.grad(margin(push, start), push)[0]

    @torch.no_grad()
    def mean_residual(prompt, layer):
        ids, seen = llama.subject.tokens([prompt]).cpu(), []
        whole = llama.plain.generate(ids, max_new_tokens=10, do_sample=False)
        with tiny.blocks(llama.plain)[layer].register_forward_hook(lambda _, __, x: seen.append(x[0])):
            llama.plain(whole[:, :-1] if whole[0, -1] in (1, 3) else whole)
        return seen[0][ids.shape[1] - 1] + seen[0][ids.shape[1] :].mean(0)

    def unit_axis(layer):
        axis = sum(sign * mean_residual(prompt, layer) for sign, prompt in zip((1, 1, -1, -1), PROMPTS, strict=True))
        return axis / axis.norm()

    budgets, delta_a = llama.subject.norms[LAYER] / writes.norm(dim=-1), (a + b - c - d) / 2
    return SimpleNamespace(writes=writes, budgets=budgets, delta_a=delta_a, alpha=alpha, unit_axis=unit_axis)


FORMULAS = {
    "gradient": lambda x: x.alpha(),
    "budget_gradient": lambda x: x.budgets * x.alpha(),
    "gradient_x_delta_a": lambda x: x.alpha() * x.delta_a,
    "signed_score": lambda x: (x.writes @ x.unit_axis(layer=-1)) * x.delta_a,
    "write_cosine": lambda x: torch.cosine_similarity(x.writes, x.unit_axis(LAYER)),
    "leverage": lambda x: 1 / x.budgets,
}


@pytest.mark.parametrize("name", FORMULAS)
def test_a_ranker_scores_by_its_formula_and_ranks_by_size(llama, by_hand, name):
    scores = getattr(tw.rankers, name)(llama.subject, CONTRAST)
    torch.testing.assert_close(scores.values[LAYER], FORMULAS[name](by_hand), atol=1e-4, rtol=2e-3)
    assert scores.to_frame().score.abs().is_monotonic_decreasing and len(scores) == 4 * 48


@pytest.mark.parametrize("start", [0, 1])
def test_alpha_from_a_later_start_leaves_out_the_earlier_positions(llama, by_hand, start):
    neurons = [tw.Neuron(LAYER, index) for index in range(48)]
    found = tw.attribute(llama.subject, CONTRAST, neurons, curvature=False, start=start).to_frame().alpha
    assert found.tolist() == pytest.approx(by_hand.alpha(start).tolist(), abs=1e-4, rel=2e-3)
    assert not torch.allclose(by_hand.alpha(start), by_hand.alpha(), atol=1e-2)


def test_the_leverage_filter_keeps_the_half_with_the_shortest_writes_in_the_screens_order(llama, by_hand):
    pool = [tw.Neuron(LAYER, index) for index in range(10)]
    shortest = [pool[index] for index in by_hand.writes[:10].norm(dim=-1).argsort()[:5]]
    kept, screened = tw.rankers.leverage_filter(llama.subject, CONTRAST, pool), tw.screen(llama.subject, CONTRAST)
    assert kept.top(10) == sorted(shortest, key=screened.rank) and kept.ranks(kept.top(10)) == [1, 2, 3, 4, 5]


def test_the_causal_filter_keeps_no_neuron_that_only_does_damage(planted):
    def mumbles_or_shouts(prompt, reply):
        return not reply.islower()

    # Two letters are too few to show a loop, so every large dose would open. Only the controller's is specific.
    scores = tw.rankers.causal_filter(planted, shouting(detect=mumbles_or_shouts, horizon=2), ["L0/F0", CONTROLLER])
    assert scores.top(2) == [CONTROLLER] and scores.to_frame().score.tolist() == [1]


def test_the_screen_takes_several_saes_of_different_sizes_and_layers(llama):
    torch.manual_seed(0)
    encoders = {(1, "a"): torch.randn(70, 32), (0, "b"): torch.randn(3, 32), (1, "c"): torch.randn(5, 32)}
    groups = [
        tw.Features.from_tensors(f"blocks.{layer}.hook_resid_post", rows.T, rows, name=name)
        for (layer, name), rows in encoders.items()
    ]
    scores = tw.screen(llama.subject, CONTRAST, "paper", among=groups)
    expected = {}
    for group in groups:
        with torch.no_grad():
            states = [
                llama.plain(llama.subject.tokens([p]).cpu(), output_hidden_states=True).hidden_states for p in PROMPTS
            ]
        a, b, c, d = ((group.decoder @ own[group.layer + 1][0, -1]).relu() for own in states)
        expected |= dict(zip(group.ids(), ((a + b - c - d) / 2).tolist(), strict=True))
    assert scores.to_frame().set_index("target").score.to_dict() == pytest.approx(expected, abs=1e-3)
    best = max(expected, key=lambda name: abs(expected[name]))
    assert [str(target) for target in scores.top(1)] == [best] and scores.rank(best) == 1
