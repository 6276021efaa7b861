"""What a subject keeps from call to call: compact weights and undosed replies. Neither may go stale."""

import pytest
import tiny
import torch
from tiny import PROMPTS

import tl_window as tw
from tl_window.engine import Row, face, routing
from tl_window.engine.cpu import undosed
from tl_window.engine.cpu.compact import compacted, has_fbgemm

on_a_cpu = pytest.mark.skipif(tiny.DEVICE != "cpu", reason="only a CPU keeps these")
needs_fbgemm = pytest.mark.skipif(not has_fbgemm(), reason="this torch has no FBGEMM")
DOSE = [tw.Dose("L1/F7", 0.5), tw.Pin("L2/F3", 4.0)]


def stored_in_16_bits(family="llama"):
    return tiny.plain(family).bfloat16().float()


def compact_bytes(subject):
    return subject.engine._router.compact_bytes


def references(plain, subject, doses):
    return [tiny.reference_reply(plain, subject, prompt, doses, 6) for prompt in PROMPTS]


@on_a_cpu
@needs_fbgemm
@pytest.mark.parametrize("kind", ["bridge", *(["hooked"] if tiny.HAS_HOOKED else [])])
@pytest.mark.parametrize("family", ["gpt2", "qwen2", "phi3", "gemma2"])
def test_compact_weights_give_plain_transformers_replies(family, kind, tmp_path):
    plain = stored_in_16_bits(family)
    subject = tw.calibrate(tiny.bridge(plain) if kind == "bridge" else tiny.hooked(plain, tmp_path), PROMPTS)
    assert tw.generate(subject, PROMPTS, DOSE, 6) == references(plain, subject, DOSE)
    assert 0 < compact_bytes(subject) <= 2 * plain.num_parameters()


@needs_fbgemm
@pytest.mark.parametrize("weight", [torch.full((4, 4), 1 + 2**-12), torch.full((4, 4), 1e5), torch.full((4, 4), 1e-9)])
def test_a_matrix_that_fp16_would_change_gets_no_copy(weight):
    assert compacted(weight) is None and compacted(torch.ones(4, 4)) is not None


@on_a_cpu
@needs_fbgemm
def test_a_bf16_model_stays_in_bf16_under_compact_weights(monkeypatch):
    monkeypatch.setattr(routing, "fastest_kernel", lambda device, dtype: "upcast")
    subject, dtypes = tw.calibrate(tiny.bridge(tiny.plain("llama").bfloat16()), PROMPTS), set()
    with subject.model.hooks(fwd_hooks=[("blocks.3.hook_mlp_out", lambda values, hook: dtypes.add(values.dtype))]):
        tw.generate(subject, PROMPTS, DOSE, 3)  # the first call checks the hook, in fp32
        dtypes.clear()
        with_copies = tw.generate(subject, PROMPTS, DOSE, 3)
    assert dtypes == {torch.bfloat16} and compact_bytes(subject) > 0
    monkeypatch.setattr(face, "COMPACT_SHARE", 0)
    assert tw.generate(subject, PROMPTS, DOSE, 3) == with_copies and compact_bytes(subject) == 0


def test_a_tight_memory_limit_leaves_no_room_for_copies():
    assert compact_bytes(tw.calibrate(tiny.bridge(stored_in_16_bits()), PROMPTS, memory=1e5)) == 0


EDITS = {
    "swapped columns": lambda model: (w := tiny.down_projection(model, 0).weight.data).copy_(w.roll(4, 1)),
    "beyond 16 bits": lambda model: tiny.down_projection(model, 0).weight.data.mul_(-2.00137),
    "a norm": lambda model: model.model.norm.weight.data.mul_(torch.linspace(-1, 1, 32, device=model.device)),
    "the embedding": lambda model: model.get_input_embeddings().weight.data.neg_(),
    "the rotation": lambda model: model.model.rotary_emb.inv_freq.mul_(3),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_that_torch_does_not_count_reaches_the_next_call(edit):
    plain = stored_in_16_bits()
    subject = tw.calibrate(tiny.bridge(plain), PROMPTS)
    before = tw.generate(subject, PROMPTS, [], 6)
    for model in (plain, subject.model.original_model):
        edit(model)
    assert before != tw.generate(subject, PROMPTS, [], 6) == references(plain, subject, [])


@pytest.fixture
def decoded(monkeypatch):
    """The rows that reach the decode loop."""
    rows, decode = [], face.decode
    monkeypatch.setattr(face, "decode", lambda *args: rows.extend(args[3]) or decode(*args))
    return rows


@on_a_cpu
def test_a_second_sweep_of_the_same_prompts_generates_only_its_dosed_replies(own, decoded):
    behavior = tw.Behavior(PROMPTS, horizon=6)
    first, second = (tw.sweep(own, target, behavior, [0.5]) for target in ("L1/F7", "L2/F7"))
    assert [bool(row.edits) for row in decoded] == [False] * 4 + [True] * 8
    assert first.tables["baseline"].equals(second.tables["baseline"])


def test_a_kept_reply_serves_no_other_horizon_opening_or_draw(llama):
    subject = tw.calibrate(llama.subject.model, PROMPTS)
    tw.generate(subject, PROMPTS, [], 4)
    greedy = tw.generate(subject, PROMPTS, [], 6)
    assert greedy == references(llama.plain, subject, [])
    assert all(reply.startswith("ab") for reply in tw.generate(subject, PROMPTS, [], 6, opening="ab"))
    assert tw.generate(subject, PROMPTS, [], 6, temperature=2) != greedy


@on_a_cpu
def test_only_the_latest_replies_are_kept(own, decoded, monkeypatch):
    monkeypatch.setattr(undosed, "MOST_TOKENS", 4)
    first, second, third = ([Row(ids)] for ids in own.encode(PROMPTS[:3]))
    for rows in (first, second, third, second, first):
        own.engine.generate(rows, 1)
    assert decoded == first + second + third + first
