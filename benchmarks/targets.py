"""Neurons, SAE features and steering vectors side by side: their windows, and whether one forecast fits them all.

Usage: python benchmarks/targets.py SAES [BEHAVIOR ...], where train_saes.py wrote the folder SAES.
"""

import random
import sys
from pathlib import Path

import pandas as pd
from common import SMALL, machine, timed
from discovery import behavior_for

import tl_window as tw
from tl_window.model.peers import random_directions

VECTOR_LAYERS = (4, 8, 12, 15, 18, 22, 26)
BANDS = (range(4, 12), range(8, 23), range(18, 27))
COLUMNS = ["target", "sign", "verdict", "trigger", "control_end", "ceiling", "peak", "on_topic", "sample"]


def steering_vectors(subject, behavior):
    """The mean difference at single layers, and over bands of them."""
    everywhere = tw.mean_difference(subject, behavior, range(subject.n_layers)).vectors

    def at(layers):
        return tw.Direction({layer: everywhere[layer] for layer in layers}, name=behavior.name)

    return [at([layer]) for layer in VECTOR_LAYERS], [at(band) for band in BANDS]


def compare_windows(subject, behavior, saes, vectors, bands):
    searches = {
        "neurons": lambda: tw.discover(subject, behavior),
        "SAE features": lambda: tw.discover(subject, behavior, among=saes),
        "vectors at one layer": lambda: tw.find_windows(subject, vectors, behavior),
        "vectors over a band": lambda: tw.find_windows(subject, bands, behavior),
    }
    for kind, search in searches.items():
        seconds, found = timed(search)
        print(f"\n{behavior.name}, {kind}: {len(found.controllers)} controllers in {seconds:.0f} s")
        print(found.best().reset_index()[COLUMNS].head(8).to_string(max_colwidth=50, float_format="%.2f"), flush=True)


def forecast_errors(subject, kinds):
    """A forecast is fitted to 24 random neurons, and commits before any other ceiling is measured."""
    forecast = tw.fit_ceiling(subject)
    print(f"\n{forecast.summary()}")
    rows = []
    for kind, targets in kinds.items():
        scored = forecast.commit(targets).score(tw.find_ceilings(subject, targets))
        table = scored.to_frame()
        about = {"kind": kind, "ceiling": table.ceiling.median(), "bias": (table.predicted - table.ceiling).mean()}
        rows.append(about | scored.errors)
    print(pd.DataFrame(rows).to_string(index=False, float_format="%.3f"))


if __name__ == "__main__":
    print(machine())
    subject = tw.calibrate(tw.load(SMALL))
    saes = [tw.Features.from_sae(folder) for folder in sorted(Path(sys.argv[1]).iterdir())]
    rng = random.Random(0)
    kinds = {
        "other random neurons": subject.random_neurons(12, seed=1, avoid=subject.random_neurons(24, seed=0)),
        "random directions": [
            random_directions(subject, tw.Neuron(layer, 0), layer)[-1] for layer in range(3, subject.n_layers, 3)
        ],
        "random SAE features": [sae[number] for sae in saes for number in rng.sample(range(len(sae)), 4)],
        "vectors at one layer": [],
        "vectors over a band": [],
    }
    for name in sys.argv[2:] or ["language:zh", "story"]:
        behavior = behavior_for(name, subject)
        vectors, bands = steering_vectors(subject, behavior)
        compare_windows(subject, behavior, saes, vectors, bands)
        kinds["vectors at one layer"] += vectors
        kinds["vectors over a band"] += bands
    forecast_errors(subject, kinds)
