"""Scored replies as a table, which is how results show and save them."""

from collections.abc import Sequence

import pandas as pd

from tl_window.core.prompts import Prompt
from tl_window.core.replies import Reply, StopReason
from tl_window.core.stats import wilson
from tl_window.measure.requests import ScoredReply
from tl_window.scoring.scorer import Scorer


def reply_table(scored: Sequence[ScoredReply], prompts: Sequence[Prompt], labels: pd.DataFrame) -> pd.DataFrame:
    """A row per reply, after the columns of `labels`, which say what it was dosed with.

    If any dose changed an expert's activation, `routed` is the share of a reply's steps at which it could act.
    """
    table = labels.assign(
        prompt=pd.Series([prompts[each.request.prompt] for each in scored], dtype=object),
        reply=pd.Series([each.reply.text for each in scored], dtype=str),
        hit=pd.array([each.hit for each in scored], "boolean"),
        coherent=pd.array([each.coherent for each in scored], "boolean"),
        cosine=pd.Series([each.reply.cosine for each in scored], dtype=float),
        stop=pd.Series([str(each.reply.stop) for each in scored], dtype=str),
        cuts=pd.Series([list(each.reply.cuts) for each in scored], dtype=object),
        prompt_index=pd.Series([each.request.prompt for each in scored], dtype=int),
        draw=pd.Series([each.request.draw for each in scored], dtype=int),
    )
    routed = pd.Series([each.reply.routed for each in scored], dtype=float)
    return table.assign(routed=routed) if routed.notna().any() else table


def replies_in(table: pd.DataFrame) -> list[Reply]:
    """A table's replies, as a scorer takes them."""
    return [Reply(text, StopReason(stop)) for text, stop in zip(table.reply, table.stop, strict=True)]


def scores_of(table: pd.DataFrame, scorer: Scorer[bool] | Scorer[bool | None], dose: Sequence[str]) -> pd.Series:
    """A gate's or detector's verdict on each row. The columns in `dose` say which replies are one dose's."""
    rows = table.reset_index(drop=True)
    batches = [rows]
    if scorer.needs_whole_dose:
        batches = [
            group for _, group in rows.groupby([*dose, *rows.columns.intersection(["draw"])], dropna=False, sort=False)
        ]
    scores = pd.Series(pd.NA, rows.index, "boolean")
    for batch in batches:
        scores[batch.index] = pd.array(scorer(list(batch.prompt), replies_in(batch)), "boolean")
    return scores.set_axis(table.index)


def prefixes(table: pd.DataFrame, tokens: int) -> pd.Series:
    """Each reply's first `tokens` tokens. That is also the reply at that horizon."""
    texts = [
        reply[: cuts[tokens - 1]] if tokens <= len(cuts) else reply
        for reply, cuts in zip(table.reply, table.cuts, strict=True)
    ]
    return pd.Series(texts, table.index, table.reply.dtype)


def with_texts(
    table: pd.DataFrame, texts: pd.Series, detector: Scorer[bool | None], dose: Sequence[str]
) -> pd.DataFrame:
    """The table with a part of each reply in place of the whole, and the detector's verdict on that."""
    cut = table.assign(reply=texts)
    return cut.assign(hit=scores_of(cut, detector, dose))


def gated(rows: pd.DataFrame) -> pd.DataFrame:
    """The replies that count as run. In an unfinished sweep, the gate may not have got to some."""
    return rows[rows.coherent.notna() | (rows.stop == StopReason.NON_FINITE)]


def controlled(table: pd.DataFrame) -> pd.Series:
    """Which replies are both hit and coherent."""
    return (table.hit & table.coherent).fillna(False).astype(bool)


def with_interval(counts: pd.DataFrame, confidence: float) -> pd.DataFrame:
    """A table of a `count` out of `n`, with their `rate` and its Wilson interval."""
    low, high = wilson(counts["count"].to_numpy(), counts.n.to_numpy(), confidence)
    return counts.assign(rate=counts["count"] / counts.n.where(counts.n > 0), rate_low=low, rate_high=high)


def rates(table: pd.DataFrame, by: Sequence[str], confidence: float) -> pd.DataFrame:
    """For each group: `n` replies, the shares `hit` and `coherent`, and the `rate` of both, with its interval.

    A prompt's draws are not independent, so together they count as one reply.
    """
    table = gated(table)
    flags = table.assign(count=controlled(table), hit=table.hit.fillna(False), coherent=table.coherent.fillna(False))
    if "draw" in flags and flags.draw.any():
        by_prompt = flags.groupby([*by, "prompt_index"], dropna=False, sort=False)
        flags = by_prompt[["count", "hit", "coherent"]].mean().reset_index()
    groups = flags.groupby(list(by), dropna=False, sort=False)
    counts = groups.agg(n=("count", "size"), hit=("hit", "mean"), coherent=("coherent", "mean"), count=("count", "sum"))
    if "routed" in table:
        counts["routed"] = table.groupby(list(by), dropna=False, sort=False).routed.mean().to_numpy()
    return with_interval(counts.astype({"hit": float, "coherent": float}).reset_index(), confidence)
