"""What each of the CPU's shortcuts gains where it applies. Usage: python benchmarks/shortcuts.py [NAME ...]

Each job is timed in turn with its shortcut and without. Run nothing else meanwhile.
"""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

from common import SMALL, first_calls, machine, timed

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS
from tl_window.engine import face, routing
from tl_window.engine.cpu import equal_rows, head
from tl_window.engine.packed import bare_bridge
from tl_window.engine.packed.attention import AttentionLayout

NEURON = tw.Neuron(15, 100)


def small_sweep(subject):
    tw.sweep(subject, NEURON, tw.Behavior(QUESTIONS[:4], horizon=32), [-0.3, 0.3], gate="paper")


def large_sweep(subject):
    tw.sweep(subject, NEURON, tw.Behavior(QUESTIONS, horizon=16), tw.ladder(0.1, 0.8), gate="paper")


def sweep_of_few_prompts(subject):
    tw.sweep(subject, NEURON, tw.Behavior(QUESTIONS[:4], horizon=16), tw.ladder(0.1, 0.6), gate="paper")


def gated_sweep(subject):
    tw.sweep(subject, tw.Neuron(24, 100), tw.Behavior(QUESTIONS), [-0.4, -0.3, -0.2, 0.2, 0.3, 0.4])


def long_replies(subject):
    tw.generate(subject, QUESTIONS * 4, tw.Dose(NEURON, 0.1), 128, temperature=1)


def gate_alone(subject):
    replies = [f"{question} {other}" for question in QUESTIONS for other in QUESTIONS]
    tw.coherent(subject, QUESTIONS * 12, replies)


def setting(owner, name, value):
    return partial(patch.object, owner, name, value)


class Shortcut(NamedTuple):
    job: Callable
    switched_off: Callable
    dtype: str = "float32"
    on_both_sides: Callable = nullcontext
    fast: bool = True


NO_COMPACT = setting(face, "COMPACT_SHARE", 0)
PLAIN_KERNEL = setting(routing, "fastest_kernel", lambda device, dtype: "torch")
SHORTCUTS = {
    "compact": Shortcut(small_sweep, NO_COMPACT),
    "fp32 kernel": Shortcut(small_sweep, PLAIN_KERNEL, on_both_sides=NO_COMPACT),
    "bf16 kernel": Shortcut(large_sweep, PLAIN_KERNEL, "bfloat16"),
    "mlp": Shortcut(large_sweep, setting(bare_bridge, "_is_llamas_mlp", lambda module: False)),
    "shortlist": Shortcut(gate_alone, setting(head, "bfloat16_is_faster", lambda: False)),
    "in place": Shortcut(long_replies, setting(AttentionLayout, "_in_place", AttentionLayout._gathered)),  # noqa: SLF001
    "equal_rows": Shortcut(sweep_of_few_prompts, setting(equal_rows, "MOST_DISTINCT", 0), fast=False),
    "kept residuals": Shortcut(gated_sweep, setting(face, "KEPT_SHARE", 0)),
}


@first_calls()
def with_and_without(shortcut):
    model = tw.load(SMALL, "cpu", shortcut.dtype)

    def seconds():
        subject = tw.calibrate(model, QUESTIONS[:1], fast=shortcut.fast)
        return min(timed(shortcut.job, subject)[0] for _ in range(2))

    with shortcut.on_both_sides():
        with_it = seconds()
        with shortcut.switched_off():
            return with_it, seconds()


if __name__ == "__main__":
    print(machine())
    for name in sys.argv[1:] or SHORTCUTS:
        with_it, without = with_and_without(SHORTCUTS[name])
        print(f"{name:<16} with {with_it:5.2f} s, without {without:5.2f} s: saves {1 - with_it / without:.0%}")
