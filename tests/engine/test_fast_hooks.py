"""The user's hooks on the fast route act, and see, as they do in the model's own forward pass."""

import pytest
import tiny
import torch
from tiny import PROMPTS

import tl_window as tw

DOSES = [tw.Dose("L0/F7", 0.5), tw.Pin("L1/F3", 4.0)]
POINTS = [
    "hook_resid_pre",
    "attn.hook_v",
    "attn.hook_z",
    "hook_attn_out",
    "mlp.hook_post",
    "hook_mlp_out",
    "hook_resid_post",
]


def bent(values, hook):
    values[..., ::2] = 2 * values[..., ::2].tanh()


@pytest.fixture(scope="module")
def slow(llama):
    return tw.calibrate(llama.subject.model, PROMPTS, fast=False)


@pytest.mark.parametrize("point", POINTS)
def test_a_hook_sees_and_does_what_it_would_in_the_models_own_pass(llama, slow, point):
    def run(subject):
        seen = []

        def hook(values, hook):
            seen.append(values.clone())
            bent(values, hook)

        with subject.model.hooks(fwd_hooks=[(f"blocks.1.{point}", hook)]):
            return subject.route, tw.generate(subject, PROMPTS, DOSES, 4), seen[-4:]

    (route, replies, seen), (_, expected, shown) = run(llama.subject), run(slow)
    assert route == "fast" and replies == expected != tw.generate(slow, PROMPTS, DOSES, 4)
    for ours, theirs in zip(seen, shown, strict=True):
        assert ours.shape == theirs.shape
        torch.testing.assert_close(ours[:, -5:], theirs[:, -5:], atol=1e-3, rtol=1e-3)


def test_every_family_gives_its_own_passes_replies_under_hooks_at_every_point(case):
    model = case.subject.model
    names = [name for point in POINTS if (name := f"blocks.1.{point}") in model.hook_dict]
    with model.hooks(fwd_hooks=[(name, bent) for name in names]):
        replies = tw.generate(case.subject, PROMPTS, DOSES, 4)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(case.subject.engine._router, "_fast", False)
            assert replies == tw.generate(case.subject, PROMPTS, DOSES, 4)


def test_the_gate_and_gradients_pass_through_a_hook(llama, slow):
    behavior = tw.Behavior(PROMPTS, margin=tw.Margin("y", "n"), horizon=5)

    def measured(subject):
        with subject.model.hooks(fwd_hooks=[("blocks.2.mlp.hook_post", lambda values, hook: values.tanh())]):
            swept = tw.sweep(subject, "L2/F7", behavior, [0.3, 0.9]).to_frame()
            return swept[["reply", "coherent"]], tw.attribute(subject, behavior, "L1/F7").to_frame()[["alpha", "beta"]]

    (swept, slopes), (expected, expected_slopes) = measured(llama.subject), measured(slow)
    assert swept.equals(expected)
    assert slopes.to_numpy() == pytest.approx(expected_slopes.to_numpy(), rel=1e-3)


def test_a_hook_that_tells_rows_apart_only_in_a_larger_batch_still_does(llama):
    def from_the_third_row(resid, hook):
        resid[2:] += 3

    subject = llama.subject
    with subject.model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", from_the_third_row)]):
        replies = tw.generate(subject, ["Hi"] * 4, [], 6)
    plain = tiny.reference_reply(llama.plain, subject, "Hi", [], 6)
    with tiny.blocks(llama.plain)[1].register_forward_hook(lambda _, __, resid: resid + 3):
        pushed = tiny.reference_reply(llama.plain, subject, "Hi", [], 6)
    assert replies == [plain, plain, pushed, pushed] and plain != pushed


def test_a_hook_on_the_prompt_alone_acts_as_under_generate(llama, slow):
    hooks = [("blocks.1.hook_resid_post", lambda resid, hook: resid + 3 * (resid.shape[1] > 1))]
    with slow.model.hooks(fwd_hooks=hooks):
        assert tw.generate(llama.subject, PROMPTS, [], 6) == tw.generate(slow, PROMPTS, [], 6)


def test_a_hook_at_another_point_takes_the_models_own_pass(llama):
    with llama.subject.model.hooks(fwd_hooks=[("blocks.1.attn.hook_pattern", lambda pattern, hook: pattern**2)]):
        assert llama.subject.route.startswith("own hooks, because the fast route does not fit this model: it has hooks")
    assert llama.subject.route == "fast"
