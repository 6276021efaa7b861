"""Replies under doses, gated and scored: what every experiment is made of."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from tl_window.behaviors.behavior import Behavior, Detector, detect_all, identify
from tl_window.core.checks import check_rows
from tl_window.core.doses import Dose, Pin
from tl_window.core.prompts import as_prompts
from tl_window.core.stats import wilson
from tl_window.engine.rows import Known, Row
from tl_window.model.subject import Subject
from tl_window.scoring.degeneration import is_stuck
from tl_window.scoring.gates import Gate, Pair, by_model, by_text, check_gate
from tl_window.storage.store import Record


def generate(
    subject: Subject,
    prompts: object,
    doses: object = (),
    horizon: int = 32,
    *,
    opening: str = "",
    system: str | None = None,
) -> list[str]:
    """Each prompt's greedy reply of up to `horizon` tokens, under a `Dose`, a `Pin`, or a list that act at once.

    `opening` is forced at the start of every reply, and counts toward the horizon.
    """
    given = tuple(doses) if isinstance(doses, Iterable) else (doses,)
    if not all(isinstance(dose, Dose | Pin) for dose in given):
        raise TypeError(f'{doses!r:.80} is not a dose. Pass tw.Dose("L21/F2122", g=-0.4), a tw.Pin, or a list of them.')
    lab = Lab(subject, Behavior(as_prompts(prompts), horizon=horizon, system=system), "paper")  # nothing is judged
    forced = subject.engine.codec.encode(opening)
    records = lab.roll([Trial(i, given, forced) for i in range(len(lab.ids))])
    if any(record["stop"] == "non-finite" for record in records):
        raise FloatingPointError(
            "The model's logits were not finite under these doses. Lower them, or use a wider dtype."
        )
    return [record["reply"] for record in records]


@dataclass(frozen=True)
class Trial:
    """One of a behaviour's prompts, by number, under some doses."""

    prompt: int
    doses: tuple[Dose | Pin, ...] = ()
    opening: tuple[int, ...] = ()


class Lab:
    """Runs trials of one behaviour. With `give_up`, a reply that is stuck in a loop is cut short."""

    def __init__(self, subject: Subject, behavior: Behavior, gate: Gate = "default", give_up: bool = False) -> None:
        check_gate(gate)
        self.subject, self.behavior, self.gate = subject, behavior, gate
        self.ids = subject.encode(behavior.prompts, behavior.horizon, behavior.system)
        # Only the default gate is sure to fail a loop.
        self._give_up = partial(is_stuck, behavior.horizon) if give_up and gate == "default" else None
        self._verdicts: dict[Pair, bool] = {}
        self._known: dict[Pair, Known] = {}  # from the last `roll`, for the gate

    def settings(self, call: str, **more: Any) -> dict[str, Any]:
        """What a result keeps of how it was made."""
        gate = self.gate if isinstance(self.gate, str) else identify(self.gate)
        return self.subject.settings(self.behavior, call=call, gate=gate, **more)

    def run(self, trials: Sequence[Trial]) -> list[Record]:
        """`roll`, then `judge`."""
        return self.judge(trials, self.roll(trials))

    def roll(self, trials: Sequence[Trial]) -> list[Record]:
        """For each trial its `reply`, why it stopped, the measured `cosine` with its first dose's write, and
        the `cuts` at which its tokens end."""
        subject, codec, horizon = self.subject, self.subject.engine.codec, self.behavior.horizon
        if any(len(trial.opening) >= horizon for trial in trials):
            raise ValueError(f"The forced opening fills the horizon of {horizon} tokens. Raise the horizon.")
        edits = {
            doses: (subject.writes(doses), subject.write(Dose(doses[0].target, 1)) if doses else None)
            for doses in dict.fromkeys(trial.doses for trial in trials)
        }
        rows = [Row(self.ids[t.prompt], edits[t.doses][0], t.opening, probe=edits[t.doses][1]) for t in trials]
        records, self._known = [], {}
        rollouts = subject.engine.rollout(rows, horizon, self._give_up, keep=self.gate == "default")
        for row, rollout in zip(rows, rollouts, strict=True):
            reply = codec.reply(row.prompt, rollout.tokens)
            if rollout.known and rollout.stop != "non-finite":
                self._known[row.prompt, reply] = rollout.known
            cuts = codec.cuts(reply, rollout.tokens)
            records.append({"reply": reply, "cosine": rollout.cosine, "stop": rollout.stop, "cuts": cuts})
        return records

    def judge(self, trials: Sequence[Trial], records: Sequence[Record]) -> list[Record]:
        """The records with whether each is `coherent`. An overflow says nothing about that, and gets None."""
        settled = {"collapse": False, "non-finite": None}
        asked = [(t.prompt, r["reply"]) for t, r in zip(trials, records, strict=True) if r["stop"] not in settled]
        if self.gate == "default":
            pairs = [(self.ids[i], reply) for i, reply in asked]
            verdicts = iter(by_model(self.subject, pairs, self._verdicts, self._known))
        else:
            prompts = [self.behavior.prompts[i] for i, _ in asked]
            verdicts = iter(by_text(self.gate, self.subject.criteria, prompts, [reply for _, reply in asked]))
        return [r | {"coherent": settled[r["stop"]] if r["stop"] in settled else next(verdicts)} for r in records]

    def table(
        self,
        labels: Sequence[Mapping[str, Any]],
        trials: Sequence[Trial],
        records: Sequence[Record],
        hits: Sequence[Any] | None = None,
    ) -> pd.DataFrame:
        """Records as rows, with the `hits` given or the detector's. Trials with the same labels are one dose's."""
        prompts = self.behavior.prompts
        rows = [
            {**label, "prompt": prompts[trial.prompt], "hit": None, **record, "prompt_index": trial.prompt}
            for label, trial, record in zip(labels, trials, records, strict=True)
        ]
        first = [*labels[0], "prompt", "reply", "hit", "coherent"]
        table = pd.DataFrame(rows, columns=list(dict.fromkeys([*first, *rows[0]]))).astype({"coherent": "boolean"})
        if hits is not None:
            return table.assign(hit=pd.array(hits, "boolean"))
        return scored(table, self.behavior.detect, list(labels[0]))

    def conditions(self, conditions: Sequence[tuple[Mapping[str, Any], Sequence[Dose | Pin]]]) -> pd.DataFrame:
        """Every prompt under each (labels, doses) pair, as a table."""
        check_rows(len(conditions) * len(self.ids))
        trials = [Trial(i, tuple(doses)) for _, doses in conditions for i in range(len(self.ids))]
        return self.table([labels for labels, _ in conditions for _ in self.ids], trials, self.run(trials))


