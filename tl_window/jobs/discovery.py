"""The main job: screen, then find the windows."""

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count
from tl_window.core.targets import Target
from tl_window.jobs.verification import verify
from tl_window.measure.experiments import Experiment
from tl_window.measure.recording import recorded
from tl_window.measure.search import check_search_size
from tl_window.measure.window_tables import Windows
from tl_window.model.features import FeatureSet, neurons_of
from tl_window.model.subject import Layers, Subject
from tl_window.ranking.screens import SCREEN_VERSION, screen_features
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike
from tl_window.storage.keys import digest


@checked
def discover(
    subject: Subject,
    behavior: Behavior,
    k: int = 20,
    *,
    layers: Layers = None,
    controls: int = 3,
    gate: Gate = "default",
    out: PathLike | None = None,
) -> Windows:
    """The windows of the screen's top `k` neurons: open ones first, by peak and then by width.

    For each open window, `controls` budget-matched random neurons of its layer are dosed on the same sign, and
    `controls_open` counts those that open one too. With `out`, the run builds on the replies in that folder, and
    leaves `windows.csv`, `windows.parquet` and `report.html` in it.
    """
    check_count("k", k)
    check_count("controls", controls, least=0)
    behavior.need_detector()
    behavior.need_contrast()
    check_search_size(k, behavior)
    features = neurons_of(subject, layers)
    band = None if layers is None else features.layers
    planned = Experiment.of(subject, behavior, "discover", gate, cut_loops=True, k=k, layers=band, controls=controls)
    with recorded(planned, out) as experiment:
        candidates = _top_of_screen(experiment, features, k)
        return verify(experiment, experiment.baseline(), candidates, controls)


def _top_of_screen(experiment: Experiment, features: FeatureSet, k: int) -> list[Target]:
    """The screen's top `k`. The store keeps them, so that every process and a resumed run dose the same ones."""
    subject, behavior = experiment.subject, experiment.behavior
    contrast = [subject.encode(side, system=behavior.system) for side in behavior.need_contrast()]
    key = digest("screen", SCREEN_VERSION, experiment.keys.hooks, contrast, features.layers, int(k))
    return features.targets(experiment.store.remember(key, lambda: screen_features(features, behavior).top_ids(k)))
