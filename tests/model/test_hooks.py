"""Doses as hooks, and the budget that scales them."""

import pytest
import tiny
import torch
from tiny import PROMPTS

import tl_window as tw

N = tw.Neuron(1, 7)


def test_hooks_work_in_generate_and_run_with_hooks(own):
    ids, model = own.tokens("Hi"), own.model
    for hooks, dose in ((tw.inject(own, N, 0.8), tw.Dose(N, 0.8)), (tw.pin(own, N, 30), tw.Pin(N, 30))):
        with model.hooks(fwd_hooks=hooks):
            made = model.generate(ids, max_new_tokens=4, do_sample=False, stop_at_eos=False, verbose=False)[
                0, ids.shape[1] :
            ]
        assert tw.generate(own, "Hi", dose, 4) == [own.engine.tokenizer.decode(made.tolist())]
        assert model.run_with_hooks(ids, fwd_hooks=hooks)[0, -1].argmax() == made[0]


@pytest.mark.parametrize("family", ["square", "square_conv"])
def test_raising_a_neuron_by_one_moves_the_mlp_output_by_v(family):
    subject = tw.calibrate(tiny.bridge(tiny.plain(family)), PROMPTS)
    outputs = []
    for value in (2, 3):
        with subject.model.hooks(fwd_hooks=tw.pin(subject, N, value)):
            outputs.append(subject.model.run_with_cache(subject.tokens("Hi"))[1]["blocks.1.hook_mlp_out"][0, -1])
    torch.testing.assert_close((outputs[1] - outputs[0]).cpu(), subject.vector(N), atol=1e-5, rtol=0)


def test_a_write_follows_the_activations_dtype_and_device(llama):
    for hooks, width in ((tw.inject(llama.subject, N, 0.3), 32), (tw.pin(llama.subject, N, 2), 48)):
        edited = hooks[0][1](torch.zeros(1, 2, width, dtype=torch.bfloat16, device="meta"), hook=None)
        assert (edited.dtype, edited.device.type) == (torch.bfloat16, "meta")


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_weight_processing_changes_neither_budgets_nor_replies(family):
    raw, processed = (tiny.bridge(tiny.plain(family)) for _ in range(2))
    processed.enable_compatibility_mode(disable_warnings=True)
    raw, processed = (tw.calibrate(model, PROMPTS) for model in (raw, processed))
    assert processed.budget(N) == pytest.approx(raw.budget(N), rel=1e-3)
    assert tw.generate(processed, PROMPTS, tw.Dose(N, 0.5), 5) == tw.generate(raw, PROMPTS, tw.Dose(N, 0.5), 5)


@pytest.mark.thorough
def test_a_huge_first_token_and_padding_change_neither_the_budget_nor_delta_a(llama):
    def sink(x, hook):
        return torch.cat([x[:, :1] * 1000, x[:, 1:]], 1)

    behavior = tw.Behavior(PROMPTS, contrast=(PROMPTS[:2], PROMPTS[2:]))
    solo = tw.calibrate(llama.subject.model, PROMPTS, fast=False, memory=1e3)
    torch.testing.assert_close(
        tw.screen(solo, behavior).values, tw.screen(llama.subject, behavior).values, atol=1e-4, rtol=1e-3
    )
    with solo.model.hooks(fwd_hooks=[("blocks.3.hook_resid_post", sink)]):
        torch.testing.assert_close(tw.calibrate(solo.model, PROMPTS, cache=False).norms, llama.subject.norms)
