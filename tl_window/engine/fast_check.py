"""Check the fast route against the model's own forward pass."""

from contextlib import ExitStack

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor, nn

from tl_window.core.replies import Tokens
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.own_hooks import OwnHooksBatch
from tl_window.engine.precision import widened
from tl_window.engine.readout import relative_gap
from tl_window.engine.routes import FastRoute
from tl_window.engine.rows import Edit, Row, Site

TOLERANCE = 2e-3


@torch.no_grad()
def check_fast_route(route: FastRoute, adapter: ModelAdapter, text: Tokens) -> None:
    """Run two rows that share a prefix, one of them dosed, for a step on both routes. Raise if they differ."""
    middle = adapter.sizes.n_layers // 2
    edits = [Edit(Site("resid", middle), "check", 1.0, torch.linspace(-1, 1, adapter.sizes.d_model))]
    if adapter.sizes.widths[middle]:
        edits.append(Edit(Site("mlp", middle), 0, 10.0))
    other_ending = tuple(reversed(text[4:]))[:3]
    rows = [Row(text), Row(text[:4] + other_ending, tuple(edits))]
    next_tokens = text[:2]

    # Half precision would hide a real difference in rounding noise, so both sides run in fp32.
    with widened(adapter.dtype), ExitStack() as stack:
        for place in route.hooks:  # the user's own hook may leave so short a text alone
            stack.enter_context(place.point.register_forward_hook(_tilted))
        batch = route.open(rows, horizon=1)
        batch.prefill({})
        ours = batch.step(np.arange(len(rows)), np.array(next_tokens), {}).logits()
        whole = [Row(row.prompt, row.edits, (token,)) for row, token in zip(rows, next_tokens, strict=True)]
        theirs = OwnHooksBatch(adapter, whole, 0, "torch", cache=False).prefill({}).logits()
    gap = relative_gap(ours, theirs)
    if not gap < TOLERANCE:
        raise ValueError(f"its logits differ from the model's own by {gap:.1%}")


def _tilted(_point: nn.Module, _inputs: object, values: Float[Tensor, "*token d"]) -> Float[Tensor, "*token d"]:
    return values * torch.linspace(0.5, 1.5, values.shape[-1], device=values.device).to(values)
