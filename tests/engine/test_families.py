"""One set of facts that must hold on every family, under both TransformerLens classes."""

import copy

import pytest
import tiny
import torch
from tiny import PROMPTS

import tl_window as tw
from tl_window.measure.requests import Request, generate_replies

N = tw.Neuron(1, 7)


SCHEDULES = [
    [],
    [tw.Dose(N, 0.6)],
    [tw.Dose("L3/F2", -0.9)],
    [tw.Dose("L0/F3", 0.8, "neuron", start=0)],
    [tw.Pin("L2/F9", 12.0, stop=3)],
    [tw.Dose(N, 0.7, stop=2), tw.Dose(N, -0.7, start=2), tw.Dose(tw.Direction(2, torch.arange(32.0) % 5), 0.4)],
]


def replies_in_one_batch(subject, schedules, prompts, horizon):
    requests = [Request(i, tuple(doses)) for doses in schedules for i in range(len(prompts))]
    return [reply.text for reply in generate_replies(subject, subject.encode(prompts), requests, horizon)]


def test_uneven_rows_under_every_schedule_match_solo_uncached_runs_on_both_routes(case):
    prompts = [PROMPTS[0], PROMPTS[3]]
    expected = [tiny.reference_reply(case.plain, case.subject, p, doses, 6) for doses in SCHEDULES for p in prompts]
    assert len(set(expected)) > 6, "These replies are too alike to test with. Try tie_word_embeddings=False."
    assert replies_in_one_batch(case.subject, SCHEDULES, prompts, 6) == expected
    assert (
        replies_in_one_batch(tw.calibrate(case.subject.model, PROMPTS, fast=False), SCHEDULES, prompts, 6) == expected
    )


def test_the_fast_route_is_taken_where_the_docs_say(case):
    own_hooks = (case.family, case.kind) in tiny.OWN_HOOKS
    assert (case.subject.route != "fast") == own_hooks, case.subject.route


def run_with_cache(subject, hooks):
    with subject.model.hooks(fwd_hooks=hooks), torch.no_grad():
        return subject.model.run_with_cache(subject.tokens([PROMPTS[1]]), device="cpu")[1]


@pytest.mark.parametrize("neuron", [N, tw.Neuron(3, 0)], ids=str)
def test_the_residual_moves_by_t_v_and_the_cosine_follows_the_exact_drive(case, neuron):
    subject, g = case.subject, -0.7
    (name, _), v = tw.inject(subject, neuron, g)[0], tiny.write_of(case.plain, neuron)
    before, after = run_with_cache(subject, []), run_with_cache(subject, tw.inject(subject, neuron, g))
    torch.testing.assert_close(
        after[name] - before[name], (g * subject.budget(neuron) * v).expand_as(after[name]), atol=1e-4, rtol=1e-4
    )
    own_g = g * subject.norms[neuron.layer] / subject.visible(before[name]).norm(dim=-1)
    exact = tw.drive(own_g.numpy(), tw.cosine(subject, neuron, before).numpy())
    assert tw.cosine(subject, neuron, after).numpy() == pytest.approx(exact, abs=1e-4)


def test_pinning_equals_injection_or_saturates_under_a_post_mlp_norm(case):
    subject = case.subject
    assert subject.post_norm == (case.family in tiny.POST_NORM)
    small, huge = (run_with_cache(subject, tw.pin(subject, N, n * subject.budget(N))) for n in (100, 10_000))
    if subject.post_norm:
        torch.testing.assert_close(tw.cosine(subject, N, small), tw.cosine(subject, N, huge), atol=0.02, rtol=0)
        assert tw.cosine(subject, N, huge).mean() < 0.9
    else:
        assert tw.cosine(subject, N, huge).min() > 0.999
        injected, driven = (tw.generate(subject, PROMPTS, tw.Dose(N, 0.5, mode), 5) for mode in ("inject", "neuron"))
        assert injected == driven


def test_the_verdict_says_when_the_drive_is_capped(case):
    never = tw.Behavior(PROMPTS[:2], lambda prompt, reply: False, horizon=2, expected_trigger=0.93)
    found = tw.find_windows(case.subject, N, never, gate=lambda prompt, reply: True).to_frame()
    expected = ("drive-capped", "measured") if case.subject.post_norm else ("decoupled", "nominal")
    assert set(zip(found.verdict, found.coordinate, strict=True)) == {expected}


