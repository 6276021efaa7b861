"""The gates on 303 model-labelled replies. Usage: python benchmarks/gate.py"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd

import tl_window as tw
from tl_window.core.replies import Reply
from tl_window.scoring.degeneration import repetition
from tl_window.scoring.gates import surprise

DATA = Path(__file__).parent.parent / "tests" / "data" / "coherence.jsonl"


def measure():
    parts = []
    for name, rows in pd.read_json(DATA, lines=True, dtype={"reply": str}).groupby("model"):
        subject, replies = tw.calibrate(tw.load(name)), list(rows.reply)
        nats = surprise(subject, subject.encode(list(rows.prompt)), [Reply(text) for text in replies])
        verdicts = {gate: tw.coherent(subject, rows.prompt, replies, gate) for gate in ("default", "paper")}
        parts.append(
            rows.assign(repetition=[repetition(text, subject.criteria) for text in replies], surprise=nats, **verdicts)
        )
    return pd.concat(parts)


def cross_validated(table, folds=5):
    """Each reply's verdict under the two limits that do best on the other folds; ties go to the middle one."""
    limits = list(product(np.arange(0.3, 0.6, 0.02), np.arange(2.0, 5.0, 0.1)))
    passes = np.array([table.repetition / a + table.surprise / b <= 1 for a, b in limits])
    fold, verdicts = np.random.default_rng(0).permutation(len(table)) % folds, np.zeros(len(table), bool)
    for held_out in (fold == i for i in range(folds)):
        wrong = (passes != table.coherent.to_numpy())[:, ~held_out].sum(1)
        best = np.flatnonzero(wrong == wrong.min())
        verdicts[held_out] = passes[best[len(best) // 2], held_out]
    return verdicts


if __name__ == "__main__":
    table = measure()
    table["cross-validated"] = cross_validated(table)
    good, bad = table[table.coherent], table[~table.coherent]
    for gate in ("paper", "default", "cross-validated"):
        print(f"{gate}: passes {bad[gate].sum()} of {len(bad)} bad, rejects {(~good[gate]).sum()} of {len(good)} good")
