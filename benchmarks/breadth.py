"""A small sweep against the peer, and cases that each vary one thing, through Python and through the command.

Usage: python benchmarks/breadth.py [python] [command] [hooked]
`hooked` needs TransformerLens 3.9. Run nothing else meanwhile.
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from functools import lru_cache, partial
from pathlib import Path

from common import GPT2, LARGE, SMALL, hooked_transformer, machine, ours, peer_sweep, plain_model, timed, versus
from transformers import AutoConfig

import tl_window as tw
from tl_window.behaviors.questions import QUESTIONS
from tl_window.model.calibration import GENERIC_PROMPTS

UNEVEN = [f"{'I have a question. ' * (i % 7)}{QUESTIONS[i % 12]}{' Be brief.' * (i % 5)}" for i in range(120)]
DOSES, BATCH = [-0.4, 0.2, 0.4], 96


@dataclass
class Case:
    checkpoint: str = SMALL
    dtype: str = "float32"
    neurons: int = 1
    prompts: int = 4
    horizon: int = 16
    depth: float = 0.5

    def targets(self):
        layer = int(self.depth * AutoConfig.from_pretrained(self.checkpoint).num_hidden_layers)
        return [tw.Neuron(layer, 100 + i) for i in range(self.neurons)]


CASES = {
    "base": Case(),
    "100 neurons": Case(neurons=100),
    "120 prompts": Case(prompts=120),
    "256 tokens": Case(horizon=256),
    "early layer": Case(depth=0.05),
    "late layer": Case(depth=0.95),
    "bf16": Case(dtype="bfloat16"),
    "GPT-2": Case(GPT2),
    "SmolLM2-1.7B": Case(LARGE),
}


@lru_cache(1)
def loaded(checkpoint, dtype):
    return tw.calibrate(tw.load(checkpoint, dtype=dtype))


def in_python(name, case, subject):
    peer, targets = partial(peer_sweep, plain_model(subject)), case.targets()
    for warm_up in (ours, partial(peer, size=BATCH)):
        warm_up(subject, targets[:1], [0.1], UNEVEN[:1], 2)
    versus(name, subject, peer, targets, DOSES, UNEVEN[: case.prompts], case.horizon, size=BATCH)


def python():
    subject = loaded(SMALL, "float32")
    with subject.model.hooks(fwd_hooks=[("blocks.0.hook_resid_pre", lambda resid, hook: resid)]):
        in_python("a user's hook attached", Case(), subject)
    for name, case in CASES.items():
        in_python(name, case, loaded(case.checkpoint, case.dtype))
    loaded.cache_clear()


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
            work = {"doses": DOSES, "prompts": prompts, "horizon": case.horizon, "size": BATCH}
            model = {"checkpoint": case.checkpoint, "dtype": case.dtype, "generic": GENERIC_PROMPTS}
            job.write_text(json.dumps(model | where | work))
            options = [f"--model={case.checkpoint}", f"--dtype={case.dtype}", f"--behavior={behavior}", "--device=cpu"]
            sweep = ["-m", "tl_window", "sweep", *map(str, targets), *options, *(f"--g={g}" for g in DOSES)]
            sides, runs = (sweep, [Path(__file__).with_name("peer.py"), job]), []
            while len(runs) < 3 and sum(map(sum, runs)) < 45:
                run = partial(timed, subprocess.run, check=True, capture_output=True)
                runs.append([run([sys.executable, *side])[0] for side in sides])
        mine, theirs = map(min, zip(*runs, strict=True))
        print(f"{name:<36} command {mine:6.1f} s  script {theirs:6.1f} s  {theirs / mine:4.1f}x", flush=True)


if __name__ == "__main__":
    print(machine())
    for section in sys.argv[1:] or ["python", "command"]:
        globals()[section]()
