"""Is a neuron any better than a steering vector?"""

from collections.abc import Iterable
from typing import Literal, get_args

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count, whole_numbers
from tl_window.core.directions import Direction
from tl_window.core.targets import Branch, TargetLike, both_signs
from tl_window.measure.experiments import Experiment
from tl_window.measure.recording import recorded
from tl_window.measure.search import search_windows
from tl_window.measure.window_tables import Windows
from tl_window.model.peers import random_directions
from tl_window.model.subject import Subject
from tl_window.ranking.contrasts import contrast_rows, readout_axes, residual_gaps
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike

Place = Literal["both", "prompt", "reply"]


class Baselines(Windows, kind="Baselines"):
    """Windows of three rows: a target's better sign, the steering vector of its layer, and a random direction."""

    def summary(self) -> str:
        if self.why_unmeasured:
            return super().summary()
        return "; ".join(f"{row.target} peaks at {row.peak:.2f}" for row in self._table.itertuples())


@checked
def mean_difference(
    subject: Subject, behavior: Behavior, layer: int | Iterable[int], *, place: Place = "both"
) -> Direction:
    """The contrast's steering vector: the mean residual leaving `layer` with the behaviour, less the mean without.

    Several layers give one direction with a vector at each.
    `place` is the last `"prompt"` token, the first ten tokens of the model's `"reply"`, or the mean of `"both"`.
    """
    band = whole_numbers("layer", layer)
    if outside := [number for number in band if not 0 <= number < subject.n_layers]:
        raise ValueError(f"There is no layer {outside[0]}: this model has layers 0-{subject.n_layers - 1}.")
    if place not in get_args(Place):
        raise ValueError(f'There is no place {place!r}. Choose "prompt", "reply" or "both".')
    rows = contrast_rows(subject, behavior, reply_tokens=0) if place == "prompt" else contrast_rows(subject, behavior)
    if place == "both":
        return Direction(band, readout_axes(subject, rows)[band], "mean difference")
    return Direction(band, getattr(residual_gaps(subject, rows), place)[band], f"mean difference, {place}")


@checked
def baselines(
    subject: Subject,
    target: TargetLike,
    behavior: Behavior,
    *,
    vector: Direction | None = None,
    controls: int = 3,
    gate: Gate = "default",
    out: PathLike | None = None,
) -> Baselines:
    """The windows of a target, of a steering `vector`, and of a random direction, on the same prompts.

    All three climb one ladder of doses in budgets, so at each dose their writes are equally long. The vector is by
    default the `mean_difference` of the target's layer. `tw.plot.figure` overlays them.
    """
    behavior.need_detector()
    check_count("controls", controls, least=0)
    found = subject.target(target)
    steering = vector or mean_difference(subject, behavior, {max(layer, 0) for layer in subject.writes(found)})
    (random,) = random_directions(subject, found, 1)
    targets = subject.targets([found, steering, random])
    keys = [own.key for own in targets]
    planned = Experiment.of(subject, behavior, "baselines", gate, cut_loops=True, targets=keys, controls=controls)
    with recorded(planned, out) as experiment:
        branches = [*both_signs([found]), Branch(steering, 1), Branch(random, 1)]
        every = search_windows(experiment, branches, controls)
        best = every.best().loc[list(map(str, targets))].reset_index()
        result = Baselines(best, every.settings, **every.tables)
        if folder := experiment.store.folder:
            result.save(folder / "windows.parquet")
    return result
