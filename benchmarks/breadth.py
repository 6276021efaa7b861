"""A small sweep against the peer, and cases that each vary one thing, through Python and through the command.

Usage: python benchmarks/breadth.py [notebook] [python] [command] [hooked]
`hooked` needs TransformerLens 3.9. Run nothing else meanwhile.
"""

import gc
import inspect
import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from common import (
    GPT2,
    MIXTURE,
    OLMO,
    SMALL,
    SMOLLM3,
    hooked_transformer,
    machine,
    ours,
    peer_sweep,
    plain_model,
    timed,
    versus,
)
from transformers import AutoConfig

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS
from tl_window.model.calibration import GENERIC_PROMPTS

UNEVEN = [f"{'I have a question. ' * (i % 7)}{QUESTIONS[i % 12]}{' Be brief.' * (i % 5)}" for i in range(40)]
BATCH = 96


@dataclass
class Case:
    checkpoint: str = SMALL
    dtype: str = "float32"
    neurons: int = 1
    doses: tuple[float, ...] = (-0.4, 0.2, 0.4)
    prompts: int = 4
    horizon: int = 16
    depth: float = 0.5

    def targets(self):
        layer = int(self.depth * AutoConfig.from_pretrained(self.checkpoint).num_hidden_layers)
        return [tw.Neuron(layer, 100 + i, 3 if self.checkpoint == MIXTURE else None) for i in range(self.neurons)]


THIRTEEN_DOSES = tuple(round(0.07 * step - 0.45, 2) for step in range(13))
CASES = {
    "base": Case(),
    "128 tokens": Case(horizon=128),
    "30 neurons": Case(neurons=30),
    "40 prompts": Case(prompts=40),
    "early layer": Case(depth=0.05),
    "late layer": Case(depth=0.95),
    "bf16": Case(dtype="bfloat16"),
    "GPT-2": Case(GPT2),
    "OLMo-2-1B": Case(OLMO),
}
IN_PYTHON_ONLY = {
    "52 rows in bf16": Case(dtype="bfloat16", doses=THIRTEEN_DOSES),
    "Granite-3.1-1B-A400M": Case(MIXTURE),
    "SmolLM3-3B": Case(SMOLLM3),
}
HOOKS = {
    "the residual": "blocks.0.hook_resid_pre",
    "the neurons": "blocks.10.mlp.hook_post",
    "the pattern": "blocks.10.attn.hook_pattern",  # only the model's own forward pass has it
}


def loaded(case):
    return tw.calibrate(tw.load(case.checkpoint, dtype=case.dtype), GENERIC_PROMPTS[:2])


def in_python(name, case, subject, ours=ours):
    peer, targets = partial(peer_sweep, plain_model(subject)), case.targets()
    peer(subject, targets[:1], [0.1], ["Hi"], 2, BATCH)  # calibration has warmed up our side
    versus(name, subject, peer, targets, case.doses, UNEVEN[: case.prompts], case.horizon, size=BATCH, ours=ours)


def hook_on(point, subject):
    return subject.model.hooks(fwd_hooks=[(point, lambda values, hook: values * 1)])


def under_a_new_hook(point, subject, *work):
    """The first call under a hook also pays for its checks."""
    with hook_on(point, subject):
        return ours(subject, *work)


def notebook():
    subject, case = loaded(Case()), Case(doses=THIRTEEN_DOSES)
    for name, point in HOOKS.items():
        in_python(f"52 rows, a new hook on {name}", case, subject, partial(under_a_new_hook, point))
        with hook_on(point, subject):
            tw.generate(subject, UNEVEN[: case.prompts], horizon=case.horizon)
            in_python("  and a later call", case, subject)
    again = inspect.unwrap(ours)
    for name, case in (("prompts seen before", Case()), ("prompts seen before, 128 tokens", Case(horizon=128))):
        again(subject, [tw.Neuron(3, 3)], [0.1], UNEVEN[: case.prompts], case.horizon)
        in_python(name, case, subject, again)


def python():
    for name, case in (CASES | IN_PYTHON_ONLY).items():
        gc.collect()  # the last model
        in_python(name, case, loaded(case))


def hooked():
    in_python("HookedTransformer", Case(), tw.calibrate(hooked_transformer(SMALL)))


def command():
    """Whole processes, from start to exit. The command also applies the default gate."""
    for name, case in CASES.items():
        targets, prompts = case.targets(), UNEVEN[: case.prompts]
        with tempfile.TemporaryDirectory() as folder:
            behavior, job = Path(folder, "behavior.toml"), Path(folder, "job.json")
            behavior.write_text(f"prompts = {json.dumps(prompts)}\nhorizon = {case.horizon}\n")
            where = {"layer": targets[0].layer, "neurons": [target.index for target in targets]}
            work = {"doses": case.doses, "prompts": prompts, "horizon": case.horizon, "size": BATCH}
            model = {"checkpoint": case.checkpoint, "dtype": case.dtype, "generic": GENERIC_PROMPTS}
            job.write_text(json.dumps(model | where | work))
            options = [f"--model={case.checkpoint}", f"--dtype={case.dtype}", f"--behavior={behavior}", "--device=cpu"]
            sweep = ["-m", "tl_window", "sweep", *map(str, targets), *options, *(f"--g={g}" for g in case.doses)]
            sides, runs = (sweep, [Path(__file__).with_name("peer.py"), job]), []
            while len(runs) < 3 and sum(map(sum, runs)) < 25:
                run = partial(timed, subprocess.run, check=True, capture_output=True)
                runs.append([run([sys.executable, *side])[0] for side in sides])
        mine, theirs = map(min, zip(*runs, strict=True))
        print(f"{name:<36} command {mine:6.1f} s  script {theirs:6.1f} s  {theirs / mine:4.1f}x", flush=True)


if __name__ == "__main__":
    print(machine())
    for section in sys.argv[1:] or ["notebook", "python", "command"]:
        globals()[section]()
