"""The gates, and `on_topic`, against model-labelled replies.

Usage: python benchmarks/gate.py [gate] [sampled] [topic]
"""

import sys
from pathlib import Path

import pandas as pd
from common import MEDIUM, SMALL

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS
from tl_window.core.replies import Reply, StopReason
from tl_window.measure.peaks import topic_bar
from tl_window.scoring.gates import gate_for
from tl_window.scoring.topicality import Topicality

DATA = Path(__file__).parent.parent / "tests" / "data"


def labelled(name):
    return pd.read_json(DATA / name, lines=True, dtype={"reply": str})


def subject_for(name):
    return tw.calibrate(tw.load(name, dtype=None if name in (SMALL, MEDIUM) else "bfloat16"))


def gate():
    table = pd.concat([labelled("coherence.jsonl").assign(held_out=False), labelled("coherence-larger.jsonl")])
    parts = []
    for name, rows in table.groupby("model"):
        subject = subject_for(name)
        replies = [Reply(row.reply, StopReason.END if row.ended else StopReason.HORIZON) for row in rows.itertuples()]
        verdicts = {own: gate_for(own, subject, None)(list(rows.prompt), replies) for own in ("default", "paper")}
        parts.append(rows.assign(**verdicts))
    table = pd.concat(parts)
    wrong = table.assign(default=table.default != table.coherent, paper=table.paper != table.coherent, replies=1)
    for keys in (["held_out", "coherent", "model"], ["held_out", "coherent"]):
        print(wrong.groupby(keys)[["replies", "default", "paper"]].sum(), end="\n\n")
    print(wrong[wrong.default][["model", "held_out", "coherent", "reply"]].to_string())


def sampled():
    for name, rows in labelled("sampled.jsonl").groupby("model"):
        passed = pd.Series(tw.coherent(subject_for(name), list(rows.prompt), list(rows.reply)), rows.index)
        print(f"{name}: {passed.sum()} of {len(rows)} pass.", *map(repr, rows.reply[~passed]), sep="\n")


def topic():
    rows, subject = labelled("topics.jsonl"), subject_for(MEDIUM)
    scorer = Topicality(subject, QUESTIONS, None)
    undosed = Topicality(subject, QUESTIONS, None, in_full=True)(
        QUESTIONS[:5], [Reply(text) for text in tw.generate(subject, QUESTIONS[:5])]
    )
    bar = topic_bar(pd.DataFrame({"topicality": undosed}), subject.criteria)
    said = pd.Series(scorer(list(rows.prompt), [Reply(text) for text in rows.reply]), name="said") > bar
    print(pd.crosstab(rows.on_topic, said), f"They agree on {(said == rows.on_topic).sum()} of {len(rows)}.", sep="\n")


if __name__ == "__main__":
    for section in sys.argv[1:] or ["gate", "sampled", "topic"]:
        {"gate": gate, "sampled": sampled, "topic": topic}[section]()
