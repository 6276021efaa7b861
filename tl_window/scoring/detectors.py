"""A behaviour's detector as a scorer: is the behaviour in the reply?"""

from collections.abc import Iterable, Mapping, Sequence

from tl_window.behaviors.functions import BatchDetector, Detector, GroupDetector, Instructed, check_reply_test, name_of
from tl_window.core.functions import as_verdict_or_none
from tl_window.core.prompts import Prompt
from tl_window.core.replies import Reply, answer_of
from tl_window.scoring.scorer import Scorer, key_of


class DetectorScorer(Scorer[bool | None]):
    """Shows a detector each reply without its thinking. None means that the reply could not be read."""

    def __init__(self, detect: Detector) -> None:
        check_reply_test(detect, "detector")
        if isinstance(detect, Instructed):
            raise ValueError(
                "A likelihood ratio needs the model. Pass the .detect of a sweep that it scored, or sweep again with "
                "out= and this behaviour."
            )
        self._detect = detect
        self.name = name_of(detect)
        self.key = key_of("detector", detect.detect if isinstance(detect, GroupDetector | BatchDetector) else detect)
        self.needs_whole_dose = isinstance(detect, GroupDetector)

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Reply]) -> list[bool | None]:
        answers = [answer_of(reply.text) for reply in replies]
        hits: Iterable[object]
        if isinstance(self._detect, GroupDetector | BatchDetector):
            hits = _one_each(self._detect.detect(list(prompts), [answer or "" for answer in answers]), len(answers))
        else:
            pairs = zip(prompts, answers, strict=True)
            hits = (None if answer is None else self._detect(prompt, answer) for prompt, answer in pairs)
        return [
            None if answer is None else as_verdict_or_none(hit, "detector")
            for hit, answer in zip(hits, answers, strict=True)
        ]


def _one_each(verdicts: object, replies: int) -> list[object]:
    listed = list(verdicts) if isinstance(verdicts, Iterable) and not isinstance(verdicts, Mapping) else [verdicts]
    if len(listed) != replies:
        raise ValueError(f"The detector gave {len(listed)} verdicts for {replies} replies. Give one each.")
    return listed


def can_read(detect: Detector | None, prompts: Sequence[Prompt]) -> bool:
    """Whether a detector takes replies to these prompts. Some know only the prompts that they were written for."""
    if detect is None:
        return False
    if isinstance(detect, Instructed):
        return True
    scorer = DetectorScorer(detect)
    try:
        scorer(prompts, [Reply("Yes, the answer is 12.")] * len(prompts))
    except (LookupError, ValueError):
        return False
    return True
