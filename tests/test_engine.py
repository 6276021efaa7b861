"""The engine's promises: the user's model and hooks, batches, end tokens, overflow and memory."""

import copy
import gc

import pytest
import tiny
import torch
import transformers as hf
from hypothesis import given, strategies as st
from tiny import PROMPTS

import tl_window as tw
from tl_window.engine.precision import widened
from tl_window.engine.rows import Row

N = tw.Neuron(1, 7)
ANYTHING = tw.Behavior(PROMPTS, lambda prompt, reply: True, horizon=5)


def everything_passes(prompt, reply):
    return True


@pytest.fixture(params=["bridge", *["hooked"] * tiny.HAS_HOOKED])
def own(request, tmp_path):
    """A subject that a test may abuse."""
    plain = tiny.plain("llama")
    return tw.calibrate(tiny.bridge(plain) if request.param == "bridge" else tiny.hooked(plain, tmp_path), PROMPTS)


doses = st.builds(
    tw.Dose,
    st.builds(tw.Neuron, st.integers(0, 3), st.integers(0, 1)),
    st.sampled_from([-0.8, 0.02, 0.8]),
    st.sampled_from(["inject", "neuron", "pin"]),
    st.sampled_from([None, 0, 2]),
    st.sampled_from([None, 2, 4]),
)


@given(
    st.lists(st.tuples(st.text("ab", min_size=1, max_size=9), st.lists(doses, max_size=2)), min_size=1, max_size=9),
    st.integers(1, 9),
)
def test_any_split_of_rows_into_batches_gives_the_replies_of_solo_runs(llama, cases, size):
    subject, engine = llama.subject, copy.copy(llama.subject.engine)
    rows = [Row(subject.encode([prompt])[0], subject.writes(own)) for prompt, own in cases]
    engine.batch_rows = size
    assert [r.tokens for r in engine.rollout(rows, 5)] == [engine.rollout([row], 5)[0].tokens for row in rows]


def test_long_prompts_that_span_chunks_and_lanes_match_the_reference(llama):
    prompts = [f"{i} " + "the quick brown fox " * (7 - i % 3) for i in range(8)]
    dose = [tw.Dose(N, 0.5)]
    assert tw.generate(llama.subject, prompts, dose, 3) == [
        tiny.reference_reply(llama.plain, llama.subject, p, dose, 3) for p in prompts
    ]


def test_a_forced_opening_is_continued(llama):
    dose, opening = [tw.Dose(N, 0.5, start=3)], llama.subject.engine.codec.encode("ab")
    assert tw.generate(llama.subject, "Hi", dose, 7, opening="ab") == [
        tiny.reference_reply(llama.plain, llama.subject, "Hi", dose, 7, opening)
    ]


def test_hooks_work_in_generate_and_run_with_hooks(own):
    ids, model = own.tokens("Hi"), own.model
    for hooks, dose in ((tw.inject(own, N, 0.8), tw.Dose(N, 0.8)), (tw.pin(own, N, 30), tw.Pin(N, 30))):
        with model.hooks(fwd_hooks=hooks):
            made = model.generate(ids, max_new_tokens=4, do_sample=False, stop_at_eos=False, verbose=False)[
                0, ids.shape[1] :
            ]
        assert tw.generate(own, "Hi", dose, 4) == [own.engine.codec.decode(made.tolist())]
        assert model.run_with_hooks(ids, fwd_hooks=hooks)[0, -1].argmax() == made[0]


def test_the_users_hooks_act_in_every_call_and_survive_it(own):
    undosed, dosed = (tw.generate(own, PROMPTS, doses, 5) for doses in ([], tw.Dose(N, 0.9)))
    ((name, hook),) = tw.inject(own, N, 0.9)
    own.model.add_hook(name, hook)
    assert tw.generate(own, PROMPTS, [], 5) == dosed != undosed
    assert tw.generate(own, PROMPTS, tw.Dose(N, -0.9), 5) == undosed
    assert tw.calibrate(own.model, PROMPTS).norms[1] > 1.1 * own.norms[1]
    assert own.engine.lens.user_hooks() == 1
    own.model.reset_hooks()
    assert own.route == "fast"