def scored(table: pd.DataFrame, detect: Detector | None, dose: Sequence[str]) -> pd.DataFrame:
    """The table with `hit` filled in. The columns in `dose` say which replies a group detector sees together."""
    table = table.reset_index(drop=True)
    hit = pd.Series(pd.NA, table.index, "boolean")
    if detect is not None:
        for _, group in table[table.stop != "non-finite"].groupby(list(dose), dropna=False, sort=False):
            hit[group.index] = pd.array(detect_all(detect, list(group.prompt), list(group.reply)), "boolean")
    return table.assign(hit=hit)


def prefixes(table: pd.DataFrame, tokens: int) -> pd.Series:
    """Each reply's first `tokens` tokens. Greedy text is prefix-stable, so this is the reply at that horizon."""
    texts = [
        reply[: cuts[tokens - 1]] if 0 < tokens <= len(cuts) else reply * bool(tokens)
        for reply, cuts in zip(table.reply, table.cuts, strict=True)
    ]
    return pd.Series(texts, table.index, table.reply.dtype)


def controlled(table: pd.DataFrame) -> pd.Series:
    """Which replies are both hit and coherent."""
    return (table.hit & table.coherent).fillna(False).astype(bool)


def with_interval(
    counts: pd.DataFrame, confidence: float, successes: str = "count", name: str = "rate"
) -> pd.DataFrame:
    """A table of counts out of `n`, with their rate and its Wilson interval."""
    low, high = wilson(counts[successes].to_numpy(), counts.n.to_numpy(), confidence)
    return counts.assign(
        **{name: counts[successes] / counts.n.where(counts.n > 0), f"{name}_low": low, f"{name}_high": high}
    )


def rates(table: pd.DataFrame, by: Sequence[str], confidence: float) -> pd.DataFrame:
    """For each group: `n` replies, the shares `hit` and `coherent`, and the `rate` of both, with its interval."""
    flags = table.assign(count=controlled(table), hit=table.hit.fillna(False), coherent=table.coherent.fillna(False))
    groups = flags.groupby(list(by), dropna=False, sort=False)
    counts = groups.agg(n=("count", "size"), hit=("hit", "mean"), coherent=("coherent", "mean"), count=("count", "sum"))
    return with_interval(counts.astype({"hit": float, "coherent": float}).reset_index(), confidence)
