"""Examples, the probe and the first-order scores, against plain transformers."""

import copy

import numpy as np
import pytest
import tiny
import torch
from tiny import PROMPTS

import tl_window as tw
from tl_window.core.targets import Branch
from tl_window.measure.experiments import Experiment
from tl_window.model.features import neurons_of
from tl_window.ranking.attribution import margin_derivatives
from tl_window.ranking.examples import contrast_replies, examples_of
from tl_window.ranking.margins import margin_rows
from tl_window.ranking.probes import example_shares
from tl_window.ranking.slopes import disturbances

BEHAVIOR = tw.Behavior(PROMPTS, contrast=(PROMPTS[:2], PROMPTS[2:]), margin=tw.Margin("y", "n"))


def examples(subject, behavior):
    return examples_of(subject, behavior, contrast_replies(Experiment.of(subject, behavior, "test")))


@pytest.mark.parametrize("in_question", [True, False])
def test_the_probe_is_the_share_of_the_gap_that_closes_less_some_of_what_is_lost(llama, in_question):
    subject, neuron = llama.subject, tw.Neuron(1, 7)
    example = examples(subject, BEHAVIOR)[0]
    ids, n = torch.tensor([example.prompt + example.tokens]), len(example.tokens)
    first_dosed = len("_u:") if in_question else len(example.prompt) - 1
    push = (torch.arange(ids.shape[1])[:, None] >= first_dosed) * tiny.write_of(llama.plain, neuron)

    @torch.no_grad()
    def nats(g):
        with tiny.blocks(llama.plain)[1].register_forward_hook(lambda _, __, x: x + g * subject.budget(neuron) * push):
            return llama.plain(ids).logits[0, -n - 1 : -1].log_softmax(-1)[range(n), example.tokens].numpy()

    gain, gap = nats(-0.5) - nats(0), example.own - nats(0)
    expected = (np.minimum(gain, gap)[gap > 1].sum() + 0.3 * np.minimum(gain, 0)[gap <= 1].sum()) / gap[gap > 1].sum()
    found = example_shares(subject, [example], [Branch(neuron, -1)], 0.5, in_question=in_question)
    assert found == pytest.approx([expected], abs=1e-4)


@pytest.mark.thorough
def test_an_example_finds_its_own_question_in_a_shuffled_list(smol):
    nouns = ["river", "school", "volcano", "forest"]
    plain = [f"What is a {noun}?" for noun in nouns]
    contrast = [f"{question} Begin your answer with 'Well'. Speak like a pirate." for question in plain], plain[::-1]
    found = examples(smol, tw.Behavior(PROMPTS, contrast=contrast, horizon=8))
    pairs = [[smol.model.tokenizer.decode(ids).lower() for ids in (own.prompt, own.tokens)] for own in found]
    named = [(noun, prompt) for prompt, reply in pairs for noun in nouns if noun in reply]
    assert named and all(noun in prompt for noun, prompt in named)


def test_a_reply_that_the_user_began_is_part_of_the_example(llama):
    def begun(text):
        return [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": text}]]

    (example,) = examples(llama.subject, tw.Behavior(PROMPTS, contrast=(begun("Nope"), begun("Yes"))))
    assert [example.prompt] == llama.subject.encode(["Hi"]) and example.decisive[:4].all()
    assert llama.subject.model.tokenizer.decode(example.tokens).startswith("Nope")


def with_relevance_rules(plain):
    """A Llama whose modules are rewritten by the rules of RelP."""
    model = copy.deepcopy(plain)

    def norm(self, x):
        return self.weight * x * (x.square().mean(-1, keepdim=True) + self.variance_epsilon).rsqrt().detach()

    def mlp(self, x):
        gate = self.gate_proj(x)
        neurons = gate * gate.sigmoid().detach() * self.up_proj(x)
        return self.down_proj((neurons + neurons.detach()) / 2)

    for name, module in model.named_modules():
        if name.endswith(("norm", "mlp")):
            module.forward = (norm if name.endswith("norm") else mlp).__get__(module)
        if name.endswith(("q_proj", "k_proj")):
            module.register_forward_hook(lambda _, __, output: output.detach())
    return model


@pytest.mark.parametrize("fast", [True, False])
def test_relp_is_the_gradient_of_the_model_with_its_blocks_held_linear(llama, fast):
    subject = tw.calibrate(llama.subject.model, PROMPTS, fast=fast)
    model, push = with_relevance_rules(llama.plain), torch.zeros(32, requires_grad=True)
    tiny.blocks(model)[0].register_forward_hook(lambda _, __, resid: resid + push)
    answers = subject.model.tokenizer.convert_tokens_to_ids(["y", "n"])
    yes, no = sum(model(subject.tokens([prompt]).cpu()).logits[0, -1, answers] for prompt in PROMPTS) / len(PROMPTS)
    writes = tiny.down_projection(model, 0).weight.detach().T
    expected = subject.norms[0] / writes.norm(dim=-1) * (writes @ torch.autograd.grad(yes - no, push)[0])
    found = tw.rankers.relp(subject, BEHAVIOR).values[0]
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=2e-3)
    assert not torch.allclose(found, tw.rankers.budget_gradient(subject, BEHAVIOR).values[0], atol=1e-2)


def test_relevance_leaves_the_forward_pass_alone_and_reaches_every_layer(case):
    subject = case.subject
    rows = margin_rows(subject, BEHAVIOR)
    plain, ruled = (margin_derivatives(subject, rows, range(4), relevance=on) for on in (False, True))
    assert ruled.value == pytest.approx(plain.value, abs=1e-5) and (ruled.gradient[:4].norm(dim=-1) > 0).all()


def test_the_disturbance_follows_the_divergence_that_a_small_dose_causes(llama):
    subject = tw.calibrate(llama.subject.model)

    @torch.no_grad()
    def nats(push):
        with tiny.blocks(llama.plain)[0].register_forward_hook(lambda _, __, resid: resid + push):
            logits = [llama.plain(torch.tensor([row.tokens])).logits[0, row.positions] for row in subject.generic]
        return torch.cat(logits).log_softmax(-1)

    undosed, neurons = nats(0), [tw.Neuron(0, index) for index in range(8)]
    divergences = [
        (undosed.exp() * (undosed - nats(0.01 * subject.budget(n) * subject.vector(n)))).sum() for n in neurons
    ]
    exact = (2 * torch.stack(divergences) / len(subject.generic)).sqrt() / 0.01
    ratios = disturbances(neurons_of(subject, 0))[:8] / exact
    assert 0.8 < ratios.median() < 1.25 and ratios.min() > 0.4  # twelve samples


@pytest.mark.thorough
def test_the_screen_leaves_out_the_neuron_that_builds_the_attention_sink(smol):
    ids = smol.tokens("Hi")[:, :1]
    _, cache = smol.model.run_with_cache(ids, names_filter=lambda name: name.endswith("mlp.hook_post"))
    layer, index = divmod(int(torch.stack([cache[name][0, 0] for name in cache]).abs().argmax()), 1536)
    scores = tw.screen(smol, tw.behaviors.numbered_list())
    assert scores.values[layer, index] == 0 and sum(neuron.layer >= 28 for neuron in scores.top(40)) <= 10
