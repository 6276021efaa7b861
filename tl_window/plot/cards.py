"""A target's description as one card, for a notebook or a terminal."""

import pandas as pd

from tl_window.plot.pages import render
from tl_window.plot.token_views import TokenView, line_of
from tl_window.storage.display import readable
from tl_window.storage.result import Result

SHOWN_CONTEXTS = 3  # for each place and sign
EFFECTS = {1: "promotes", -1: "suppresses"}


def card(description: Result, heading: str) -> str:
    contexts = _strongest(description)
    lines = [
        line_of(f"{row.place}, g = {row.g:+.2f}", row.text, row.cuts, row.activations) for row in contexts.itertuples()
    ]
    view = TokenView("Strongest contexts", lines, contexts.activation.abs().max() if lines else 1.0)
    return render(
        "card.html",
        heading=heading,
        ranges=readable(description.to_frame(), 20),
        tokens=quoted_tokens(description.tables["promoted"]),
        contexts=view._repr_html_(),
        replies=readable(_replies(description), 400),
    )


def card_text(description: Result) -> str:
    tokens = [f"+v {effect}: {' '.join(own)}" for effect, own in quoted_tokens(description.tables["promoted"]).items()]
    contexts = _strongest(description)[["place", "activation", "g", "token", "text"]]
    tables = [readable(table, 80).to_string(index=False) for table in (contexts, _replies(description)) if len(table)]
    return "\n\n".join(["\n".join(tokens), *tables])


def quoted_tokens(promoted: pd.DataFrame) -> dict[str, list[str]]:
    """The tokens that +v promotes and suppresses. They are quoted, so that spaces and control characters show."""
    return {effect: list(map(repr, promoted.token[promoted["sign"] == sign])) for sign, effect in EFFECTS.items()}


def _strongest(description: Result) -> pd.DataFrame:
    return description.tables["contexts"].groupby(["place", "sign"]).head(SHOWN_CONTEXTS)


def _replies(description: Result) -> pd.DataFrame:
    return description.tables["replies"].sort_values(["prompt", "g"])[["prompt", "g", "coherent", "reply"]]
