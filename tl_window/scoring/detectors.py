"""A behaviour's detector as a scorer: is the behaviour in the reply?"""

import math
from collections.abc import Sequence

from tl_window.behaviors.functions import Detector, GroupDetector, check_detector, name_of
from tl_window.core.prompts import Prompt
from tl_window.core.replies import Reply, answer_of
from tl_window.scoring.scorer import Scorer, key_of


class DetectorScorer(Scorer[bool | None]):
    """Shows a detector each reply without its thinking. None means that the reply could not be read."""

    def __init__(self, detect: Detector) -> None:
        check_detector(detect)
        self._detect = detect
        self.name = name_of(detect)
        self.key = key_of("detector", detect.detect if isinstance(detect, GroupDetector) else detect)
        self.needs_whole_dose = isinstance(detect, GroupDetector)

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[bool | None]:
        answers = [answer_of(reply.text) for reply in replies]
        if not isinstance(self._detect, GroupDetector):
            pairs = zip(prompts, answers, strict=True)
            return [None if answer is None else _as_hit(self._detect(prompt, answer)) for prompt, answer in pairs]
        hits = list(self._detect.detect(list(prompts), [answer or "" for answer in answers]))
        if len(hits) != len(replies):
            raise ValueError(f"The group detector gave {len(hits)} verdicts for {len(replies)} replies. Give one each.")
        return [None if answer is None else _as_hit(hit) for hit, answer in zip(hits, answers, strict=True)]


def _as_hit(answer: object) -> bool | None:
    if answer is None or (isinstance(answer, float) and math.isnan(answer)):
        return None
    if answer not in (True, False):
        raise TypeError(
            f"The detector gave {answer!r:.60}. It must give True, False, or None for a reply that it cannot read; "
            "wrap a regular expression's match in bool()."
        )
    return bool(answer)
