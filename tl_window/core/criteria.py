"""Every threshold that turns measurements into verdicts."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from numbers import Real
from typing import ClassVar

from tl_window.core.checks import check_count, check_share

# Any other whole number is at least 1, and any other number a share from 0 to 1.
MAY_BE_ZERO = ("seed", "stale_pairs", "blank_characters", "free_surprise", "post_norm_gap")
UNBOUNDED = (
    "max_repetition",
    "max_surprise",
    "free_surprise",
    "fragment_surprise",
    "post_norm_gap",
    "topic_nats",
    "instruction_nats",
)
UNDER_ONE = ("confidence", "coherent_confidence", "collapsed_confidence", "scan_max_cosine", "subthreshold_cosine")


@dataclass(frozen=True)
class Criteria:
    """Thresholds, stored on each result. Pass your own to `tw.calibrate`; docs/concepts.md gives the reasons."""

    how_to_get: ClassVar[str] = "Make one with tw.Criteria(...)."

    # The default gate fails a reply when (1 + repetition / max_repetition)(1 + surprise / max_surprise) exceeds 2.
    max_repetition: float = 0.38  # share of repeated word pairs, within a window of words
    max_surprise: float = 3.3  # nats per token by which the undosed model prefers its own choice
    free_surprise: float = 10.0  # nats forgiven once, and the most that a token can cost: a change of course
    paper_floor: float = 0.30  # the paper's gate: distinct word pairs, or characters in unspaced scripts

    coherent_share: float = 0.5  # the ceiling is where fewer replies than this are coherent
    readable_share: float = 0.5  # the detector must read this share of the undosed replies
    weak_gain: float = 0.2  # a closed window is weak if its peak is this far above the baseline

    control_share: float = 1 / 3  # of a window's rise, the most that random neurons may give at one of its doses
    topic_nats: float = 6.0  # by which a reply on topic is likelier after its own prompt than after others
    topic_share: float = 0.25  # or this share of the undosed replies' median, if that is less

    instruction_nats: float = 4.5  # by which an instruction that the model follows makes its own replies likelier
    instruction_share: float = 1 / 3  # a reply hits with this share of what those usually have

    confidence: float = 0.95
    resamples: int = 1000
    seed: int = 0

    # What it takes to call a window closed.
    max_gap: float = 0.1  # in nominal cosine, between neighbouring doses
    first_prompts: int = 3  # prompts that must try each dose at a level of 0.5; more at a lower level
    lead_share: float = 0.5  # of the level: a dose with this much control is close enough to look around

    # How the default gate reads a text.
    text_window: int = 32  # words for repetition, and tokens for surprise
    shortest_text: int = 8  # a shorter reply counts as this long, so that one word cannot fail it
    tail_tokens: int = 12  # a reply fails if these last ones alone pass max_surprise
    fragment_tokens: int = 16  # a shorter reply that stops at a letter has broken off
    fragment_surprise: float = 8.0  # if its end, and one of its tokens, each cost more nats than this
    empty_items: int = 3  # this many lines with only a list's marker are a collapse
    blank_share: float = 0.75  # a reply is blank with more than this share of white space
    blank_characters: int = 16  # if that is also more than this many characters
    broken_share: float = 0.03  # broken characters per word
    loop_bytes: int = 16  # the shortest end of a reply that counts as a loop
    long_loop_bytes: int = 40  # a loop of this period needs two turns, and a shorter one three
    stale_pairs: int = 2  # a reply whose last two windows add no more new word pairs than this has stalled

    # When the search has seen enough.
    stuck_share: float = 1 / 3  # a reply is cut short once this share of its horizon is one loop
    stuck_tokens: int = 10  # if that is at least this many tokens
    agreeing_prompts: int = 4  # prompts for a dose in doubt whose replies so far agree
    ceiling_prompts: int = 12  # and for one whose replies disagree, beside the ceiling
    stray_prompts: int = 5  # or further below it
    coherent_confidence: float = 0.8  # with which a dose is called coherent
    collapsed_confidence: float = 0.95  # and collapsed, which ends its branch

    # What a scan gives every neuron.
    scan_multiples: tuple[float, ...] = (1.0, 1.5)  # its doses, as multiples of the expected trigger
    scan_max_cosine: float = 0.8  # but no higher than this
    scan_prompts: int = 2  # for each dose

    post_norm_gap: float = 0.05  # the residuals under injection and activation dosing differ by more than this
    matched_share: float = 0.05  # matched neurons come from this share of a layer, nearest in budget
    selection_prompts: int = 4  # the fewest contrast prompts on which the causal filter will select
    subthreshold_cosine: float = 0.15  # susceptibility is read, and the margin's quadratic fitted, up to here
    bulk_depth: float = 0.8  # the paper's bulk layers lie at or under this depth
    opening_tokens: int = 6  # what the audit reads for first-token non-refusal

    def __post_init__(self) -> None:
        object.__setattr__(self, "scan_multiples", tuple(self.scan_multiples))
        if not self.scan_multiples or min(self.scan_multiples) <= 0:
            raise ValueError(f"scan_multiples must be numbers above 0, not {self.scan_multiples}.")
        for field in fields(self):
            value, may_be_zero = getattr(self, field.name), field.name in MAY_BE_ZERO
            if field.type is int:
                check_count(field.name, value, least=0 if may_be_zero else 1)
            elif field.name in UNBOUNDED:
                if not (isinstance(value, Real) and (float(value) > 0 or (may_be_zero and value == 0))):
                    raise ValueError(f"{field.name} must be a number above 0, not {value!r}.")
            elif field.type is float:
                check_share(field.name, value, or_zero=field.name not in UNDER_ONE)
                if field.name in UNDER_ONE and value == 1:
                    raise ValueError(f"{field.name} must be under 1, such as {field.default}.")

    @classmethod
    def as_saved(cls, saved: Mapping[str, float | list[float]]) -> "Criteria":
        """A stored result's criteria. They are not checked, so that whatever was stored opens."""
        criteria = cls()
        vars(criteria).update({name: tuple(own) if isinstance(own, list) else own for name, own in saved.items()})
        return criteria