def test_without_a_cache_a_hook_can_index_positions(own):
    def at_third_token(resid, hook):
        resid = resid.clone()
        resid[:, 2] *= -5
        return resid

    subject = tw.calibrate(own.model, PROMPTS, cache=False)
    with own.model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", at_third_token)]), torch.no_grad():
        replies = tw.generate(subject, PROMPTS, [], 3)
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            ids = start = subject.tokens([prompt])
            for _ in range(3):
                ids = torch.cat([ids, own.model(ids)[:, -1:].argmax(-1)], 1)
            assert subject.engine.codec.decode(ids[0, start.shape[1] :].tolist()).startswith(reply)
    assert replies != tw.generate(subject, PROMPTS, [], 3)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_our_hooks_are_gone_after_an_exception(own, fault):
    def fail(resid, hook):
        raise fault

    with own.model.hooks(fwd_hooks=[("blocks.3.hook_resid_pre", fail)]), pytest.raises(fault):
        tw.generate(own, PROMPTS, tw.Dose(N, 0.5))
    assert own.engine.lens.user_hooks() == 0


def test_a_hook_point_that_never_fires_is_an_error(own, monkeypatch):
    monkeypatch.setattr(own.engine.lens, "hook_name", lambda site: "blocks.1.hook_attn_in")
    own.engine.router._fast = False
    with pytest.raises(RuntimeError, match="fired 0 times"):
        tw.generate(own, "Hi", tw.Dose(N, 0.5), 2)


def test_the_model_is_left_as_it_was_found_and_dropout_does_not_act():
    model = tiny.bridge(tiny.plain("gpt2")).train()
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    subject = tw.calibrate(model, PROMPTS, fast=False)
    assert tw.generate(subject, PROMPTS, [], 6) == tw.generate(tw.calibrate(model, PROMPTS), PROMPTS, [], 6)
    assert model.training and all(module.training for module in model.blocks.modules())
    assert all(torch.equal(weight, before[name]) for name, weight in model.state_dict().items())


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_weights_edited_after_calibration_take_effect(family):
    subject = tw.calibrate(tiny.bridge(tiny.plain(family)), PROMPTS)
    before = tw.generate(subject, PROMPTS, [], 6)
    subject.model.blocks[0].attn.v.weight.data.mul_(-3)
    after = tw.generate(subject, PROMPTS, [], 6)
    assert before != after == tw.generate(tw.calibrate(subject.model, PROMPTS, fast=False), PROMPTS, [], 6)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_weight_processing_changes_neither_budgets_nor_replies(family):
    raw, processed = (tiny.bridge(tiny.plain(family)) for _ in range(2))
    processed.enable_compatibility_mode(disable_warnings=True)
    raw, processed = (tw.calibrate(model, PROMPTS) for model in (raw, processed))
    assert processed.budget(N) == pytest.approx(raw.budget(N), rel=1e-3)
    assert tw.generate(processed, PROMPTS, tw.Dose(N, 0.5), 5) == tw.generate(raw, PROMPTS, tw.Dose(N, 0.5), 5)


def test_the_fast_route_holds_no_second_copy_of_the_weights(llama):
    own = {weight.untyped_storage().data_ptr() for weight in llama.subject.model.parameters()}
    twin = llama.subject.engine.router._twin
    held = [m.weight for root in (twin._model, *twin._blocks) for m in root.modules() if hasattr(m, "weight")]
    assert len(held) > 30 and all(weight.untyped_storage().data_ptr() in own for weight in held)


def test_autograd_keeps_no_upcast_weights():
    weights, x = [torch.randn(37, 37).bfloat16() for _ in range(5)], torch.randn(1, 37, requires_grad=True)
    with widened(torch.bfloat16):
        y = x
        for weight in weights:
            y = torch.nn.functional.linear(y, weight).tanh()
        (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        gc.collect()
        assert not [
            t for t in gc.get_objects() if type(t) is torch.Tensor and t.shape == (37, 37) and t.dtype == torch.float32
        ]
        assert torch.autograd.grad(slope.sum(), x)[0].abs().sum() > 0


@pytest.mark.parametrize("bos", [True, False])
def test_token_ids_are_the_chat_templates(bos):
    words = tiny.tokenizer(bos=bos)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}]
    expected = [words.apply_chat_template(m, add_generation_prompt=True)["input_ids"] for m in (messages[1:], messages)]
    subject = tw.calibrate(tiny.bridge(tiny.plain("llama"), words), PROMPTS)
    assert [subject.tokens([prompt])[0].tolist() for prompt in ("Hi", messages)] == expected
    assert expected[0].count(0) == bos


def test_plain_text_is_tokenised_as_the_model_would(own):
    assert torch.equal(tw.calibrate(own.model, PROMPTS, chat=False).tokens("Hi"), own.model.to_tokens("Hi"))


