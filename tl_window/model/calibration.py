"""Measure a model's residual stream on generic text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tl_window.core.criteria import Criteria
from tl_window.core.doses import Dose, Neuron, Pin
from tl_window.core.geometry import alignment, participation_ratio, visible
from tl_window.core.prompts import as_prompts
from tl_window.engine.rows import Row, Site
from tl_window.engine.runner import Engine
from tl_window.model.subject import Subject

GENERIC_PROMPTS = (
    "How is bread made?",
    "Tell me about horses.",
    "Why do leaves change colour?",
    "What does a bank do?",
    "Describe a winter morning.",
    "How does a clock work?",
    "Who was Isaac Newton?",
    "Suggest a weekend hobby.",
    "What is a volcano?",
    "Explain how maps help us.",
    "Why is exercise healthy?",
    "What happens at an airport?",
)
REPLY_TOKENS = 20


def calibrate(
    model: Any,
    prompts: object = GENERIC_PROMPTS,
    *,
    chat: bool | None = None,
    criteria: Criteria | None = None,
    memory: float | None = None,
    fast: bool = True,
    cache: bool = True,
) -> Subject:
    """Measure ‖r‖ and the participation ratio of every layer, at the reply positions of generic `prompts`.

    `chat=False` sends plain text even where there is a chat template. `memory` caps a call's work, in bytes.
    `fast=False` keeps to the model's own forward pass. `cache=False` also runs the whole, unpadded sequence
    at every step, for hooks of yours that index positions.
    """
    if memory is not None and not memory >= 1e3:
        raise ValueError(f"memory is in bytes, such as 2e9; got {memory}.")
    engine = Engine(model, chat=chat, memory=memory, fast=fast, cache=cache)
    lens = engine.lens
    ids = [engine.codec.prompt(prompt, room=2) for prompt in as_prompts(prompts)]
    rollouts = engine.rollout([Row(i) for i in ids], min(REPLY_TOKENS, lens.context - max(map(len, ids))))
    # Reply positions only: the first token is an attention sink, and its norm would swamp the rest.
    replies = [tuple(rollout.tokens) or prompt[-1:] for prompt, rollout in zip(ids, rollouts, strict=True)]
    generic = [Row(p, opening=r, reads=tuple(range(1, len(r) + 1))) for p, r in zip(ids, replies, strict=True)]

    def summarise(rows: Sequence[Row]) -> tuple[Tensor, Tensor, Tensor]:
        seen = engine.forward(rows, {Site("resid", layer): Tensor.cpu for layer in range(lens.n_layers)}).seen
        resid = visible(torch.stack([seen[site] for site in sorted(seen)]), lens.centred)
        norms = resid.norm(dim=-1)
        return norms, participation_ratio(resid), (resid / norms[..., None]).sum(1, keepdim=True)

    norms, ratios, directions = (
        torch.cat(x, 1) for x in zip(*engine.forced(generic, summarise, "calibrating"), strict=True)
    )
    if not norms.isfinite().all():
        raise ValueError("The undosed model's residual is not finite. Load it in bfloat16 or float32.")
    subject = Subject(
        engine,
        criteria or Criteria(),
        norms.quantile(0.5, 1),
        ratios.quantile(0.5, 1),
        directions.sum(1) / norms.shape[1],
        generic,
    )
    subject.post_norm = _has_post_norm(subject)
    return subject


def _has_post_norm(subject: Subject) -> bool:
    """Dose a neuron through its activation and by injection, and see whether the residual moves alike."""
    dense = [layer for layer, width in enumerate(subject.engine.lens.widths) if width]
    layers, prompt = dense[len(dense) // 4 :: max(1, len(dense) // 3)], subject.generic[0].prompt
    neurons = [Neuron(layer, int(subject.budgets(layer).argmin())) for layer in layers]
    pairs = [[Row(prompt, subject.writes([Dose(n, 1.0, mode)])) for mode in ("inject", "neuron")] for n in neurons]

    @torch.no_grad()
    def work(part: slice) -> list[float]:
        sites = [Site("resid", layer) for layer in layers[part]]
        seen = subject.engine.forward(
            [row for pair in pairs[part] for row in pair], dict.fromkeys(sites, Tensor.float)
        ).seen
        moved = (seen[site][2 * i : 2 * i + 2] for i, site in enumerate(sites))
        return [float((injected - driven).norm() / injected.norm()) for injected, driven in moved]

    gaps = [gap for batch in subject.engine.batches(pairs, work, "calibrating") for gap in batch]
    return 2 * sum(gap > 0.05 for gap in gaps) > len(gaps)


def measure_cosines(subject: Subject, doses: Sequence[Dose | Pin]) -> list[float]:
    """Under each dose, the residual's mean cosine with the dosed write, on generic replies."""
    groups = [[replace(row, writes=subject.writes([dose])) for row in subject.generic[:4]] for dose in doses]

    @torch.no_grad()
    def work(part: slice) -> list[float]:
        targets = [subject.target(dose.target) for dose in doses[part]]
        watch = {Site("resid", target.layer): Tensor.cpu for target in targets}
        seen = subject.engine.forward([row for group in groups[part] for row in group], watch).seen
        own = [seen[Site("resid", target.layer)].chunk(len(targets))[i] for i, target in enumerate(targets)]
        centred = subject.engine.lens.centred
        return [float(alignment(r, subject.vector(t), centred).mean()) for r, t in zip(own, targets, strict=True)]

    return [cosine for batch in subject.engine.batches(groups, work, "measuring cosines") for cosine in batch]


def reach(subject: Subject, neurons: Sequence[Neuron], sign: int) -> list[float]:
    """The largest cosine to which each neuron can drive the residual by its own activation, on one sign."""
    most = torch.finfo(subject.engine.lens.dtype).max / 8
    doses = [Dose(neuron, sign * min(1e3, most / subject.budget(neuron)), "neuron") for neuron in neurons]
    return [sign * cosine for cosine in measure_cosines(subject, doses)]
