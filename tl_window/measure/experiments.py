"""Requests in, scored replies out. Whatever the store already holds is not worked out again."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import pandas as pd

from tl_window.behaviors.behavior import Behavior
from tl_window.core.batching import even_batches, grouped
from tl_window.core.checks import check_count, check_rows
from tl_window.core.criteria import Criteria
from tl_window.core.doses import Dose, Mode, Pin, Positions, as_positions
from tl_window.core.progress import Progress
from tl_window.core.prompts import Prompt
from tl_window.core.replies import Reply, Tokens
from tl_window.core.sampling import GREEDY, Sampling
from tl_window.core.settings import Settings
from tl_window.core.targets import Target
from tl_window.measure.replays import still_given
from tl_window.measure.requests import Request, ScoredReply, generate_replies, rows_for
from tl_window.measure.tables import reply_table
from tl_window.model.subject import Subject
from tl_window.scoring.detectors import DetectorScorer
from tl_window.scoring.gates import DefaultGate, Gate, gate_for
from tl_window.scoring.instructions import with_own_detector
from tl_window.scoring.scorer import Scorer
from tl_window.storage.keys import CallKeys, DoseKey, ReplyKey, digest, doses_as_text, score_key
from tl_window.storage.processes import Processes
from tl_window.storage.store import Store, without_residuals

T = TypeVar("T")
GATING_SHARE = 0.2  # of a gated reply's time, for the progress bar
Condition = tuple[Mapping[str, object], Sequence[Dose | Pin]]  # the labels of some rows, and their doses


@dataclass(frozen=True)
class Experiment:
    """One behaviour on one subject: what a call needs to turn requests into scored replies."""

    subject: Subject
    behavior: Behavior
    settings: Settings
    prompt_ids: Sequence[Tokens]
    gate: Scorer[bool]
    detector: Scorer[bool | None] | None
    keys: CallKeys
    store: Store

    @classmethod
    def of(
        cls,
        subject: Subject,
        behavior: Behavior,
        call: str,
        gate: Gate = "default",
        *,
        mode: Mode | None = None,
        start: int | None = None,
        positions: Positions = None,
        sampling: Sampling = GREEDY,
        cut_loops: bool = False,
        **details: object,
    ) -> "Experiment":
        """The experiment of the public function `call`, with a store in memory. `details` are its other
        arguments, as JSON values, for the settings. `mode`, `start` and `positions` are those of the doses that
        `dose` makes.

        With `cut_loops`, a reply that is stuck in a loop is cut short, if the gate is sure to fail it. A sampled
        reply may yet leave its loop.
        """
        if start is not None:
            check_count("start", start, least=0)
        named = as_positions(positions, start)
        scorer = gate_for(gate, subject, behavior.system)
        ids = subject.encode(behavior.prompts, behavior.horizon, behavior.system)
        behavior = with_own_detector(subject, behavior)
        cuts_loops = cut_loops and sampling.is_greedy and isinstance(scorer, DefaultGate)
        settings = subject.settings(call, behavior, **details)
        settings = replace(settings, gate=scorer.name, mode=mode, start=start, positions=named, sampling=sampling)
        this_call = uuid.uuid4().hex  # what is kept under this key serves no later call
        hooks = this_call if settings.model.user_hooks else ""
        keys = CallKeys(
            prompts=[digest(prompt) for prompt in ids],
            gate=this_call if scorer.key is None or (hooks and scorer.needs_model) else scorer.key,
            loop_length=stuck_length(behavior.horizon, subject.criteria) if cuts_loops else 0,
            hooks=hooks,
        )
        detector = None if behavior.detect is None else DetectorScorer(behavior.detect)
        return cls(subject, behavior, settings, ids, scorer, detector, keys, Store(Processes(together=False)))

    def asking(self, prompts: Sequence[Prompt], horizon: int | None = None) -> "Experiment":
        """The same on other prompts, and perhaps for shorter replies. It shares this one's store."""
        behavior = self.behavior.but(prompts=list(prompts), horizon=horizon or self.behavior.horizon)
        ids = self.subject.encode(behavior.prompts, behavior.horizon, behavior.system)
        keys = replace(self.keys, prompts=[digest(prompt) for prompt in ids])
        return replace(self, behavior=behavior, prompt_ids=ids, keys=keys)

    @property
    def batch_size(self) -> int:
        return self.subject.engine.batch_rows * self.store.processes.count

    def dose(self, target: Target, g: float) -> Dose:
        """A dose of `g` budgets, in this call's mode and on its schedule."""
        mode = self.settings.mode or self.subject.mode_for(target)
        return Dose(target, g, mode, self.settings.start, positions=self.settings.positions)

    def on_prompt(self, prompt: int, *doses: Dose | Pin) -> list[Request]:
        """Every draw of one prompt."""
        return [Request(prompt, doses, draw) for draw in range(self.settings.sampling.samples)]

    def on_every_prompt(self, *doses: Dose | Pin) -> list[Request]:
        return [request for prompt in range(len(self.prompt_ids)) for request in self.on_prompt(prompt, *doses)]

    def run(self, requests: Sequence[Request], description: str, gated: bool = True) -> list[ScoredReply]:
        """Each request's reply, read by the detector, and by the gate if `gated`."""
        replies: dict[Request, Reply] = {}
        coherent: dict[Request, bool | None] = dict.fromkeys(requests)
        distinct = list(dict.fromkeys(requests))
        with Progress(description, len(distinct)) as progress:
            for batch in self._batches(distinct):
                gating = GATING_SHARE * len(batch) if gated else 0
                with progress.part(len(batch) - gating):
                    made = self.replies(batch)
                if gated:
                    with progress.part(gating):
                        coherent.update(zip(batch, self.coherent(batch, made), strict=True))
                replies.update(zip(batch, map(without_residuals, made), strict=True))
        hits = dict(zip(replies, self.hits(list(replies), list(replies.values())), strict=True))
        return [ScoredReply(request, replies[request], coherent[request], hits[request]) for request in requests]

    def controlled(self, requests: Sequence[Request], description: str) -> list[bool]:
        """Whether each request's reply is hit and coherent. Only hits are sent to the gate."""
        scored = self.run(requests, description, gated=False)
        hits = [each for each in scored if each.hit]
        passed = self.coherent([each.request for each in hits], [each.reply for each in hits])
        coherent = {each.request for each, verdict in zip(hits, passed, strict=True) if verdict}
        return [request in coherent for request in requests]

    def baseline(self) -> list[ScoredReply]:
        """The undosed replies."""
        return self.run(self.on_every_prompt(), "undosed replies")

    def table(self, conditions: Sequence[Condition]) -> pd.DataFrame:
        """A row for every prompt and draw under each condition."""
        check_count("The number of conditions", len(conditions))
        replies_each = len(self.prompt_ids) * self.settings.sampling.samples
        check_rows(len(conditions) * replies_each)
        requests = [request for _, doses in conditions for request in self.on_every_prompt(*doses)]
        labels = [own for own, _ in conditions for _ in range(replies_each)]
        return reply_table(self.run(requests, "generating"), self.behavior.prompts, pd.DataFrame(labels))

    def replies(self, requests: Sequence[Request]) -> list[Reply]:
        """Each request's reply, from the store or from the model."""

        def generate(missing: Sequence[int]) -> list[Reply]:
            return generate_replies(
                self.subject,
                self.prompt_ids,
                [requests[i] for i in missing],
                self.behavior.horizon,
                self.settings.sampling,
                loop_length=self.keys.loop_length,
                keep_undosed=self.gate.needs_model,
            )

        def are_current(stored: Sequence[int], replies: Sequence[Reply]) -> list[bool]:
            if not self.settings.sampling.is_greedy:  # only a greedy reply can be checked in one pass
                return [False] * len(stored)
            rows = rows_for(self.subject, self.prompt_ids, [requests[i] for i in stored])
            return still_given(self.subject, rows, replies)

        keys = self._reply_keys(requests)
        if self.keys.hooks and self.store.lasts:
            self.store.forget_stale(keys, are_current)
        return self.store.replies(keys, generate)

    def coherent(self, requests: Sequence[Request], replies: Sequence[Reply]) -> list[bool | None]:
        """The gate's verdict on each reply."""
        return self.score(self.gate, self.keys.gate, requests, replies)

    def hits(self, requests: Sequence[Request], replies: Sequence[Reply]) -> list[bool | None]:
        """The detector's verdict on each reply. A group detector gets each dose's replies in prompt order."""
        if self.detector is None:
            return [None] * len(replies)
        batches = even_batches(range(len(requests)), self.batch_size)
        if self.detector.needs_whole_dose:
            in_prompt_order = sorted(range(len(requests)), key=lambda i: requests[i].prompt)
            batches = list(grouped(in_prompt_order, lambda i: _condition_of(requests[i])).values())
        hits: dict[int, bool | None] = {}
        for batch in batches:
            found = self.score(
                self.detector, self.detector.key, [requests[i] for i in batch], [replies[i] for i in batch]
            )
            hits.update(zip(batch, found, strict=True))
        return [hits[i] for i in range(len(replies))]

    def _batches(self, requests: Sequence[Request]) -> Iterator[Sequence[Request]]:
        """Stored requests, and then full batches of the others. A layer's go together, since they share the most."""
        by_layer = sorted(requests, key=lambda request: request.doses[0].target.layer if request.doses else -1)
        is_stored = dict(zip(by_layer, self.store.has_replies(self._reply_keys(by_layer)), strict=True))
        yield from even_batches([request for request in by_layer if is_stored[request]], self.batch_size)
        yield from even_batches([request for request in by_layer if not is_stored[request]], self.batch_size)

    def _reply_keys(self, requests: Sequence[Request]) -> list[ReplyKey]:
        texts = {doses: doses_as_text(map(DoseKey.of, doses)) for doses in {request.doses for request in requests}}
        horizon, loop_length, sampling = self.behavior.horizon, self.keys.loop_length, self.settings.sampling.key
        return [
            ReplyKey(self.keys.prompts[r.prompt], texts[r.doses], horizon, loop_length, r.draw, r.opening, sampling)
            for r in requests
        ]

    def score(
        self, scorer: Scorer[T], key: str | None, requests: Sequence[Request], replies: Sequence[Reply]
    ) -> list[T | None]:
        """A scorer's scores, which the store keeps if there is a `key`."""
        processes = self.store.processes

        def score(numbers: Sequence[int]) -> list[T | None]:
            return scorer([self.behavior.prompts[requests[i].prompt] for i in numbers], [replies[i] for i in numbers])

        def compute(numbers: Sequence[int]) -> list[T | None]:
            if scorer.needs_model:
                return processes.in_shares(score, numbers)
            return processes.on_first(lambda: score(numbers))

        if key is None:
            return compute(range(len(replies)))
        prompts = [self.keys.prompts[request.prompt] for request in requests]
        keys = [score_key(key, prompt, reply) for prompt, reply in zip(prompts, replies, strict=True)]
        if scorer.needs_whole_dose:  # each score then depends on all the replies
            whole = digest(keys)
            keys = [digest(whole, i) for i in range(len(keys))]
        return self.store.scores(keys, compute)


def stuck_length(horizon: int, criteria: Criteria) -> int:
    """How many tokens of one loop show that a reply has collapsed."""
    return max(criteria.stuck_tokens, int(horizon * criteria.stuck_share + 1e-9))


def _condition_of(request: Request) -> tuple[object, ...]:
    """What the replies that a group detector sees together have in common."""
    return request.doses, request.draw, bool(request.opening)
