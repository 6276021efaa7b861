"""Measure a model's residual stream on generic text."""

from dataclasses import replace
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tl_window.core.arguments import checked
from tl_window.core.criteria import Criteria
from tl_window.core.doses import Dose
from tl_window.core.geometry import participation_ratio, visible
from tl_window.core.hook_names import EMBEDDING
from tl_window.core.prompts import Prompts, as_prompts
from tl_window.core.targets import Neuron
from tl_window.engine import Engine, ForcedBatch, Row, Site
from tl_window.model.activations import residuals_by_group, values_at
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


@checked
def calibrate(
    model: Any,
    prompts: Prompts = GENERIC_PROMPTS,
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
    if memory is not None and not (isinstance(memory, Real) and memory >= 1e3):
        raise ValueError(f"memory is in bytes, such as 2e9 for 2 GB, and cannot be {memory!r}.")
    engine = Engine(model, chat=chat, memory=memory, fast=fast, cache=cache)
    generic = _with_own_replies(engine, prompts)
    sites = [Site("resid", layer) for layer in (*range(engine.sizes.n_layers), EMBEDDING)]

    def summarise(batch: ForcedBatch) -> tuple[Tensor, Tensor, Tensor]:
        seen = batch.run(dict.fromkeys(sites, Tensor.cpu)).seen
        resid = visible(torch.stack([seen[site] for site in sites]), engine.sizes.centred)
        norms = resid.norm(dim=-1)
        return norms, participation_ratio(resid), (resid / norms[..., None]).sum(1)

    summaries = list(engine.teacher_force([[row] for row in generic], summarise, "calibrating"))
    batch_norms, batch_ratios, direction_sums = zip(*summaries, strict=True)
    norms, ratios = torch.cat(batch_norms, 1), torch.cat(batch_ratios, 1)
    if not norms.isfinite().all():
        raise ValueError("The undosed model's residual is not finite. Load it in bfloat16 or float32.")
    subject = Subject(
        engine,
        criteria or Criteria(),
        norms=norms[:EMBEDDING].quantile(0.5, 1),
        participation_ratios=ratios[:EMBEDDING].quantile(0.5, 1),
        embedding_norm=float(norms[EMBEDDING].quantile(0.5)),
        mean_direction=torch.stack(direction_sums).sum(0) / norms.shape[1],
        generic=generic,
    )
    return replace(subject, post_norm=_has_post_norm(subject))


def _with_own_replies(engine: Engine, prompts: Prompts) -> list[Row]:
    """Each prompt with the model's reply forced on it."""
    ids = [engine.tokenizer.prompt(prompt, room=2) for prompt in as_prompts(prompts)]
    horizon = min(REPLY_TOKENS, engine.sizes.context - max(map(len, ids)))
    rows = []
    for prompt, reply in zip(ids, engine.generate([Row(prompt) for prompt in ids], horizon), strict=True):
        opening = reply.tokens or prompt[-1:]  # an empty reply would leave nothing to read
        # Reply positions only: the first token is an attention sink, and its norm would swamp the rest.
        rows.append(Row(prompt, opening=opening, reads=tuple(range(1, len(opening) + 1))))
    return rows


def _has_post_norm(subject: Subject) -> bool:
    """Dose a neuron through its activation and by injection, and see whether the residual moves alike."""
    engine, readable = subject.engine, subject.engine.readable_layers
    layers = readable[len(readable) // 4 :: max(1, len(readable) // 3)]
    prompt = subject.generic[0].prompt
    mixtures = [Site("routing", layer) for layer in layers if engine.sizes.expert_widths[layer]]
    routing = {site.layer: weights[0] for site, weights in values_at(subject, [Row(prompt)], mixtures).items()}
    pairs = []
    for layer in layers:
        expert = int(routing[layer].argmax()) if layer in routing else None
        weight = float(routing[layer].max()) if layer in routing else 1.0
        budgets = subject.budgets(layer, engine.writes(layer, expert))
        strongest = Neuron(layer, int(budgets.nan_to_num(torch.inf).argmin()), expert)
        doses = Dose(strongest, 1.0, "inject"), Dose(strongest, 1.0 / weight, "neuron")
        pairs.append([Row(prompt, subject.edits([dose])) for dose in doses])
    residuals = residuals_by_group(subject, pairs, layers, "calibrating")
    gaps = [float((injected - driven).norm() / injected.norm()) for injected, driven in residuals]
    return sum(gap > subject.criteria.post_norm_gap for gap in gaps) > len(gaps) / 2
