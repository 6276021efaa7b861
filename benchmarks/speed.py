"""tl_window against what a user can write today, both sides in one run.

Usage: python benchmarks/speed.py [sweep] [sampling] [search] [others] [attribution] [screen] [hooked]
`others` needs nnsight, and `hooked` needs TransformerLens 3.9. Run nothing else meanwhile.
"""

import sys
from contextlib import ExitStack
from functools import cache, partial
from unittest.mock import patch

import torch
from common import (
    MEDIUM,
    SMALL,
    hooked_transformer,
    lens_sweep,
    machine,
    nnsight_sweep,
    ours,
    peer_sweep,
    plain_model,
    timed,
    versus,
)
from peer import blocks_of

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS
from tl_window.engine.cpu.head import Head
from tl_window.engine.cpu.linear import SharedLinear
from tl_window.model.features import neurons_of
from tl_window.ranking.contrasts import activation_gaps, contrast_rows

DOSES = tw.ladder(0.075, 0.9)  # 25 of them


@cache
def small():
    subject = tw.calibrate(tw.load(SMALL))
    return subject, plain_model(subject)


@cache
def best_size():
    """The peer's fastest batch size, among those that divide a sweep evenly."""
    subject, model = small()
    work = [tw.Neuron(15, 100)], DOSES, QUESTIONS, 32
    cost = {size: timed(peer_sweep, model, subject, *work, size)[0] for size in (75, 100, 150, 300)}
    print("peer, seconds by batch size:", {size: round(seconds, 1) for size, seconds in cost.items()})
    return min(cost, key=cost.get)


def product_seconds(subject, *work):
    """The time that a sweep spends inside matrix products: what it would take if all else were free."""
    spent = []

    def clocked(method):
        def call(*args):
            seconds, result = timed(method, *args)
            spent.append(seconds)
            return result

        return call

    with ExitStack() as stack:
        for owner, name in ((SharedLinear, "forward"), (SharedLinear, "columns"), (Head, "_contenders")):
            stack.enter_context(patch.object(owner, name, clocked(getattr(owner, name))))
        return timed(ours, subject, *work)[0], sum(spent)


def sweep():
    subject, model = small()
    work = DOSES, QUESTIONS, 32
    times = [
        versus(
            f"layer {n}, peer at its best size",
            subject,
            partial(peer_sweep, model),
            [tw.Neuron(n, 100)],
            *work,
            size=best_size(),
        )
        for n in (5, 15, 25)
    ]
    print(f"over the three layers: {sum(t for _, t in times) / sum(t for t, _ in times):.2f}x")
    total, products = product_seconds(subject, [tw.Neuron(15, 100)], *work)
    print(f"layer 15: {products:.1f} of {total:.1f} s in matrix products ({products / total:.0%} of that limit)")


def sampling():
    """8 draws for each of 12 prompts, at temperature 1. The peer is given its best of three batch sizes."""
    subject, model = small()
    neuron, behavior = tw.Neuron(15, 100), tw.Behavior(QUESTIONS)
    options = {"temperature": 1, "samples": 8}
    cost = {n: timed(peer_sweep, model, subject, [neuron], [0.3], QUESTIONS, 32, n, 8)[0] for n in (4, 6, 12)}
    size = min(cost, key=cost.get)
    mine = timed(tw.generate, subject, QUESTIONS, tw.Dose(neuron, 0.3), **options)[0]
    print(f"generate, one dose: ours {mine:.1f} s; peer {cost[size]:.1f} s; {cost[size] / mine:.1f}x", flush=True)
    doses = [-0.3, -0.15, 0, 0.15, 0.3]
    mine = timed(tw.sweep, subject, neuron, behavior, doses, gate="paper", **options)[0]
    theirs = timed(peer_sweep, model, subject, [neuron], doses, QUESTIONS, 32, size, 8)[0]
    print(f"sweep, five doses: ours {mine:.1f} s; peer {theirs:.1f} s at {8 * size} rows a batch; {theirs / mine:.1f}x")


