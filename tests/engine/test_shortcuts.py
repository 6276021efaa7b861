"""Each of the engine's shortcuts gives what the long way gives."""

import pytest
import tiny
import torch
from hypothesis import given, strategies as st
from tiny import PROMPTS

import tl_window as tw
from tl_window.engine import Row, routing
from tl_window.engine.cpu import head, kernels
from tl_window.engine.cpu.equal_rows import EqualRowsOnce
from tl_window.engine.cpu.head import Head
from tl_window.engine.cpu.linear import SharedLinear
from tl_window.engine.packed.bare_bridge import _is_llamas_mlp
from tl_window.engine.readout import NOT_FINITE, Readout

needs_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture
def shortlisting(monkeypatch):
    """Shortlists and small slabs, whatever this machine is fast at."""
    monkeypatch.setattr(head, "bfloat16_is_faster", lambda: True)
    monkeypatch.setattr(head, "SLAB", 1)


def readout(states, weight, bias=None):
    return Readout(states, torch.arange(len(states)), lambda x: x, {}, Head(SharedLinear(weight, bias, "torch")))


@pytest.mark.parametrize("seed", range(6))
def test_a_shortlist_keeps_the_best_of_tokens_that_bfloat16_cannot_tell_apart(shortlisting, seed):
    torch.manual_seed(seed)
    weight = torch.randn(9000, 24)
    weight[-40:] = 2 * weight[:4].repeat(10, 1) + 2e-3 * torch.randn(40, 24)
    weight = weight.bfloat16().float() if seed % 2 else weight
    states = (weight[:4].repeat(25, 1) + 0.2 * torch.randn(100, 24)) * 10 ** (seed - 2)
    exact, wanted = states.double() @ weight.double().T, torch.randint(9000, (100,))
    assert ((states.bfloat16() @ weight.bfloat16().T).argmax(-1) != exact.argmax(-1)).sum() > 20

    found = readout(states, weight)
    assert sum(len(slab.tokens) for slab in found.head.slabs(states, wanted)) < 900
    chosen = exact[range(100), found.greedy()]
    torch.testing.assert_close(chosen, exact.amax(-1), rtol=3e-7, atol=0)
    regret = (exact.amax(-1) - exact[range(100), wanted]).clamp(max=1e4)
    torch.testing.assert_close(found.regret(wanted.tolist()), regret.float(), rtol=1e-5, atol=1e-6 * float(exact.max()))


@pytest.mark.parametrize("biased", [False, True])
def test_slabs_and_chunks_add_up_to_the_whole_logits(shortlisting, biased):
    torch.manual_seed(0)
    states, weight, wanted = torch.randn(1100, 8), torch.randn(3000, 8), torch.randint(3000, (1100,))
    bias = 5 * torch.randn(3000) * biased
    logits, found = states @ weight.T + bias, readout(states, weight, bias)
    assert found.greedy() == logits.argmax(-1).tolist()
    torch.testing.assert_close(found.logits(), logits)
    torch.testing.assert_close(found.log_probs(wanted.tolist()), logits.log_softmax(-1)[range(1100), wanted])
    torch.testing.assert_close(found.regret(wanted.tolist()), logits.amax(-1) - logits[range(1100), wanted])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_one_overflowed_state_spoils_no_other(shortlisting, bad):
    torch.manual_seed(0)
    states, weight = torch.randn(80, 8), torch.randn(3000, 8)
    expected = (states @ weight.T).argmax(-1).tolist()
    states[7, 0], expected[7] = bad, NOT_FINITE
    assert readout(states, weight).greedy() == expected


@pytest.mark.parametrize("kernel", ["turned", "upcast", pytest.param("onednn", marks=needs_onednn)])
@given(st.integers(1, 140), st.sampled_from(["plain", "turned", "strided", "last"]), st.integers(0, 2), st.booleans())
def test_each_kernel_gives_torchs_product_in_every_layout(kernel, tokens, layout, stored, biased):
    torch.manual_seed(tokens)
    block, table = torch.randn(tokens, 2, 20), torch.randn(20, 24)
    plain = block[:, 0].contiguous()
    x = {"plain": plain, "turned": plain.T.contiguous().T, "strided": block[:, 0], "last": block[:, -1:]}[layout]
    weight, bias = [table.T.contiguous(), table.T, table.T[:8]][stored], torch.randn(24)
    operands = x, weight, bias[: len(weight)] if biased else None
    torch.testing.assert_close(kernels.KERNELS[kernel](*operands), torch.nn.functional.linear(*operands))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_upcast_product_is_the_exact_one_rounded_once(dtype, monkeypatch):
    monkeypatch.setattr(kernels, "UPCAST_AT_ONCE", 7 * 64)
    torch.manual_seed(0)
    x, weight, bias = (torch.randint(-40, 40, shape).to(dtype) for shape in [(3, 5, 64), (30, 64), (30,)])
    exact = x.double() @ weight.double().T + bias.double()
    assert torch.equal(kernels.KERNELS["upcast"](x, weight, bias), exact.to(dtype))


@needs_onednn
def test_onednn_never_gets_a_strided_second_operand(monkeypatch):
    operator, seconds = torch.ops.mkldnn._linear_pointwise, []
    product = operator.default
    monkeypatch.setattr(operator, "default", lambda *args: seconds.append(args[1]) or product(*args))
    for x in (torch.ones(4, 3, 20)[:, -1:], torch.ones(100, 20)):
        for weight in (torch.ones(8, 20), torch.ones(20, 24).T[:8]):
            kernels.KERNELS["onednn"](x, weight)
    assert len(seconds) == 2 and all(second.is_contiguous() for second in seconds)


