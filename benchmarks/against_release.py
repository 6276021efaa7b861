"""Controllers a minute, by `tl-window discover` here and in an earlier commit. Run nothing else meanwhile.

Usage: python benchmarks/against_release.py FOLDER [BEHAVIOR ...]
FOLDER holds that commit: mkdir FOLDER && git archive 7dc6ec4 | tar -x -C FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from common import machine
from discovery import ASKED

import tl_window as tw

BEHAVIORS = ["operator", "numbered_list", "language:zh", "bullets", "story"]


class Run(NamedTuple):
    controllers: int
    seconds: float
    first_news: float | None


def behavior_option(name, folder):
    """A built-in name, or a file that both commits can read."""
    if name not in ASKED:
        return name
    instruction, pattern = ASKED[name]
    behavior, path = tw.Behavior.from_instruction(instruction), Path(folder, f"{name}.toml")
    prompts, with_it, without_it, regex = map(json.dumps, (behavior.prompts, *behavior.contrast, pattern))
    path.write_text(f"prompts = {prompts}\nregex = {regex}\n[contrast]\nwith_it = {with_it}\nwithout_it = {without_it}")
    return path


def discover(checkout, name):
    """The whole command, with its defaults. Each commit is the judge of its own controllers."""
    environment = {key: value for key, value in os.environ.items() if key != "TQDM_DISABLE"}
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--behavior={behavior_option(name, folder)}", f"--out={folder}/run"]
        command, start = [sys.executable, "-m", "tl_window", "discover", *options], time.perf_counter()
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=checkout, env=environment, **pipes) as process:
            news = [time.perf_counter() - start for line in process.stderr if "shows the behaviour" in line]
        seconds = time.perf_counter() - start
        table = pd.read_csv(f"{folder}/run/windows.csv")
    return Run(table.target[table.verdict == "open"].nunique(), seconds, min(news, default=None))


def per_minute(runs):
    return 60 * sum(run.controllers for run in runs) / sum(run.seconds for run in runs)


if __name__ == "__main__":
    release, *names = sys.argv[1:]
    print(machine())
    ours, theirs = [], []
    for name in names or BEHAVIORS:
        ours.append(discover(Path(tw.__file__).parents[1], name))
        theirs.append(discover(release, name))
        print(f"{name}: here {ours[-1]}; then {theirs[-1]}", flush=True)
    print(f"controllers a minute: here {per_minute(ours):.2f}, then {per_minute(theirs):.2f}")
