"""What a branch's replies are like at its peak dose."""

import numpy as np
import pandas as pd

from tl_window.core.criteria import Criteria
from tl_window.core.settings import Settings
from tl_window.measure.responses import TOPICALITY, DoseResponse
from tl_window.measure.tables import controlled
from tl_window.scoring.degeneration import repetition


def at_peak(response: DoseResponse, peak: int, settings: Settings) -> dict[str, object]:
    """The columns of a `Windows` that describe the replies at the dose numbered `peak`; blanks if that is dose 0."""
    g = response.g[peak] if peak > 0 else np.nan
    replies, controls = (rows[rows.g == g] for rows in (response.rows, response.controls))
    hits = replies[controlled(replies)]
    topicality = hits[TOPICALITY] if TOPICALITY in hits else pd.Series(np.nan, hits.index)
    is_read = len(hits) > 0 and topicality.notna().all()

    ranking = topicality if is_read else hits.reply.map(lambda reply: repetition(reply, settings.criteria))
    typical = hits.loc[ranking.sort_values(kind="stable").index[(len(hits) - 1) // 2 :][:1]]
    by_control = controls.hit.fillna(False).astype(float).groupby(controls.control).mean() if len(controls) else None
    return {
        "control_rate": response.control_rate[peak],
        "on_topic": (topicality > topic_bar(response.rows.query("g == 0"), settings.criteria)).mean()
        if is_read
        else np.nan,
        "distinct": replies.reply.nunique() / len(replies) if len(replies) else np.nan,
        "sample": next(iter(typical.reply), ""),
        "sample_prompt": next(iter(typical.prompt), ""),
        "controls": np.nan if by_control is None else len(by_control),
        "controls_open": np.nan if by_control is None else int((by_control >= settings.behavior.level).sum()),
    }


def topic_bar(undosed: pd.DataFrame, criteria: Criteria) -> float:
    """The topicality above which a reply is on topic. Short replies and like prompts leave less room for it."""
    return float(np.fmin(criteria.topic_nats, criteria.topic_share * undosed[TOPICALITY].median()))
