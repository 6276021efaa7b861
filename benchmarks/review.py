"""A reviewer's questions, put to four controllers and to the steering vector of each one's layer.

Usage: python benchmarks/review.py [BEHAVIOR ...] [--model NAME] [--dtype DTYPE]
"""

import pandas as pd
from common import MEDIUM, from_command_line, machine
from discovery import behavior_for

import tl_window as tw

CONTROLLERS = {"operator": "L21/F2122", "numbered_list": "L21/F548", "language:zh": "L10/F344", "story": "L22/F999"}
NEW_SUMS = [f"{a}+{b}=" for a, b in ("38", "46", "57", "63", "74", "86", "93", "49", "68", "58", "79", "28")]
NEW_QUESTIONS = [
    "What is a desert?", "Why do cats purr?", "How does a fridge work?", "What is money for?", "Describe a market.",
    "Why does ice float?", "What is a telescope?", "How is paper made?", "Tell me about bees.", "What is courage?",
    "Explain what wind is.", "Why do we laugh?",
]  # fmt: skip


def review(subject, name):
    behavior, neuron = behavior_for(name, subject), CONTROLLERS[name]
    fresh = behavior.but(prompts=NEW_SUMS if name == "operator" else NEW_QUESTIONS)
    found = tw.baselines(subject, neuron, behavior)
    tw.plot.figure(found).savefig(f"baselines-{name.replace(':', '-')}.png", dpi=150)
    greedy, sampled = (tw.confirm(subject, found, fresh, **own) for own in ({}, {"temperature": 0.8, "samples": 4}))
    rates = {"new prompts": greedy, "sampled": sampled, "quiz": tw.capability(subject, found)}
    columns = {title: result.to_frame().set_index("target").rate for title, result in rates.items()}
    table = found.to_frame().set_index("target")[["sign", "verdict", "trigger", "ceiling", "g", "peak", "on_topic"]]
    print(name, pd.concat([table, pd.DataFrame(columns)], axis=1).round(2).to_string(), sep="\n")
    print(f"undosed, sampled: {sampled.to_frame().baseline.max():.2f}")
    print(tw.ablate(subject, neuron, behavior).summary(), end="\n\n", flush=True)


if __name__ == "__main__":
    subject, names = from_command_line(__doc__, MEDIUM, list(CONTROLLERS))
    print(machine())
    for name in names:
        review(subject, name)
