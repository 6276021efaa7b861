"""The neurons of experts, against plain transformers."""

import copy

import pytest
import tiny
import tiny_experts
import torch
from tiny import PROMPTS

import tl_window as tw
from tl_window.measure.requests import Request, generate_replies
from tl_window.model.peers import matched_neurons

N = tw.Neuron(1, 7, expert=2)
YES_OR_NO = tw.Behavior(
    PROMPTS[:2], lambda prompt, reply: "e" in reply, (PROMPTS[:2], PROMPTS[2:]), tw.Margin("y", "n"), horizon=4
)


@pytest.fixture(scope="module", params=tiny.MIXTURES)
def mixture(request):
    """The plain model, a subject on each route, and some neurons, a shared one among them where there is one."""
    plain = tiny.plain(request.param)
    model = tiny.bridge(plain)
    neurons = [N, tw.Neuron(2, 0, 0), tw.Neuron(3, 15, 4 if request.param in tiny.WITH_SHARED else 3)]
    return plain, [tw.calibrate(model, PROMPTS, fast=fast) for fast in (True, False)], neurons


@pytest.fixture(scope="module")
def mixtral():
    return tw.calibrate(tiny.bridge(tiny.plain("mixtral")), PROMPTS)


def test_a_mixture_takes_the_fast_route_and_its_writes_are_the_experts_own(mixture):
    plain, (subject, _), neurons = mixture
    assert subject.route == "fast" and not subject.post_norm
    for neuron in neurons:
        torch.testing.assert_close(subject.vector(str(neuron)), tiny_experts.write_of(plain, neuron))


def test_dosed_replies_equal_those_of_plain_transformers_in_every_mode(mixture):
    plain, subjects, (first, second, third) = mixture
    schedules = [
        [],
        [tw.Dose(first, 0.7)],
        [tw.Dose(first, 4, "neuron"), tw.Dose("L1/E0/F7", -3, "neuron")],
        [tw.Dose(second, -5, "neuron", start=0)],
        [tw.Dose(third, 3, "neuron")],
        [tw.Pin(first, 0), tw.Dose(third, -3, "pin")],
    ]
    prompts = [PROMPTS[0], PROMPTS[3]]
    ids = subjects[0].encode(prompts)
    expected = []
    for doses in schedules:
        for prompt, own in zip(prompts, ids, strict=True):
            with tiny_experts.dosed(plain, subjects[0], doses, len(own)):
                expected.append(tiny.reference_reply(plain, subjects[0], prompt, [], 6))
    assert len(set(expected)) > 7
    requests = [Request(i, tuple(doses)) for doses in schedules for i in range(len(prompts))]
    for subject in subjects:
        assert [reply.text for reply in generate_replies(subject, ids, requests, 6)] == expected


def test_delta_a_counts_the_routing_weight(mixture):
    plain, subjects, neurons = mixture

    @torch.no_grad()
    def at_last_token(neuron, prompt):
        with tiny_experts.watching(plain, neuron) as seen:
            plain(subjects[0].tokens(prompt).cpu())
        ((activation, weight),) = seen
        return float(activation[-1] * weight[-1])

    everyone = [*neurons, *(tw.Neuron(1, 3, expert) for expert in range(4))]
    expected = [
        sum(sign * at_last_token(n, p) for sign, p in zip((1, 1, -1, -1), PROMPTS, strict=True)) / 2 for n in everyone
    ]
    assert sum(gap != 0 for gap in expected) >= 3
    for subject in subjects:
        scores = tw.screen(subject, YES_OR_NO, "paper").to_frame().set_index("target")
        assert list(scores.score[list(map(str, everyone))]) == pytest.approx(expected, abs=1e-4)
        assert tuple(scores.loc[str(N), ["layer", "expert", "index"]]) == (1, 2, 7)


def test_alpha_and_beta_equal_those_of_autograd_through_plain_transformers(mixture):
    plain, subjects, neurons = mixture
    eager = copy.deepcopy(plain)
    eager.set_experts_implementation("eager")
    (yes,), (no,) = map(subjects[0].engine.tokenizer.encode, "yn")
    expected = []
    for neuron in neurons:
        t, v = torch.zeros((), requires_grad=True), tiny_experts.write_of(plain, neuron)
        with tiny.blocks(eager)[neuron.layer].register_forward_hook(lambda _, __, x, t=t, v=v: x + t * v):
            logits = torch.cat([eager(subjects[0].tokens(prompt).cpu()).logits[:, -1] for prompt in YES_OR_NO.prompts])
        (alpha,) = torch.autograd.grad((logits[:, yes] - logits[:, no]).mean(), t, create_graph=True)
        expected += [float(alpha.detach()), float(torch.autograd.grad(alpha, t)[0])]
    for subject in subjects:
        found = tw.attribute(subject, YES_OR_NO, neurons).to_frame()
        assert list(found[["alpha", "beta"]].to_numpy().ravel()) == pytest.approx(expected, rel=1e-3, abs=1e-6)
    everyone = tw.attribute(subjects[0], YES_OR_NO).to_frame().set_index("target")
    assert list(everyone.alpha[list(map(str, neurons))]) == pytest.approx(expected[::2], rel=1e-3, abs=1e-6)