def test_the_budget_is_the_median_reply_norm_over_the_write_norm(case):
    def centre(x):
        return x - x.mean(-1, keepdim=True) if case.family in tiny.LAYER_NORM else x

    norms = []
    for row in case.subject.generic:
        with torch.no_grad():
            resid = case.plain(torch.tensor([row.prompt + row.opening]), output_hidden_states=True).hidden_states[
                N.layer + 1
            ]
        norms.append(centre(resid[0, len(row.prompt) :]).norm(dim=-1))
    expected = torch.cat(norms).quantile(0.5) / centre(tiny.write_of(case.plain, N)).norm()
    assert case.subject.budget(N) == pytest.approx(float(expected), rel=1e-4)


class StayDouble(torch.overrides.TorchFunctionMode):
    """transformers drops to fp32 inside norms and softmax, which would drown a second difference in noise."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        def wide(value):
            return torch.float64 if value is torch.float32 else value

        func = torch.Tensor.double if func is torch.Tensor.float else func
        return func(*map(wide, args), **{key: wide(value) for key, value in (kwargs or {}).items()})


def finite_differences(model, subject, neuron, prompts, target, default):
    """α and β from a float64 forward pass of plain transformers, one prompt at a time."""
    wide = copy.deepcopy(model).double()
    v, h = tiny.write_of(wide, neuron), 1e-4 * subject.budget(neuron)

    @torch.no_grad()
    def log_p(prompt, answer, t):
        ids, tail = subject.tokens([prompt])[0].tolist(), list(subject.engine.tokenizer.encode(answer))
        with tiny.blocks(wide)[neuron.layer].register_forward_hook(lambda _, __, x: x + t * v), StayDouble():
            logp = wide(torch.tensor([ids + tail]), use_cache=False).logits[0, len(ids) - 1 : -1].log_softmax(-1)
        return float(logp[range(len(tail)), tail].sum())

    m = {
        n: sum(log_p(p, target, n * h) - log_p(p, default, n * h) for p in prompts) / len(prompts)
        for n in (-2, -1, 0, 1, 2)
    }
    return (8 * (m[1] - m[-1]) - m[2] + m[-2]) / (12 * h), (16 * (m[1] + m[-1]) - m[2] - m[-2] - 30 * m[0]) / (
        12 * h * h
    )


def test_alpha_and_beta_match_finite_differences_on_both_routes(case):
    neurons, prompts = [tw.Neuron(0, 1), tw.Neuron(2, 4), tw.Neuron(3, 9)], [PROMPTS[0], PROMPTS[1]]
    behavior = tw.Behavior(prompts, margin=tw.Margin("yes", "no"))
    expected = [finite_differences(case.plain, case.subject, n, prompts, "yes", "no") for n in neurons]
    for subject in (case.subject, tw.calibrate(case.subject.model, PROMPTS, fast=False)):
        with torch.no_grad():
            found = tw.attribute(subject, behavior, neurons).to_frame()
        for row, (alpha, beta) in zip(found.itertuples(), expected, strict=True):
            assert row.alpha == pytest.approx(alpha, rel=0.01, abs=1e-3 / row.budget)
            assert row.beta == pytest.approx(beta, rel=0.01, abs=1e-2 / row.budget**2)
    assert all(weight.grad is None for weight in case.subject.model.parameters())


@pytest.mark.thorough
def test_half_precision_derivatives_equal_those_of_the_same_weights_in_fp32(case):
    if case.kind == "hooked":
        half = copy.deepcopy(case.subject.model).to(torch.bfloat16, print_details=False)
        wide = copy.deepcopy(half).to(torch.float32, print_details=False)
    else:
        rounded = copy.deepcopy(case.plain).bfloat16()
        words = tiny.tokenizer(family=case.family)
        half, wide = tiny.bridge(rounded, words), tiny.bridge(rounded.float(), words)
    behavior = tw.Behavior(PROMPTS[:2], margin=tw.Margin("yes", "no"))
    expected = tw.attribute(tw.calibrate(wide, PROMPTS[:1]), behavior, [N, "L2/F4"]).to_frame()
    for fast in (True, False):
        subject = tw.calibrate(half, PROMPTS[:1], fast=fast)
        assert not fast or (subject.route == "fast") == (case.subject.route == "fast"), subject.route
        found = tw.attribute(subject, behavior, [N, "L2/F4"]).to_frame()
        assert found[["alpha", "beta"]].to_numpy() == pytest.approx(
            expected[["alpha", "beta"]].to_numpy(), rel=0.01, abs=1e-4
        )
    assert subject.engine.dtype == torch.bfloat16
