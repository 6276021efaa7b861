"""Every threshold that turns measurements into verdicts."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Criteria:
    """Thresholds, stored on each result. Pass your own to `tw.calibrate`; docs/concepts.md gives the reasons."""

    # The default gate fails a reply when repetition / max_repetition + surprise / max_surprise exceeds 1.
    max_repetition: float = 0.38  # share of repeated word pairs, within windows of 32 words
    max_surprise: float = 3.3  # nats per token by which the undosed model prefers its own choice
    free_surprise: float = 10.0  # nats forgiven once, and the most that a token can cost: a change of course
    paper_floor: float = 0.30  # the paper's gate: distinct word pairs, or characters in unspaced scripts

    coherent_share: float = 0.5  # the ceiling is where fewer replies than this are coherent
    readable_share: float = 0.5  # the detector must read this share of the undosed replies
    weak_gain: float = 0.2  # a closed window is weak if its peak is this far above the baseline

    confidence: float = 0.95
    resamples: int = 1000
    seed: int = 0
