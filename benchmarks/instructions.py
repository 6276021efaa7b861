"""`discover` from an instruction alone, and its detector against a regular expression on the replies that it ran.

Usage: python benchmarks/instructions.py [NAME ...] [--model NAME] [--dtype DTYPE]
"""

import pandas as pd
from common import MEDIUM, from_command_line, machine, timed
from discovery import ASKED

import tl_window as tw

INSTRUCTIONS = {name: ASKED[name] for name in ("story", "code", "bullets")} | {
    "list": ("Answer with a numbered list.", r"^\s*1[.)]\s+\S"),
    "json": ("Answer with a JSON object.", r'\{\s*"'),
}

if __name__ == "__main__":
    subject, names = from_command_line(__doc__, MEDIUM, list(INSTRUCTIONS))
    print(machine())
    for name in names:
        instruction, pattern = INSTRUCTIONS[name]
        seconds, found = timed(tw.discover, subject, tw.Behavior.from_instruction(instruction))
        by_regex = found.sweep.rescore(tw.behaviors.matching(pattern))
        ours, theirs = (sweep.to_frame().query("coherent").hit for sweep in (found.sweep, by_regex))
        both = set(found.controllers) & set(tw.windows(by_regex).controllers)
        print(
            found,
            pd.crosstab(theirs.rename("regex"), ours.rename("ratio")),
            f"{name}: they agree on {(ours == theirs).sum()} of {len(ours)} coherent dosed replies. "
            f"{len(found.controllers)} controllers in {seconds:.0f} s, of which the regex opens {len(both)}.\n",
            sep="\n",
            flush=True,
        )
        found.save(f"asked-{name}.parquet")
