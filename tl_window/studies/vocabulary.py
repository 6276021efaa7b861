"""The tokens that a write promotes and suppresses by its direct path to the output."""

from dataclasses import replace

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor

from tl_window.core.targets import Target
from tl_window.engine import Edit, ForcedBatch, Row, Site
from tl_window.model.activations import values_at
from tl_window.model.subject import Subject


def direct_logits(subject: Subject, target: Target) -> Float[Tensor, "vocab"]:
    """The logits of a last residual that is the write alone, without any bias.

    The model's own last norm and unembedding give them, so their gains, scales and caps all count.
    """
    last, row = Site("resid", subject.n_layers - 1), Row(subject.generic[0].prompt)
    cleared = Edit(last, "residual", -1.0, values_at(subject, [row], [last])[last][0], start=0)
    write = subject.vector(target)
    size = float(subject.norms[-1] / subject.visible(write).norm())
    rows = [replace(row, edits=(cleared, Edit(last, target, sign * size, write, start=0))) for sign in (1, -1)]

    def read(batch: ForcedBatch) -> Tensor:
        return batch.run().logits().float().cpu()

    plus, minus = torch.cat(list(subject.engine.teacher_force([[row] for row in rows], read, "reading tokens")))
    return ((plus - minus) / 2).nan_to_num()


def promoted_tokens(subject: Subject, target: Target, n: int) -> pd.DataFrame:
    """The `n` tokens whose logits +v raises most (`sign` 1), and those that it lowers most (`sign` −1)."""
    logits, decode = direct_logits(subject, target), subject.engine.tokenizer.decode
    rows = [
        (sign, decode([token]), token, float(logits[token]))
        for sign in (1, -1)
        for token in (sign * logits).topk(min(n, len(logits))).indices.tolist()
    ]
    return pd.DataFrame(rows, columns=["sign", "token", "token_id", "logit"])
