"""Each feature's time on some input, and on ten times as much. Usage: python benchmarks/features.py [FEATURE ...]

Run nothing else meanwhile.
"""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

from common import SMALL, first_calls, machine, timed
from inputs import made_up_sweep, questions

import tl_window as tw

NEURON, DOSES = tw.Neuron(17, 321), [-0.5, 0.5]
FOLDER = tempfile.TemporaryDirectory()


def chinese(prompts=4):
    return tw.behaviors.language("zh").but(prompts=questions(prompts), horizon=12)


def neurons(n):
    return [tw.Neuron(8 + i % 20, 300 + i) for i in range(n)]


def has_an_e(reply):
    """A stand-in for a refusal, since the small model declines nothing."""
    return "e" in reply


def saved(n):
    path = Path(FOLDER.name, f"{n}.parquet")
    made_up_sweep(n).save(path)
    return path


def prompt_file(n):
    path = Path(FOLDER.name, f"{n}.txt")
    path.write_text("\n".join(questions(n)))
    return path


def with_a_model(subject):
    """For each feature: how much of what it is given at first, and its call for `n` of those."""

    def call(function, *args, **options):
        return partial(function, subject, *args, **options)

    few, dose = chinese(), tw.Dose(NEURON, 0.3)
    unsearched = few.but(detect=None)  # with a detector, a study first searches its targets' windows
    return {
        "discover": (8, "prompts", lambda n: call(tw.discover, chinese(n), k=2, layers=range(10, 14), effort=0.2)),
        "scan": (40, "neurons", lambda n: call(tw.scan, few, 17, range(n), keep=2)),
        "compare": (1, "picks", lambda n: call(tw.compare, chinese(6), n, ["gradient", "screen"])),
        "find_windows": (1, "neurons", lambda n: call(tw.find_windows, neurons(n), few)),
        "sweep": (12, "prompts", lambda n: call(tw.sweep, NEURON, chinese(n), DOSES)),
        "sampling": (4, "draws", lambda n: call(tw.sweep, NEURON, few, DOSES, temperature=1, samples=n)),
        "generate": (40, "tokens", lambda n: call(tw.generate, questions(12), dose, n, temperature=1)),
        "coherent": (60, "replies", lambda n: call(tw.coherent, questions(n), questions(n)[::-1])),
        "screen": (8, "pairs", lambda n: call(tw.screen, few.but(contrast=(questions(n, "Be brief."), questions(n))))),
        "attribute": (2, "neurons", lambda n: call(tw.attribute, few, neurons(n))),
        "describe": (100, "texts", lambda n: call(tw.describe, NEURON, questions(n), horizon=8)),
        "ablate": (6, "prompts", lambda n: call(tw.ablate, NEURON, few, prompts=questions(n, "Answer in Chinese."))),
        "capability": (1, "doses", lambda n: call(tw.capability, [tw.Dose(own, 0.3) for own in neurons(n)])),
        "find_ceilings": (1, "neurons", lambda n: call(tw.find_ceilings, neurons(n), few)),
        "drive_curve": (1, "neurons", lambda n: call(tw.drive_curve, neurons(n), DOSES)),
        "release": (4, "prompts", lambda n: call(tw.release, NEURON, chinese(n), 0.5, after=4)),
        "durations": (3, "prompts", lambda n: call(tw.durations, NEURON, chinese(n), DOSES, held=[2, 6])),
        "random_controls": (1, "controls", lambda n: call(tw.random_controls, NEURON, few, n)),
        "write_geometry": (2, "neurons", lambda n: call(tw.write_geometry, unsearched, neurons(n))),
        "margin_curves": (1, "neurons", lambda n: call(tw.margin_curves, unsearched, neurons(n), steps=4)),
        "audit": (2, "prompts", lambda n: call(tw.audit, NEURON, questions(n), g=DOSES, horizon=12, refuses=has_an_e)),
    }


def report(n):
    return partial(tw.plot.report, tw.windows(made_up_sweep(n)), Path(FOLDER.name, "report.html"))


WITHOUT_A_MODEL = {
    "windows": (40, "targets", lambda n: partial(tw.windows, made_up_sweep(n))),
    "windows, prompts": (10_000, "prompts", lambda n: partial(tw.windows, made_up_sweep(1, n))),
    "rescore": (40, "targets", lambda n: partial(made_up_sweep(n).rescore, lambda prompt, reply: "yes" in reply)),
    "report": (40, "targets", report),
    "save": (40, "targets", lambda n: partial(made_up_sweep(n).save, Path(FOLDER.name, "sweep.parquet"))),
    "read": (40, "targets", lambda n: partial(tw.read, saved(n))),
    "read_prompts": (10_000, "prompts", lambda n: partial(tw.read_prompts, prompt_file(n))),
}


def seconds(call):
    """The best of up to three runs, as many as start within five seconds."""
    runs = []
    while len(runs) < 3 and sum(runs) < 5:
        runs.append(timed(call)[0])
    return min(runs)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(machine())
    features = with_a_model(tw.calibrate(tw.load(SMALL))) | WITHOUT_A_MODEL
    for name in sys.argv[1:] or features:
        n, unit, call_for = features[name]
        with first_calls():
            small, large = seconds(call_for(n)), seconds(call_for(10 * n))
        print(
            f"{name:<17} {n:>6} {unit:<8} {small:6.2f} s; ten times: {large:6.2f} s, {large / small:4.1f}x", flush=True
        )
