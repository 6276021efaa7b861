"""Run folders of format 1, which kept a JSON record under `target|g|prompt number` or under a scanned neuron."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from tl_window.core.batching import even_slices
from tl_window.core.doses import Dose, Mode
from tl_window.core.prompts import is_unfinished
from tl_window.core.replies import Reply, StopReason, Tokens
from tl_window.core.settings import Json, Settings
from tl_window.measure.experiments import stuck_length
from tl_window.measure.identity import setting_changes
from tl_window.measure.requests import Request, generate_replies
from tl_window.measure.sweeps import Sweep
from tl_window.measure.unfinished import finished_so_far
from tl_window.model.subject import Subject
from tl_window.storage.batches import Batches
from tl_window.storage.folders import RunFolder
from tl_window.storage.keys import CallKeys, DoseKey, ReplyKey, digest, doses_as_text, score_key
from tl_window.storage.processes import Processes
from tl_window.storage.store import Store

REPLAYED_SHARE = 0.1
MOST_REPLAYED = 32


@dataclass(frozen=True)
class _Record:
    """One stored reply. `target` is a target's key, or None for an undosed reply."""

    target: str | None
    g: float
    prompt: int
    reply: Reply
    coherent: bool | None


@dataclass(frozen=True)
class Format1Run:
    """A folder of format 1, and the settings in its `run.json`."""

    folder: RunFolder
    settings: Settings

    def finished_so_far(self) -> Sweep:
        """The replies and scan scores that the folder holds. Nothing in it is changed."""
        prompt_keys = [str(number) for number in range(len(self.settings.behavior.prompts or []))]
        keys = CallKeys(prompt_keys, "the run's gate", self._loop_length)
        store = Store(Processes(together=False))
        store.add_replies(self._replies(prompt_keys))
        store.targets.add(self._targets())
        verdict_keys = [score_key(keys.gate, prompt_keys[record.prompt], record.reply) for record in self._records]
        store.scores(verdict_keys, lambda missing: [self._records[i].coherent for i in missing])
        scanned = [
            {"target": key, "layer": _layer_of(key), **record}
            for part in self._parts.values()
            for key, record in part.items()
            if "score" in record
        ]
        if scanned:
            store.scanned.add(pd.DataFrame(scanned))
        return finished_so_far(self.settings, keys, store)

    def changes(self, now: Settings) -> list[str]:
        """How the model differs from the folder's, as far as format 1 recorded it."""
        old, new = self.settings.model, now.model
        found = list(setting_changes(self.settings, now))
        if old.weights != new.weights:
            found.append("the model's weights changed")
        if (old.user_hooks, old.chat) != (new.user_hooks, new.chat):
            found.append("the number of your hooks, or the chat format, changed")
        return found

    def migrate(self, subject: Subject, store: Store) -> list[Path]:
        """Put the folder's replies in the store if the model still gives them, and name the parts that held them."""
        behavior = self.settings.behavior
        ids = subject.encode(behavior.prompts or [], behavior.horizon, behavior.system)
        tokenizer = subject.engine.tokenizer
        had_other_ids = tokenizer.printed_date is not None or any(
            is_unfinished(prompt) or tokenizer.is_formatted(prompt) for prompt in behavior.prompts or []
        )
        if not had_other_ids and self._replays(subject, ids):
            store.add_replies(self._replies([digest(prompt) for prompt in ids]))
        return list(self._parts)

    @cached_property
    def _parts(self) -> dict[Path, dict[str, Json]]:
        """Each part's records, by key. A migration that was cut short may have left a newer part among them."""
        path = self.folder.path / "parts"
        return {
            path / name: dict(zip(part.key, map(json.loads, part.record), strict=True))
            for name, part in Batches(path, set_aside=False)
            if "record" in part
        }

    @cached_property
    def _records(self) -> list[_Record]:
        named = self.settings.detail("targets", list) if "targets" in self.settings.details else []
        key_of = {"None": None} | {_name_of(key): key for key in named}
        records = []
        for part in self._parts.values():
            for key, saved in part.items():
                if "reply" in saved:
                    name, g, prompt = key.rsplit("|", 2)
                    reply = Reply(saved["reply"], StopReason(saved["stop"]), (), tuple(saved["cuts"]), saved["cosine"])
                    records.append(_Record(key_of.get(name, name), float(g), int(prompt), reply, saved["coherent"]))
        return sorted(records, key=lambda record: (record.target or "", record.g, record.prompt))

    @property
    def _loop_length(self) -> int:
        settings = self.settings
        cut_loops = settings.call != "sweep" and settings.gate == "default"
        return stuck_length(settings.behavior.horizon, settings.criteria) if cut_loops else 0

    def _mode(self, target: str) -> Mode:
        if self.settings.mode:
            return self.settings.mode
        return "neuron" if self.settings.calibration.post_norm and _is_neuron(target) else "inject"

    def _replies(self, prompt_keys: Sequence[str]) -> dict[ReplyKey, Reply]:
        """The replies under the keys of the present format."""
        horizon, start = self.settings.behavior.horizon, self.settings.start
        found = {}
        for record in self._records:
            doses = [DoseKey(record.target, self._mode(record.target), record.g, start)] if record.target else []
            found[ReplyKey(prompt_keys[record.prompt], doses_as_text(doses), horizon, self._loop_length)] = record.reply
        return found

    def _targets(self) -> pd.DataFrame:
        """The sweep's `targets` table, with NaN for what only the model could tell."""
        keys = dict.fromkeys(record.target for record in self._records if record.target)
        rows = [(key, _name_of(key), _layer_of(key), self._mode(key)) for key in keys]
        limit = math.nan if self.settings.calibration.post_norm else 1.0
        table = pd.DataFrame(rows, columns=["key", "target", "layer", "mode"])
        return table.assign(budget=math.nan, c0=math.nan, reach_plus=limit, reach_minus=limit)

    def _replays(self, subject: Subject, ids: Sequence[Tokens]) -> bool:
        """Whether the model gives a sample of the replies again. Format 1 kept too little of it to tell otherwise."""
        records = [record for record in self._records if record.target is None or _is_neuron(record.target)]
        count = min(math.ceil(REPLAYED_SHARE * len(records)), MOST_REPLAYED)
        sample = [records[part][-1] for part in even_slices(len(records), count)]
        requests = []
        for record in sample:
            doses = (
                [Dose(record.target, record.g, self._mode(record.target), self.settings.start)] if record.target else []
            )
            requests.append(Request(record.prompt, tuple(doses)))
        again = generate_replies(subject, ids, requests, self.settings.behavior.horizon, loop_length=self._loop_length)
        return [reply.text for reply in again] == [record.reply.text for record in sample]


def _is_neuron(key: str) -> bool:
    return "#" not in key


def _name_of(key: str) -> str:
    return key if _is_neuron(key) else key.rpartition("#")[0]


def _layer_of(key: str) -> int:
    return int(key[1 : key.index("/")])