@pytest.mark.thorough
@pytest.mark.parametrize("kernel", ["torch", "turned", pytest.param("onednn", marks=needs_onednn)])
def test_a_wide_batch_under_a_pin_matches_the_reference_with_any_kernel(llama, shortlisting, monkeypatch, kernel):
    monkeypatch.setattr(routing, "fastest_kernel", lambda device, dtype: kernel)
    subject, prompts = tw.calibrate(llama.subject.model, PROMPTS), [f"{i * 7919}?" for i in range(70)]
    doses = [tw.Pin(tw.Neuron(1, 7), 9.0), tw.Dose(tw.Neuron(2, 3), -0.5)]
    assert subject.route == "fast"
    assert tw.generate(subject, prompts, doses, 3) == [
        tiny.reference_reply(llama.plain, subject, prompt, doses, 3) for prompt in prompts
    ]


def test_attention_in_place_builds_valid_sparse_tensors(case):
    dose = [tw.Dose("L1/F7", 0.5)]
    with torch.sparse.check_sparse_tensor_invariants():
        replies = tw.generate(case.subject, PROMPTS, dose, 3)
    assert replies[0] == tiny.reference_reply(case.plain, case.subject, PROMPTS[0], dose, 3)


def test_a_sweep_is_the_same_under_inference_mode(llama):
    behavior = tw.Behavior(PROMPTS, horizon=4)
    with torch.inference_mode():
        inside = tw.sweep(llama.subject, "L1/F7", behavior, [0.5]).to_frame()
    assert inside.equals(tw.sweep(llama.subject, "L1/F7", behavior, [0.5]).to_frame())


def test_an_mlp_that_only_resembles_llamas_keeps_its_own_code(llama):
    mlp = tiny.blocks(llama.plain)[0].mlp

    class Clamped(type(mlp)):
        def forward(self, x):
            return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=50)) * self.up_proj(x))

    assert _is_llamas_mlp(mlp) and not _is_llamas_mlp(Clamped(llama.plain.config))


def test_a_pass_that_joins_above_the_dose_gives_the_undosed_models_logits(case):
    subject, engine = case.subject, case.subject.engine
    doses = [[], [tw.Dose("L0/F1", 0.01)], [tw.Dose("L3/F1", 0.9)], [tw.Dose("L2/F1", 0.9, "pin", start=2)]]
    doses += [[tw.Dose("L2/F2", 0.01), tw.Dose("L1/F2", -0.9)], [tw.Dose("L0/F1", 0.9, "neuron")]]
    dosed = [Row(ids, subject.edits(own)) for ids in subject.encode(PROMPTS[:3]) for own in doses]
    rows = [
        Row(row.prompt, opening=tuple(made.tokens), reads=tuple(range(len(made.tokens))), undosed=made.undosed)
        for row, made in zip(dosed, engine.generate(dosed, 7, keep_undosed=True), strict=True)
        if made.tokens
    ]
    assert {row.entry_block for row in rows} == ({0, 1, 2, 4} if subject.route == "fast" else {0})
    # Text need not be tokenised as it was generated, and then nothing is known of it.
    rows.append(Row(rows[0].prompt, opening=(9, 8, 7), reads=(0, 1, 2), undosed=rows[0].undosed))
    with torch.no_grad():
        expected = [case.plain(torch.tensor([row.tokens])).logits[0, row.positions] for row in rows]
    (found,) = engine.teacher_force([rows], lambda batch: batch.run().logits().cpu(), "")
    torch.testing.assert_close(found.log_softmax(-1), torch.cat(expected).log_softmax(-1), atol=2e-3, rtol=1e-3)


def test_nothing_is_kept_for_the_gate_when_memory_is_short(llama):
    subject = tw.calibrate(llama.subject.model, PROMPTS, memory=1e3)
    (made,) = subject.engine.generate([Row(subject.encode(["Hi"])[0])], 8, keep_undosed=True)
    assert made.undosed is None and len(made.tokens) == 8


def test_a_cache_slot_that_no_token_has_filled_is_never_read(llama):
    dose = tw.Dose("L1/F7", 0.5)
    expected = tw.generate(llama.subject, PROMPTS, dose, 6)
    torch.use_deterministic_algorithms(True)  # empty tensors are then full of NaN
    try:
        assert tw.generate(llama.subject, PROMPTS, dose, 6) == expected
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_hook_on_the_logits_sees_every_position(llama):
    shapes, subject = [], llama.subject
    with subject.model.hooks(fwd_hooks=[("unembed.hook_out", lambda logits, hook: shapes.append(logits.shape[1]))]):
        tw.generate(subject, "Hi", [], 2)
    assert shapes[-2:] == [subject.tokens("Hi").shape[1], 1]


def test_rows_with_one_text_are_multiplied_once_until_their_values_part():
    torch.manual_seed(0)
    tokens = torch.tensor([[1, 2], [3, 4]]).repeat(5, 1)
    x, weight, bias, multiplied = torch.randn(5, 8)[tokens], torch.randn(6, 8), torch.randn(6), []
    x[4, 1, 7] += 1

    def product(x, weight, bias):
        multiplied.append(len(x))
        return torch.nn.functional.linear(x, weight, bias)

    once = EqualRowsOnce(product, tokens)
    for values in (x, torch.randn_like(x), x):
        torch.testing.assert_close(once(values, weight, bias), values @ weight.T + bias)
    assert multiplied == [3, 10, 10]
