"""Inputs of any size, on which nothing was tuned."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
from common import SMALL

import tl_window as tw

ASKS = ["Describe {}.", "Why do people care about {}?", "Tell me one fact about {}.", "How would you explain {}?"]
TOPICS = ["glaciers", "chess", "bread", "volcanoes", "trains", "jazz", "coral", "maps", "paper", "owls", "tides"]


def questions(n, ending=""):
    """That many different prompts."""
    asked = (ASKS[i % len(ASKS)].format(TOPICS[i % len(TOPICS)]) for i in range(n))
    return [f"{100_000 + i}. {question} {ending}".strip() for i, question in enumerate(asked)]


@cache
def _real_sweep():
    behavior = tw.Behavior(questions(1), lambda prompt, reply: False, horizon=16)
    return tw.sweep(tw.calibrate(tw.load(SMALL), questions(1)), "L9/F0", behavior, tw.ladder(0.1, 0.8), gate="paper")


def made_up_sweep(targets, prompts=12):
    """One prompt's real replies, copied for more targets and prompts. Scores are drawn so that each +v is open."""
    real, rng = _real_sweep(), np.random.default_rng(0)
    names = pd.DataFrame({"target": [f"L9/F{i}" for i in range(targets)]})
    texts = pd.DataFrame({"prompt_index": range(prompts), "prompt": questions(prompts)})

    def copied(table, *axes):
        for axis in axes:
            table = table.drop(columns=axis.columns).merge(axis, how="cross")[table.columns]
        return table

    table = copied(real.to_frame(), names, texts).sort_values(["target", "g"], kind="stable", ignore_index=True)
    blurred = table.g + rng.normal(0, 0.05, len(table))
    table = table.assign(hit=(blurred > 0.3).astype("boolean"), coherent=(blurred.abs() < 0.75).astype("boolean"))
    tables = {"baseline": copied(real.tables["baseline"], texts), "targets": copied(real.tables["targets"], names)}
    behavior = replace(real.settings.behavior, prompts=list(texts.prompt))
    return tw.Sweep(table, real.settings.with_behavior(behavior), **tables)
