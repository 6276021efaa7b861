"""The engine's promises: the user's model and hooks, batches, overflow and memory."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given, strategies as st
from tiny import PROMPTS

import tl_window as tw
from tl_window.engine import Row
from tl_window.engine.precision import widened

N = tw.Neuron(1, 7)
ANYTHING = tw.Behavior(PROMPTS, lambda prompt, reply: True, horizon=5)


def everything_passes(prompt, reply):
    return True


doses = st.builds(
    tw.Dose,
    st.builds(tw.Neuron, st.integers(0, 3), st.integers(0, 1)),
    st.sampled_from([-0.8, 0.02, 0.8]),
    st.sampled_from(["inject", "neuron", "pin"]),
    st.sampled_from([None, 0, 2]),
    st.sampled_from([None, 2, 4]),
)


@pytest.mark.thorough
@given(
    st.lists(st.tuples(st.text("ab", min_size=1, max_size=9), st.lists(doses, max_size=2)), min_size=1, max_size=9),
    st.integers(1, 9),
)
def test_any_split_of_rows_into_batches_gives_the_replies_of_solo_runs(llama, cases, size):
    subject, engine = llama.subject, copy.copy(llama.subject.engine)
    rows = [Row(subject.encode([prompt])[0], subject.edits(own)) for prompt, own in cases]
    engine.batch_rows = size
    assert [r.tokens for r in engine.generate(rows, 5)] == [engine.generate([row], 5)[0].tokens for row in rows]


def test_long_prompts_that_span_chunks_and_lanes_match_the_reference(llama):
    prompts = [f"{i} " + "the quick brown fox " * (7 - i % 3) for i in range(8)]
    dose = [tw.Dose(N, 0.5)]
    assert tw.generate(llama.subject, prompts, dose, 3) == [
        tiny.reference_reply(llama.plain, llama.subject, p, dose, 3) for p in prompts
    ]


def test_a_forced_opening_is_continued(llama):
    dose, opening = [tw.Dose(N, 0.5, start=3)], llama.subject.engine.tokenizer.encode("ab")
    assert tw.generate(llama.subject, "Hi", dose, 7, opening="ab") == [
        tiny.reference_reply(llama.plain, llama.subject, "Hi", dose, 7, opening)
    ]


def test_the_users_hooks_act_in_every_call_and_survive_it(own):
    undosed, dosed = (tw.generate(own, PROMPTS, doses, 5) for doses in ([], tw.Dose(N, 0.9)))
    ((name, hook),) = tw.inject(own, N, 0.9)
    own.model.add_hook(name, hook)
    assert tw.generate(own, PROMPTS, [], 5) == dosed != undosed
    assert tw.generate(own, PROMPTS, tw.Dose(N, -0.9), 5) == undosed
    assert tw.calibrate(own.model, PROMPTS).norms[1] > 1.1 * own.norms[1]
    assert own.engine.describe()[0].user_hooks == 1
    own.model.reset_hooks()
    assert own.route == "fast"


def test_a_hook_that_counts_positions_from_the_start_sees_whole_unpadded_rows(own):
    def at_third_token(resid, hook):
        resid = resid.clone()
        resid[:, 2] *= -5
        return resid

    with own.model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", at_third_token)]), torch.no_grad():
        replies = tw.generate(own, PROMPTS, [], 3)
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            ids = start = own.tokens([prompt])
            for _ in range(3):
                ids = torch.cat([ids, own.model(ids)[:, -1:].argmax(-1)], 1)
            assert own.model.tokenizer.decode(ids[0, start.shape[1] :].tolist()).startswith(reply)
    assert replies != tw.generate(own, PROMPTS, [], 3)


def test_a_hook_on_the_last_position_keeps_the_cache_and_never_meets_padding(llama):
    def at_last_token(resid, hook=None):
        return torch.cat([resid[:, :-1], resid[:, -1:] + 3], 1)

    subject, behavior = llama.subject, tw.Behavior(PROMPTS, margin=tw.Margin("y", "n"))
    with subject.model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", at_last_token)]):
        replies, margin = tw.generate(subject, PROMPTS, [], 4), tw.attribute(subject, behavior, N).meta["margin"]
        alone = [tw.attribute(subject, behavior.but(prompts=[prompt]), N).meta["margin"] for prompt in PROMPTS]
    assert margin == pytest.approx(sum(alone) / len(alone), abs=1e-4)
    with tiny.blocks(llama.plain)[1].register_forward_hook(lambda _, __, resid: at_last_token(resid)):
        for prompt, reply in zip(PROMPTS, replies, strict=True):
            made = llama.plain.generate(subject.tokens([prompt]).cpu(), max_new_tokens=4, do_sample=False)
            assert subject.model.tokenizer.decode(made[0, -4:]) == reply


def test_the_model_prefers_its_own_reply_under_a_hook_on_the_last_position(own):
    def at_last_token(resid, hook):
        return torch.cat([resid[:, :-1], resid[:, -1:] + 3], 1)

    with own.model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", at_last_token)]):
        rows = [Row(ids) for ids in own.encode(PROMPTS)]
        replies = own.engine.generate(rows, 6)
        forced = [
            [Row(row.prompt, opening=reply.tokens, reads=tuple(range(len(reply.tokens))))]
            for row, reply in zip(rows, replies, strict=True)
        ]
        (choices,) = own.engine.teacher_force(forced, lambda batch: batch.run().greedy(), "")
    assert choices == [token for reply in replies for token in reply.tokens]


@pytest.mark.thorough
@pytest.mark.parametrize(
    "where", [(slice(None), slice(40, None)), 0, -1], ids=["late positions", "first row", "last row"]
)
def test_a_hook_on_late_positions_or_one_row_acts_as_on_each_prompt_alone(llama, where):
    def push(resid, hook=None):
        resid = resid.clone()
        resid[where] += 3
        return resid

    subject = llama.subject
    with subject.model.hooks(fwd_hooks=[("blocks.1.hook_resid_post", push)]):
        replies = tw.generate(subject, PROMPTS, [], 20)
    with tiny.blocks(llama.plain)[1].register_forward_hook(lambda _, __, resid: push(resid)):
        assert replies == [tiny.reference_reply(llama.plain, subject, prompt, [], 20) for prompt in PROMPTS]
    assert replies != tw.generate(subject, PROMPTS, [], 20)


@pytest.mark.thorough
@pytest.mark.parametrize("fast", [True, False])
def test_a_long_row_changes_no_other_rows_rotation(fast):
    plain = tiny.plain("longrope")
    subject, dose = tw.calibrate(tiny.bridge(plain), PROMPTS, fast=fast), [tw.Dose(N, 0.5)]
    prompts = ["x" * length for length in (2, 40, 13, 14, 16, 18, 19)]  # some replies pass the switch, at 24 tokens
    assert (subject.route == "fast") == fast
    assert tw.generate(subject, prompts, dose, 6) == [tiny.reference_reply(plain, subject, p, dose, 6) for p in prompts]

    def delta_a(with_it):
        return tw.screen(subject, tw.Behavior("a", contrast=(with_it, ["b"])), "paper").values

    mixed, apart = delta_a(prompts[:3]), sum(delta_a([prompt]) for prompt in prompts[:3]) / 3
    torch.testing.assert_close(mixed, apart, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_our_hooks_are_gone_after_an_exception(own, fault):
    def fail(resid, hook):
        raise fault

    with own.model.hooks(fwd_hooks=[("blocks.3.hook_resid_pre", fail)]), pytest.raises(fault):
        tw.generate(own, PROMPTS, tw.Dose(N, 0.5))
    assert own.engine.describe()[0].user_hooks == 0


def test_a_hook_point_that_never_fires_is_an_error(own, monkeypatch):
    monkeypatch.setattr(own.engine._adapter, "hook_name", lambda site: "blocks.1.hook_attn_in")
    own.engine._router._fast = False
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


def test_the_fast_route_holds_no_second_copy_of_the_weights(llama):
    own = {weight.untyped_storage().data_ptr() for weight in llama.subject.model.parameters()}
    bare = llama.subject.engine._router.choose().bare
    held = [m.weight for root in (bare._model, *bare._blocks) for m in root.modules() if hasattr(m, "weight")]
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
    subject, banned = llama.subject, torch.tensor(llama.subject.engine.tokenizer.encode("nb"), device=tiny.DEVICE)
    behavior = tw.Behavior(PROMPTS, margin=tw.Margin("yes", "no"))
    with subject.model.hooks(
        fwd_hooks=[("unembed.hook_out", lambda logits, hook: logits.index_fill(-1, banned, -torch.inf))]
    ):
        found = tw.attribute(subject, behavior, N)
        assert tw.coherent(subject, "Hi", "banana") in ([True], [False])
    assert found.to_frame()[["alpha", "beta"]].notna().all(axis=None) and found.meta["margin"] < 2e4


@pytest.mark.thorough
def test_memory_stays_flat_over_200_batches(own):
    def tensors():
        gc.collect()
        return sum(type(thing) is torch.Tensor for thing in gc.get_objects())

    own.engine.batch_rows, prompts = 1, ["a", "b"] * 100
    tw.generate(own, prompts[:4], tw.Dose(N, 0.5), 1)
    before = tensors()
    tw.generate(own, prompts, tw.Dose(N, 0.5), 1)
    assert tensors() <= before + 5 and all(weight.grad is None for weight in own.model.parameters())


def test_running_out_of_memory_shrinks_the_batch_for_that_call_only(own):
    expected, sizes = tw.generate(own, PROMPTS * 3, [], 1), []

    def scarce(resid, hook):
        sizes.append(len(resid))
        if len(resid) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with own.model.hooks(fwd_hooks=[("blocks.1.hook_resid_pre", scarce)]):
        most = 2
        assert tw.generate(own, PROMPTS * 3, [], 1) == expected and sizes[-1] <= 2
        most = 12
        assert tw.generate(own, PROMPTS * 3, [], 1) == expected and sizes[-1] == 12


@pytest.mark.thorough
@pytest.mark.parametrize("fast", [True, False])
def test_threads_on_one_model_each_get_their_own_text(llama, fast):
    subjects = [tw.calibrate(llama.subject.model, PROMPTS, fast=fast), llama.subject]
    doses = [[tw.Dose(tw.Neuron(i % 4, i), 0.9, ("inject", "neuron")[i % 2])] for i in range(12)]
    expected = [[tiny.reference_reply(llama.plain, llama.subject, p, own, 8) for p in PROMPTS[:2]] for own in doses]
    behavior = tw.Behavior(PROMPTS[:2], contrast=(PROMPTS[:2], PROMPTS[2:]), margin=tw.Margin("yes", "no"))
    alone = tw.attribute(subjects[0], behavior, N).to_frame()
    with ThreadPoolExecutor(6) as pool:
        slopes = pool.submit(tw.attribute, subjects[0], behavior, N)
        replies = pool.map(lambda i: tw.generate(subjects[i % 3 == 0], PROMPTS[:2], doses[i], 8), range(12))
        assert list(replies) == expected
    pd.testing.assert_frame_equal(slopes.result().to_frame(), alone)
