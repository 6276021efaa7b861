"""`discover` against a census: every neuron and sign probed, and windows for the best 200.

Usage: python benchmarks/census.py [BEHAVIOR ...] [--model NAME] [--dtype DTYPE]
"""

import numpy as np
from common import SMALL, from_command_line, machine, timed

import tl_window as tw
from tl_window.core.batching import even_batches
from tl_window.core.targets import both_signs
from tl_window.jobs.verification import verify
from tl_window.measure.experiments import Experiment
from tl_window.model.features import neurons_of
from tl_window.ranking.examples import contrast_replies
from tl_window.ranking.probes import example_shares, margin_shares, probe_dose
from tl_window.ranking.shortlists import clues_of, margins_on

WINDOWS = 200
STRONG = 0.75


def census(subject, behavior):
    """It uses none of `discover`'s cheap scores, and no pilots."""
    experiment, neurons = Experiment.of(subject, behavior, "census", cut_loops=True), neurons_of(subject)
    clues = clues_of(experiment, contrast_replies(experiment), margins_on(experiment, behavior.contrast[1]))
    # The probe reads an example, or the margin if the model gives none.
    probe, read = (example_shares, clues.examples[:1]) if clues.examples else (margin_shares, clues.margins[:2])
    branches, g = both_signs(neurons.targets(list(neurons.ids))), probe_dose(subject)
    shares = np.concatenate([probe(subject, read, own, g, in_question=False) for own in even_batches(branches, 8192)])
    return verify(experiment, experiment.baseline(), [branches[i] for i in np.argsort(-shares)[:WINDOWS]], 3)


def strong(found):
    return set(found.to_frame().query(f"verdict == 'open' and peak >= {STRONG}").target)


if __name__ == "__main__":
    subject, names = from_command_line(__doc__, SMALL, ["numbered_list", "language:zh"])
    print(machine())
    for name in names:
        behavior = tw.behaviors.named(name)
        (ours, found), (theirs, everything) = timed(tw.discover, subject, behavior), timed(census, subject, behavior)
        known = strong(everything)
        print(
            f"{name}: the census has {len(everything.controllers)} controllers, {len(known)} of them strong, "
            f"in {theirs:.0f} s. discover has {len(known & set(found.controllers))} of those, and "
            f"{len(strong(found) - known)} other strong ones, in {ours:.0f} s ({ours / theirs:.2f} of the time).",
            flush=True,
        )
        for kind, result in (("discover", found), ("census", everything)):
            result.save(f"{kind}-{name.replace(':', '-')}.parquet")
