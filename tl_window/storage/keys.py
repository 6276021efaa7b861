"""The keys under which replies and scores are kept: whatever determines them, and nothing else."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import xxhash

from tl_window.core.doses import Dose, Pin
from tl_window.core.replies import Reply, StopReason, Tokens


def digest(*values: object) -> str:
    """A key for values that JSON can hold."""
    return xxhash.xxh3_128_hexdigest(json.dumps(values).encode())


@dataclass(frozen=True)
class CallKeys:
    """Where in a store one call's work is: the digests of its prompts' ids, its gate's key, and its `loop_length`.

    Under hooks of the user's, `hooks` is a key that no other call has, for the scores that come from the model.
    """

    prompts: list[str]
    gate: str
    loop_length: int
    hooks: str = ""


class DoseKey(NamedTuple):
    """A dose as plain values. The `amount` is in budgets, or raw where the mode is `raw pin`."""

    target: str
    mode: str
    amount: float
    start: int | None = None
    stop: int | None = None
    positions: Sequence[int] = ()

    @classmethod
    def of(cls, dose: Dose | Pin) -> "DoseKey":
        start, stop = (None if step is None else int(step) for step in (dose.start, dose.stop))
        if isinstance(dose, Pin):
            return cls(dose.target.key, "raw pin", dose.value, start, stop, dose.positions or ())
        return cls(dose.target.key, dose.mode, dose.g, start, stop, dose.positions or ())


def doses_as_text(doses: Iterable[DoseKey]) -> str:
    """A dose that names no positions leaves out that last field."""
    return json.dumps([dose if dose.positions else dose[:-1] for dose in doses])


def doses_from_text(text: str) -> list[DoseKey]:
    return [DoseKey(*values) for values in json.loads(text)]


class ReplyKey(NamedTuple):
    """What determines a reply of one calibrated model. `prompt` is the digest of its ids, and `doses` is JSON.

    `loop_length` is the loop at which the reply may be cut short, or 0 if it must run to its end. `sampling` is
    empty for a greedy reply.
    """

    prompt: str
    doses: str
    horizon: int
    loop_length: int = 0
    draw: int = 0
    opening: Tokens = ()
    sampling: str = ""

    def digest(self) -> str:
        without_sampling = self[:-1]
        return digest(self if self.sampling else without_sampling)

    def uncut(self) -> "ReplyKey":
        return self._replace(loop_length=0)


def score_key(scorer: str, prompt: str, reply: Reply) -> str:
    """The key of one scorer's verdict on a reply. Equal texts share it, whatever their doses."""
    cut_by_fault = reply.stop if reply.stop in (StopReason.COLLAPSE, StopReason.NON_FINITE) else None
    return digest(scorer, prompt, reply.text, cut_by_fault)