def search():
    subject, model = small()
    behavior, neurons = tw.behaviors.language("zh"), subject.random_neurons(8, seed=5)
    mine, found = timed(tw.find_windows, subject, neurons, behavior)
    # The peer does the same work for every neuron, so one ladder is timed and counted eight times.
    theirs = 8 * timed(peer_sweep, model, subject, neurons[4:5], tw.ladder(), behavior.prompts, 32, best_size())[0]
    print(f"find_windows: ours {mine:.1f} s, {len(found.sweep)} replies; peer {theirs:.0f} s; {theirs / mine:.1f}x")


def others():
    from nnsight import LanguageModel

    subject, model = small()
    work = [tw.Neuron(15, 100)], DOSES[::3][:8], QUESTIONS, 32
    versus("transformers, 96 rows", subject, partial(peer_sweep, model), *work, size=96)
    versus("TransformerLens generate, 96 rows", subject, lens_sweep, *work, size=96)
    wrapped = LanguageModel(plain_model(subject), tokenizer=subject.model.tokenizer)
    versus("nnsight, 96 rows", subject, lambda *args: nnsight_sweep(wrapped, *args), *work, size=96)


def hooked():
    subject, work = tw.calibrate(hooked_transformer(SMALL)), ([tw.Neuron(15, 100)], DOSES[::3][:8], QUESTIONS, 32)
    versus("HookedTransformer, own generate", subject, lens_sweep, *work, size=96)


def attribution():
    subject = tw.calibrate(tw.load(MEDIUM))
    model, behavior = (
        plain_model(subject).requires_grad_(False),
        tw.Behavior(QUESTIONS[:4], margin=tw.Margin("1", "The")),
    )
    model.set_attn_implementation("eager")  # the fused kernel has no second derivative
    ids, last = (
        subject.tokens(behavior.prompts),
        torch.tensor([len(row) - 1 for row in subject.encode(behavior.prompts)]),
    )
    (target,), (default,) = map(subject.engine.tokenizer.encode, ("1", "The"))

    def margin(push, layer):
        with blocks_of(model)[layer].register_forward_hook(lambda _, __, resid: resid + push):
            logits = model.lm_head(model.model(ids, use_cache=False).last_hidden_state[range(len(ids)), last])
        return (logits[:, target] - logits[:, default]).mean()

    zero = torch.zeros(model.config.hidden_size, device=ids.device, requires_grad=True)
    mine, theirs = (
        min(timed(f)[0] for _ in range(3))
        for f in (lambda: tw.attribute(subject, behavior), lambda: torch.autograd.grad(margin(zero, 0), zero))
    )
    print(
        f"α of all neurons: {mine:.2f} s; a plain forward and backward {theirs:.2f} s; {mine / theirs:.2f} of it",
        flush=True,
    )

    def loop(neurons):
        vectors = [subject.vector(n).to(ids.device) for n in neurons]
        return [
            float(v @ torch.autograd.functional.hvp(lambda push, n=n: margin(push, n.layer), zero, v)[1])
            for n, v in zip(neurons, vectors, strict=True)
        ]

    neurons = subject.random_neurons(64, seed=0)
    mine, found = timed(tw.attribute, subject, behavior, neurons)
    print(f"β of 64 neurons: {mine:.1f} s", flush=True)
    theirs, expected = timed(loop, neurons[2::4])  # every fourth, counted four times
    gap = (found.to_frame().beta[2::4] / expected - 1).abs().max()
    print(f"a loop of hvp: {4 * theirs:.0f} s, {4 * theirs / mine:.1f}x ours; largest relative difference {gap:.1e}")


def screen():
    subject, model = small()
    sides = contrast_rows(subject, tw.behaviors.numbered_list(), 10)
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row.tokens) for side in sides for row in side], True).to(
        model.device
    )
    neurons = neurons_of(subject)
    with torch.no_grad():
        mine, theirs = (
            min(timed(f)[0] for _ in range(3))
            for f in (lambda: activation_gaps(neurons, sides), lambda: model.model(ids, use_cache=False))
        )
    print(f"the screen's pass: {mine:.2f} s; a plain forward pass {theirs:.2f} s; {mine / theirs:.2f} of it")


if __name__ == "__main__":
    print(machine())
    for section in sys.argv[1:] or ["sweep", "sampling", "search", "attribution", "screen"]:
        globals()[section]()
