"""Tell whether two models would give the same replies."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
import xxhash
from torch import Tensor

from tl_window.core.replies import Tokens
from tl_window.core.settings import ModelSettings
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.digests import bytes_of
from tl_window.engine.own_hooks import OwnHooksBatch
from tl_window.engine.precision import widened
from tl_window.engine.routes import Route
from tl_window.engine.rows import Edit, Row, Site
from tl_window.engine.text import Tokenizer

SAMPLED_TOKENS = 64
ROUNDING = 1e-3  # in nats: the most by which another device may move an fp32 log-probability
PUSHES = (30.0, -3000.0)  # raw doses, for a hook that acts only on large values


@dataclass(frozen=True)
class Fingerprint:
    """`weights` has a digest of each tensor. `log_probs` are some of the model's on a fixed text, and catch what the
    weights do not hold, such as a changed config. `hooks` has digests of the activations under the user's hooks."""

    weights: dict[str, str]
    end_tokens: list[int]
    log_probs: list[float]
    hooks: list[str] | None

    def changes_from(self, saved: "Fingerprint") -> Iterator[str]:
        """What differs, in words."""
        changed = [name for name in saved.weights | self.weights if saved.weights.get(name) != self.weights.get(name)]
        if changed:
            others = f" and {len(changed) - 1} more" if len(changed) > 1 else ""
            yield f"the model's weights changed, in {changed[0]}{others}"
        elif self.hooks != saved.hooks:
            yield "your hooks on the model changed, or round otherwise on this machine"
        elif not np.allclose(self.log_probs, saved.log_probs, rtol=0, atol=ROUNDING, equal_nan=True):
            yield "the model's output changed although its weights did not, as after a change to its config"
        if self.end_tokens != saved.end_tokens:
            yield f"the model's end tokens were {saved.end_tokens}, now {self.end_tokens}"


def take(adapter: ModelAdapter, tokenizer: Tokenizer, text: Tokens, hooks: list[str] | None) -> Fingerprint:
    weights = {name: _digest(weight) for name, weight in adapter.named_weights() if _counts(weight)}
    with widened(adapter.dtype):
        (logits,) = OwnHooksBatch(adapter, [Row(text)], 0, "torch", cache=False).prefill({}).logits()
    sample = logits.log_softmax(-1)[:: max(len(logits) // SAMPLED_TOKENS, 1)]
    return Fingerprint(weights, sorted(tokenizer.end_tokens), sample.clamp(min=-1e4).tolist(), hooks)


def rows_for_hooks(adapter: ModelAdapter, prompts: Sequence[Tokens]) -> list[Row]:
    """The prompts undosed, and the first of them pushed, since a hook may act only on what a dose brings about."""
    vector = torch.linspace(-1, 1, adapter.sizes.d_model)
    pushes = [Edit(Site("resid", 0), "check", amount, vector) for amount in PUSHES]
    return [Row(prompt) for prompt in prompts] + [Row(prompts[0], (push,)) for push in pushes]


def activation_digests(adapter: ModelAdapter, horizon: int, route: Route, rows: Sequence[Row]) -> list[str]:
    """For each row, a digest of every layer's residual and of the logits, at each step of a greedy reply.

    A hook is judged by what it does, since its code says nothing of the values that it reads.
    """
    digests = [xxhash.xxh3_128() for _ in rows]
    watch = {Site("resid", layer): Tensor.cpu for layer in range(adapter.sizes.n_layers)}
    batch = route.open(rows, horizon)
    readout = batch.prefill(watch)
    for step in range(1, horizon + 1):
        logits = readout.logits().cpu()
        for digest, values in zip(digests, torch.cat([*readout.seen.values(), logits], 1), strict=True):
            digest.update(bytes_of(values))
        if step < horizon:
            readout = batch.step(np.arange(len(rows)), logits.argmax(-1).numpy(), watch)
    return [digest.hexdigest() for digest in digests]


def describe(adapter: ModelAdapter, tokenizer: Tokenizer) -> ModelSettings:
    """What every result keeps of the model. It reads only a sample of each matrix, so that it takes no time."""
    sample = hashlib.sha256()
    for weight in adapter.model.parameters():
        if weight.ndim > 1 and not weight.is_meta:
            sample.update(weight.detach()[0].flatten()[:64].cpu().float().numpy().tobytes())
    return ModelSettings(
        name=adapter.model.cfg.model_name,
        revision=getattr(getattr(adapter.wrapped, "config", None), "_commit_hash", None),
        class_name=type(adapter.model).__name__,
        dtype=str(adapter.dtype).removeprefix("torch."),
        weights=sample.hexdigest()[:16],
        user_hooks=len(adapter.user_hooks()),
        n_layers=adapter.sizes.n_layers,
        chat=tokenizer.chat,
        date=tokenizer.printed_date,
    )


def _counts(weight: Tensor) -> bool:
    """A bias of zeros is the same as none, and only some TransformerLens releases add one."""
    return not weight.is_meta and (weight.ndim > 1 or bool(weight.any()))


def _digest(weight: Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(bytes_of(weight))
