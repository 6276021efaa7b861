"""A sweep on a real mixture of experts, against transformers `generate` with a hook at its best batch size.

Usage: python benchmarks/experts.py [DTYPE]. Run nothing else meanwhile; in fp32 it holds 11 GB of weights.
"""

import sys

from common import MIXTURE, machine, ours, peer_sweep, plain_model, timed

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS

if __name__ == "__main__":
    subject = tw.calibrate(tw.load(MIXTURE, dtype=sys.argv[1] if sys.argv[1:] else None))
    model = plain_model(subject)
    work = [tw.Neuron(12, 40, expert=3)], tw.ladder(0.075, 0.9), QUESTIONS, 32
    print(machine(), subject, sep="\n")
    mine, replies = timed(ours, subject, *work)
    print(f"ours: {len(replies)} replies in {mine:.1f} s", flush=True)
    for size in (300, 150, 100):
        theirs, expected = timed(peer_sweep, model, subject, *work, size)
        same = sum(a == b for a, b in zip(replies, expected, strict=True))
        print(f"peer, {size} rows a batch: {theirs:.1f} s, {theirs / mine:.1f}x; same {same}", flush=True)