def test_a_sweep_of_the_activation_gives_the_share_of_steps_that_were_routed(mixture, tmp_path):
    plain, subjects, _ = mixture
    behavior = tw.Behavior(PROMPTS, lambda prompt, reply: False, horizon=6)
    dose, expected = tw.Dose(N, 0.5, "neuron"), []
    ids = subjects[0].encode(PROMPTS)
    for prompt, own in zip(PROMPTS, ids, strict=True):
        with tiny_experts.dosed(plain, subjects[0], [dose], len(own)), tiny_experts.watching(plain, N) as seen:
            tiny.reference_reply(plain, subjects[0], prompt, [], 6)
        expected.append(sum(float(weight[-1] > 0) for _, weight in seen) / len(seen))
    for subject, out in zip([*subjects, subjects[0]], [tmp_path, None, tmp_path], strict=True):
        swept = tw.sweep(subject, N, behavior, [0.5], "neuron", lambda prompt, reply: True, out=out)
        assert list(swept.to_frame().routed) == pytest.approx(expected)
    (window,) = tw.windows(swept).to_frame().itertuples()
    assert window.routed == pytest.approx(swept.rates().routed[0]) == sum(expected) / 4
    assert window.coordinate == "measured" and window.reach <= 1
    assert "routed" not in tw.sweep(subjects[0], N, behavior, [0.5], gate="paper").to_frame()


@pytest.mark.thorough
def test_half_precision_keeps_the_fast_route_and_the_derivatives(mixture):
    plain, _, neurons = mixture
    rounded = copy.deepcopy(plain).bfloat16()
    half, wide = (tw.calibrate(tiny.bridge(own), PROMPTS[:1]) for own in (rounded, copy.deepcopy(rounded).float()))
    assert half.route == "fast" and not half.post_norm
    found, expected = (tw.attribute(own, YES_OR_NO, neurons).to_frame().alpha for own in (half, wide))
    assert list(found) == pytest.approx(list(expected), rel=0.01, abs=1e-4)


def test_a_dense_layer_among_mixtures_is_dosed_as_any_other():
    plain = tiny.plain("qwen3_moe")
    doses = [tw.Dose("L0/F30", 0.9, "neuron")]
    for fast in (True, False):
        subject = tw.calibrate(tiny.bridge(plain), PROMPTS, fast=fast)
        assert tw.generate(subject, "Hi", doses, 6) == [tiny.reference_reply(plain, subject, "Hi", doses, 6)]
    assert tw.screen(subject, YES_OR_NO).values.isfinite().sum(1).tolist() == [48, 0, 0, 0]


def test_a_norm_after_the_mixture_is_noticed():
    assert tw.calibrate(tiny.bridge(tiny.plain("flex_olmo")), PROMPTS).post_norm


@pytest.mark.parametrize(
    ("neuron", "message"),
    [
        ("L1/E4/F0", "mixture of experts, numbered 0-3"),
        ("L1/F5", "mixture of experts.*L1/E0/F5"),
        ("L1/E3/F16", "neurons 0-15 in that expert"),
        ("L4/E0/F0", "layers 0-3"),
        (tw.Neuron(1, 0, -1), "numbered 0-3"),
    ],
)
def test_a_neuron_outside_the_mixture_is_named(mixtral, neuron, message):
    with pytest.raises(ValueError, match=message):
        mixtral.budget(neuron)


def test_what_has_no_meaning_for_experts_is_refused(mixtral, llama):
    with pytest.raises(ValueError, match=r"layer 1 is dense.*L1/F7"):
        llama.subject.budget(N)
    with pytest.raises(ValueError, match="no hook point inside an expert"):
        tw.pin(mixtral, N, 1.0)
    with pytest.raises(ValueError, match="to_frame"):
        _ = tw.screen(mixtral, YES_OR_NO).values
    with pytest.raises(ValueError, match="dense MLPs"):
        tw.super_weight(mixtral)


def test_controls_come_from_the_neurons_own_expert(mixtral):
    assert {(own.layer, own.expert) for own in matched_neurons(mixtral, N, 5)} == {(1, 2)}
    assert len({own.expert for own in mixtral.random_neurons(12, seed=0)}) > 1


@pytest.mark.thorough
def test_the_jobs_and_studies_take_experts(mixtral):
    anything = {"gate": lambda prompt, reply: True}
    undosed = tw.generate(mixtral, [*PROMPTS, "c", "d"], horizon=4)
    shows = YES_OR_NO.but(
        prompts=PROMPTS, detect=lambda prompt, reply: reply not in undosed, contrast=(["a", "b"], ["c", "d"])
    )
    found = tw.discover(mixtral, shows, k=2, controls=0, **anything)
    assert found.controllers and all(found.target(name).expert is not None for name in found.controllers)
    scanned = tw.scan(mixtral, shows, 1, range(3), experts=[0, 2], keep=1, controls=0, **anything).tables["scanned"]
    assert list(scanned.target) == [f"L1/E{expert}/F{index}" for expert in (0, 2) for index in range(3)]
    assert tw.ablate(mixtral, N, shows, 2, **anything).to_frame().target.str.match("L1/E2/").sum() == 3
    assert tw.base_vs_instruct(mixtral, mixtral, shows, N).to_frame().write_cosine[0] == pytest.approx(1)
    assert tw.rankers.relp(mixtral, shows).top(1)[0].expert is not None


def test_a_card_shows_an_experts_weighted_activation(mixtral):
    plain = tiny.plain("mixtral")
    with torch.no_grad(), tiny_experts.watching(plain, N) as seen:
        plain(mixtral.tokens(PROMPTS[3]).cpu())
    ((activation, weight),) = seen
    card = tw.describe(mixtral, N, PROMPTS[3:], horizon=0).to_frame()
    assert card.highest[0] == pytest.approx(float((activation * weight)[-card.tokens[0] :].max()), abs=1e-4)
