"""How time and peak memory grow with the job. Usage: python benchmarks/scaling.py

Each case has a process of its own, since one that has grown before would hide its growth.
"""

import multiprocessing
import threading

import psutil
from common import SMALL, machine, timed

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS


def measure(call, megabytes, neurons, prompts, filler=0, horizon=16):
    subject = tw.calibrate(tw.load(SMALL, "cpu"), QUESTIONS[:1], memory=megabytes * 1e6)
    texts = [f"{100 + i}. {'I have a question. ' * filler}{QUESTIONS[i % 12]}" for i in range(prompts)]
    behavior = tw.Behavior(texts, margin=tw.Margin("1", "The"), horizon=horizon)
    targets = [tw.Neuron(15, i) for i in range(neurons)]
    jobs = {
        "sweep": lambda: tw.sweep(subject, targets, behavior, [0.3]),
        "attribute": lambda: tw.attribute(subject, behavior, targets),
    }
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    seconds, _ = timed(jobs[call])
    done.set()
    about = (
        f"{call}, {neurons} neurons, {prompts} prompts of {subject.tokens(texts).shape[1]} tokens, horizon {horizon}"
    )
    print(f"{about}: {seconds:.1f} s, grew {(max(sizes) - sizes[0]) / 1e6:.0f} of {megabytes} MB", flush=True)


CASES = [
    ("sweep", 500, 3, 12),
    ("sweep", 500, 30, 12),
    ("sweep", 500, 3, 120),
    ("sweep", 100, 3, 48),
    ("sweep", 500, 1, 12, 200),
    ("sweep", 200, 3, 12, 0, 128),
    ("attribute", 500, 16, 12),
]

if __name__ == "__main__":
    print(machine())
    for case in CASES:
        worker = multiprocessing.get_context("spawn").Process(target=measure, args=case)
        worker.start()
        worker.join()
