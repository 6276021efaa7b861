"""How time and peak memory grow with the job. Usage: python benchmarks/scaling.py

Each case has a process of its own, since one that has grown before would hide its growth.
"""

import multiprocessing
import threading

import psutil
from common import SMALL, machine, timed
from inputs import made_up_sweep

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS


def growth(call):
    """Seconds taken, and by how many MB the process grew at most."""
    process, done = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    seconds, _ = timed(call)
    done.set()
    return f"{seconds:.1f} s, grew {(max(sizes) - sizes[0]) / 1e6:.0f}"


def measure(call, megabytes, neurons, prompts, filler=0, horizon=16):
    subject = tw.calibrate(tw.load(SMALL, "cpu"), QUESTIONS[:1], memory=megabytes * 1e6)
    texts = [f"{100 + i}. {'I have a question. ' * filler}{QUESTIONS[i % 12]}" for i in range(prompts)]
    behavior = tw.Behavior(texts, margin=tw.Margin("1", "The"), horizon=horizon)
    targets = [tw.Neuron(15, i) for i in range(neurons)]
    jobs = {
        "sweep": lambda: tw.sweep(subject, targets, behavior, [0.3]),
        "attribute": lambda: tw.attribute(subject, behavior, targets),
    }
    about = f"{neurons} neurons, {prompts} prompts of {max(map(len, subject.encode(texts)))} tokens, horizon {horizon}"
    print(f"{call}, {about}: {growth(jobs[call])} of {megabytes} MB", flush=True)


def measure_windows(prompts):
    sweep = made_up_sweep(1, prompts)
    print(f"windows, {prompts} prompts, {len(sweep)} replies: {growth(lambda: tw.windows(sweep))} MB", flush=True)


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
    for target, args in [(measure_windows, [100_000]), *((measure, case) for case in CASES)]:
        worker = multiprocessing.get_context("spawn").Process(target=target, args=args)
        worker.start()
        worker.join()
