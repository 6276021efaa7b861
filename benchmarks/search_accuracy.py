"""Does `tw.find_windows` find what the full ladder finds?

Usage: python benchmarks/search_accuracy.py FOLDER [--all]
The ladders are kept in FOLDER, and a second run reads them back. `--all` adds those that the search's settings were
chosen on, which take half an hour on two cores.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from common import MEDIUM, SMALL

import tl_window as tw

# Per case: the known controllers, then how many neurons to take from the screen and at random.
TUNED_ON = [
    (MEDIUM, "operator", ["L21/F2122", "L23/F2043", "L24/F2157"], 1, 0),
    (MEDIUM, "operator", ["L23/F2509", "L0/F1827"], 0, 0),
    (MEDIUM, "language:zh", ["L23/F2501"], 0, 0),
    (MEDIUM, "numbered_list", ["L24/F1829", "L27/F2048"], 0, 0),
    (SMALL, "operator", [], 12, 6),
    (SMALL, "numbered_list", [], 10, 6),
    (MEDIUM, "language:zh", ["L4/F2262", "L6/F2275"], 0, 0),
    (MEDIUM, "numbered_list", ["L15/F2085", "L23/F367"], 0, 0),
    (MEDIUM, "operator", ["L21/F1327"], 0, 0),
    (SMALL, "language:zh", [], 4, 12),
]
UNSEEN = [
    (SMALL, "json", [], 4, 5),
    (MEDIUM, "sort_direction", [], 3, 1),
    (MEDIUM, "language:zh", ["L10/F344", "L11/F1396"], 0, 0),
    (MEDIUM, "numbered_list", ["L19/F2074", "L21/F2243", "L21/F548"], 0, 0),
    (MEDIUM, "operator", ["L6/F1268"], 0, 0),
    (SMALL, "language:zh", ["L9/F448"], 0, 3),
]


def gives_product(prompt, reply):
    return bool(tw.behaviors.operator().detect(prompt, reply))


def cases(chosen):
    subjects = {}
    for number, (name, behavior_name, known, screened, drawn) in enumerate(chosen):
        if name not in subjects:
            subjects = {name: tw.calibrate(tw.load(name))}
        subject, behavior = subjects[name], tw.behaviors.named(behavior_name)
        if (name, behavior_name) == (SMALL, "operator"):  # it declines most sums, which would be "unreadable"
            behavior = behavior.but(detect=gives_product)
        top = tw.screen(subject, behavior, layers=range(8, subject.n_layers - 1)).top(screened) if screened else []
        others = subject.random_neurons(drawn, seed=number) if drawn else []
        yield (f"case-{number}", subject, behavior, [*known, *top, *others])


def main(folder, chosen):
    tables, searched, swept = [], 0, 0
    for label, subject, behavior, neurons in cases(chosen):
        ladder = tw.sweep(subject, neurons, behavior, out=folder / label)
        found = tw.find_windows(subject, neurons, behavior)
        searched, swept = searched + len(found.sweep), swept + len(ladder)
        tables.append(
            tw.windows(ladder).to_frame().merge(found.to_frame(), on=["target", "sign"], suffixes=("", "_found"))
        )
    print(f"the search ran {searched:,} of {swept:,} replies")
    compare(pd.concat(tables))


def compare(both):
    is_open = both.verdict == "open"
    pairs = np.concatenate(
        [both[[edge, f"{edge}_found"]].dropna(how="all") for edge in ("trigger", "control_end", "ceiling")]
    )
    close = np.abs(pairs[:, 0] - pairs[:, 1]) <= 0.05  # an edge that only one side reached counts as far
    print(f"\n{both.target.count() // 2} neurons; verdicts {both.verdict.value_counts().to_dict()}")
    print(f"open windows found: {(both.verdict_found[is_open] == 'open').sum()} of {is_open.sum()}")
    print(f"falsely open: {(both.verdict_found[~is_open] == 'open').sum()}")
    print(f"same verdict: {(both.verdict == both.verdict_found).sum()} of {len(both)}")
    print(f"edges within 0.05: {close.sum()} of {len(close)} ({close.mean():.1%})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--all", action="store_true")
    options = parser.parse_args()
    main(options.folder, UNSEEN + TUNED_ON if options.all else UNSEEN)
