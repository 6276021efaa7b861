"""The one decode loop."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tl_window.core.progress import report
from tl_window.core.replies import Reply
from tl_window.core.sampling import Sampling
from tl_window.engine.adapter import ModelAdapter
from tl_window.engine.growing import GrowingReplies
from tl_window.engine.readout import Batch
from tl_window.engine.rows import Row
from tl_window.engine.samplers import Sampler
from tl_window.engine.step_records import UndosedBuffer, mean_cosines, routed_shares
from tl_window.engine.text import Tokenizer


@dataclass(frozen=True)
class Rollout:
    """How to generate, as `Engine.generate` is told."""

    horizon: int
    sampling: Sampling
    loop_length: int
    keep_undosed: bool


def decode(
    batch: Batch, adapter: ModelAdapter, tokenizer: Tokenizer, rows: Sequence[Row], rollout: Rollout
) -> list[Reply]:
    """Extend each row token by token, until it ends, fills the horizon, or is stuck in a loop."""
    horizon = rollout.horizon
    growing = GrowingReplies([row.opening for row in rows], horizon, tokenizer.end_tokens, rollout.loop_length)
    sampler = Sampler(rollout.sampling, rows)
    cosines = mean_cosines(adapter, rows)
    routed = routed_shares(adapter, rows)
    undosed = UndosedBuffer(adapter, rows, horizon, rollout.keep_undosed)

    live = np.arange(len(rows))
    readout = batch.prefill({**cosines.watch(live), **routed.watch(live)})
    while True:
        live = growing.extend(live, sampler.next_tokens(readout, live))
        if not len(live):
            break
        report(growing.lengths[live[0]] / horizon)
        watch = {**cosines.watch(live), **routed.watch(live), **undosed.watch(live)}
        readout = batch.step(live, growing.last_tokens(live), watch)

    replies = []
    for i, (row, cosine, share) in enumerate(zip(rows, cosines.means(), routed.means(), strict=True)):
        tokens = growing.tokens_of(i)
        text = tokenizer.reply_text(row.prompt, tokens)
        cuts = tokenizer.cuts(text, tokens)
        replies.append(Reply(text, growing.stops[i], tokens, cuts, cosine, share, undosed.of_row(i, tokens)))
    return replies
