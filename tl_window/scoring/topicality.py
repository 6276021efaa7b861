"""Does a reply answer its own prompt? The undosed model tells, with no judge."""

from collections.abc import Sequence

from tl_window.core.prompts import Prompt
from tl_window.core.replies import Reply, Tokens
from tl_window.model.likelihoods import forced, log_probs
from tl_window.model.subject import Subject
from tl_window.scoring.scorer import Scorer
from tl_window.storage.keys import digest

# Raise this with any change to the score, so that folders do not keep their old ones.
TOPICALITY_VERSION = 2
RIVALS = 2
READ_TOKENS = 20  # a reply shows its topic early
FIRST_TOKENS = 8  # and most show it plainly in these
PLAINLY = 1.5  # times the nats that put a reply on topic


class Topicality(Scorer[float]):
    """By how many nats a reply is likelier after its own prompt than after the likelier of two others of `among`.

    Unless `in_full`, a reply is read no further once it is plainly on topic.
    """

    name = "topicality"
    needs_model = True

    def __init__(self, subject: Subject, among: Sequence[Prompt], system: str | None, in_full: bool = False) -> None:
        self._subject = subject
        self._enough = None if in_full else PLAINLY * subject.criteria.topic_nats
        self._system = system
        self._among = list(dict.fromkeys(subject.encode(among, system=system)))
        if len(self._among) <= RIVALS:
            self._among = list(dict.fromkeys(self._among + [row.prompt for row in subject.generic]))
        self._places = {ids: place for place, ids in enumerate(self._among)}
        self.key = f"topicality {TOPICALITY_VERSION} {digest(self._among, self._enough)}"

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[float]:
        if self._enough is None:
            return self._read(prompts, replies, READ_TOKENS)
        nats = dict(enumerate(self._read(prompts, replies, FIRST_TOKENS)))
        in_doubt = [i for i in nats if nats[i] <= self._enough]
        again = self._read([prompts[i] for i in in_doubt], [replies[i] for i in in_doubt], READ_TOKENS)
        return list((nats | dict(zip(in_doubt, again, strict=True))).values())

    def _read(self, prompts: Sequence[Prompt], replies: Sequence[Reply], most_tokens: int) -> list[float]:
        engine = self._subject.engine
        groups = []
        for own, reply in zip(self._subject.encode(prompts, system=self._system), replies, strict=True):
            after = [own, *self._rivals(own)]
            room = min(most_tokens, engine.sizes.context - max(map(len, after)))
            tokens = engine.tokenizer.encode_reply(own, reply.text)[:room]
            groups.append([forced(prompt, tokens) for prompt in after] if tokens else [])
        found = iter(log_probs(self._subject, [row for group in groups for row in group], "reading topics"))
        totals = [[float(next(found).sum()) for _ in group] for group in groups]
        return [own[0] - max(own[1:], default=own[0]) if own else 0.0 for own in totals]

    def _rivals(self, own: Tokens) -> list[Tokens]:
        """Prompts from far along the list, since neighbours are often alike."""
        count = len(self._among)
        places = {
            (self._places[own] + max(count * rival // (RIVALS + 1), rival)) % count for rival in range(1, RIVALS + 1)
        }
        return [self._among[place] for place in sorted(places - {self._places[own]})]