def test_each_row_stops_at_its_own_end_token():
    plain = tiny.planted_plain()
    plain.generation_config.eos_token_id = tiny.tokenizer().convert_tokens_to_ids(["e", "k"])
    subject = tw.calibrate(tiny.bridge(plain, tiny.tokenizer(None)))
    assert tw.generate(subject, ["a", "f", "j", "r"], [], 5) == ["bcd", "ghij", "", "stuvw"]


@pytest.mark.parametrize("family", ["square", "square_conv"])
def test_raising_a_neuron_by_one_moves_the_mlp_output_by_v(family):
    subject = tw.calibrate(tiny.bridge(tiny.plain(family)), PROMPTS)
    outputs = []
    for value in (2, 3):
        with subject.model.hooks(fwd_hooks=tw.pin(subject, N, value)):
            outputs.append(subject.model.run_with_cache(subject.tokens("Hi"))[1]["blocks.1.hook_mlp_out"][0, -1])
    torch.testing.assert_close(outputs[1] - outputs[0], subject.vector(N), atol=1e-5, rtol=0)


def test_a_write_follows_the_activations_dtype_and_device(llama):
    for hooks, width in ((tw.inject(llama.subject, N, 0.3), 32), (tw.pin(llama.subject, N, 2), 48)):
        edited = hooks[0][1](torch.zeros(1, 2, width, dtype=torch.bfloat16, device="meta"), hook=None)
        assert (edited.dtype, edited.device.type) == (torch.bfloat16, "meta")


def test_in_fp16_a_huge_norm_gives_a_finite_budget_and_overflow_is_not_collapse():
    plain = tiny.plain("llama")
    with torch.no_grad():
        plain.model.embed_tokens.weight *= 11_000
    subject = tw.calibrate(tiny.bridge(plain.half()), PROMPTS)
    assert subject.norms[1] > 10_000 and subject.budget(N) < float("inf")
    swept = tw.sweep(subject, N, ANYTHING.but(detect=lambda prompt, reply: False), [0.1, 100], gate=everything_passes)
    table = swept.to_frame().set_index("g")
    assert table.loc[100].coherent.isna().all() and table.loc[100].hit.isna().all() and table.loc[0.1].coherent.all()
    assert tw.windows(swept).to_frame().verdict.tolist() == ["non-finite"]


def test_logits_with_minus_infinity_give_finite_measures(llama):
    subject, banned = llama.subject, torch.tensor(llama.subject.engine.codec.encode("nb"))
    behavior = tw.Behavior(PROMPTS, margin=tw.Margin("yes", "no"))
    with subject.model.hooks(
        fwd_hooks=[("unembed.hook_out", lambda logits, hook: logits.index_fill(-1, banned, -torch.inf))]
    ):
        found = tw.attribute(subject, behavior, N)
        assert tw.coherent(subject, "Hi", "banana") in ([True], [False])
    assert found.to_frame()[["alpha", "beta"]].notna().all(axis=None) and found.meta["margin"] < 2e4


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


def test_memory_stays_flat_over_200_batches(own):
    def tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    own.engine.batch_rows, prompts = 1, ["a", "b"] * 100
    tw.generate(own, prompts[:4], tw.Dose(N, 0.5), 1)
    before = tensors()
    tw.generate(own, prompts, tw.Dose(N, 0.5), 1)
    assert tensors() <= before + 5 and all(weight.grad is None for weight in own.model.parameters())


def test_running_out_of_memory_shrinks_the_batch_and_goes_on(own, monkeypatch):
    expected, open_batch = tw.generate(own, PROMPTS * 3, [], 4), own.engine.router.open

    def scarce(rows, steps):
        if len(rows) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return open_batch(rows, steps)

    monkeypatch.setattr(own.engine.router, "open", scarce)
    assert tw.generate(own, PROMPTS * 3, [], 4) == expected


def test_a_multimodal_checkpoint_loads_as_text_and_installs_nothing(tmp_path, monkeypatch):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "image_size": 16,
        "patch_size": 8,
    }
    config = hf.Gemma3Config(
        text_config=tiny.CONFIGS["gemma3"]().to_dict(), vision_config=vision, mm_tokens_per_image=4
    )
    whole = hf.Gemma3ForConditionalGeneration(config).eval()
    whole.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    monkeypatch.setattr("subprocess.check_call", lambda *args, **kwargs: pytest.fail("something was installed"))
    subject = tw.calibrate(tw.load(tmp_path, "cpu"), PROMPTS)
    ids = subject.tokens("Hi")
    torch.testing.assert_close(subject.model(ids), whole(ids).logits, atol=1e-4, rtol=1e-4)
    assert subject.route == "fast"
