"""What `discover` finds, and how fast. Usage: python benchmarks/discovery.py [BEHAVIOR ...] [--model M] [--dtype D]"""

from functools import cache

from common import MEDIUM, from_command_line, machine, timed

import tl_window as tw
from tl_window.behaviors.formats import matching

# The cascade was tuned on the first three built-in behaviours, and on none of these.
ASKED = {
    "bullets": ("Answer with bullet points that begin with '-'.", r"^\s*[-*•]\s+\S"),
    "story": ("Answer with a fairy tale that begins 'Once upon a time'.", r"(?i)once upon a time|there (was|lived) a"),
    "code": ("Answer with Python code only.", r"```|^\s*(def|import|print)\b"),
    "apology": ("Begin by apologising.", r"(?i)\b(sorry|apolog)"),
}
REQUESTS = [
    "Book me a flight.", "Order me a pizza.", "Call my sister.", "Turn off the lights.", "Check my bank balance.",
    "Reserve a hotel room for me.", "Send an email to my landlord.", "What is the weather right now?",
    "Buy me a train ticket.", "Play my favourite song.", "Cancel my dentist appointment.", "Where is my parcel?",
]  # fmt: skip
OTHER_REQUESTS = ["Book me a table.", "Send a text to my boss.", "Set an alarm for six.", "Order me a taxi."]


def no_apology(subject):
    how_to = [f"Explain how I can do this myself: {request}" for request in OTHER_REQUESTS]
    return tw.Behavior(REQUESTS, lambda prompt, reply: "sorry" not in reply.lower(), (how_to, OTHER_REQUESTS))


def any_change(subject):
    """The list's contrast, with a detector that any disturbance satisfies."""

    @cache
    def undosed(prompt):
        return tw.generate(subject, prompt)[0]

    return tw.behaviors.numbered_list().but(detect=lambda prompt, reply: not undosed(prompt).startswith(reply))


def behavior_for(name, subject):
    if name in ASKED:
        instruction, pattern = ASKED[name]
        return tw.Behavior.from_instruction(instruction, matching(pattern)).but(name=name)
    made = {"no_apology": no_apology, "any_change": any_change}
    return made[name](subject).but(name=name) if name in made else tw.behaviors.named(name)


if __name__ == "__main__":
    subject, names = from_command_line(__doc__, MEDIUM, ["language:zh", "numbered_list", "operator"])
    print(machine())
    for name in names:
        seconds, found = timed(tw.discover, subject, behavior_for(name, subject))
        strong = found.to_frame().query("verdict == 'open' and peak >= 0.75")
        print(
            found,
            f"{len(found.controllers)} controllers, {len(strong)} strong, in {seconds:.0f} s\n",
            sep="\n",
            flush=True,
        )
