"""Run every prompt at every dose."""

from numpy.typing import ArrayLike

from tl_window.behaviors.behavior import Behavior
from tl_window.core.arguments import checked
from tl_window.core.checks import check_count, check_rows
from tl_window.core.doses import Mode, Positions, as_floats, check_dose
from tl_window.core.geometry import ladder
from tl_window.core.progress import Progress
from tl_window.core.sampling import Sampling
from tl_window.core.targets import Targets
from tl_window.measure.experiments import Experiment
from tl_window.measure.recording import recorded
from tl_window.measure.requests import Request, ScoredReply
from tl_window.measure.specificity import examined
from tl_window.measure.sweeps import Sweep, assemble, checked_targets, register_targets
from tl_window.model.subject import Subject
from tl_window.scoring.gates import Gate
from tl_window.storage.files import PathLike


@checked
def sweep(
    subject: Subject,
    targets: Targets,
    behavior: Behavior,
    g: ArrayLike | None = None,
    mode: Mode | None = "inject",
    gate: Gate = "default",
    *,
    start: int | None = None,
    positions: Positions = None,
    controls: int = 0,
    temperature: float = 0,
    top_p: float = 1,
    samples: int = 1,
    seed: int = 0,
    out: PathLike | None = None,
) -> Sweep:
    """Every prompt's reply under each target at each signed dose in `g`, in budgets; by default `tw.ladder()`.

    `mode`, `start` and `positions` are as for `Dose`, so a pin at dose 0 ablates the neuron; `mode=None` picks as
    `find_windows` does, and `controls` is as there. With a `temperature`, each prompt gets `samples` draws, as in
    `generate`. With `out`, replies are kept in that folder, and any later call runs only those it lacks.
    """
    found = checked_targets(subject, targets, mode, start)
    check_count("controls", controls, least=0)
    doses = sorted(set(as_floats(ladder() if g is None else g)))
    if not doses:
        raise ValueError("g is empty. Pass signed doses such as g=[-0.4, 0, 0.4], or leave it out for the ladder.")
    for dose in doses:
        check_dose(found[0], dose, "inject")
    sampling = Sampling.of(temperature, top_p, samples, seed)
    check_rows(len(found) * len(doses) * len(behavior.prompts) * samples)
    keys = [target.key for target in found]
    planned = Experiment.of(
        subject,
        behavior,
        "sweep",
        gate,
        mode=mode,
        start=start,
        positions=positions,
        sampling=sampling,
        targets=keys,
        g=doses,
    )

    with recorded(planned, out) as experiment:
        about_targets = register_targets(experiment, found)
        acting = [dose for dose in doses if dose != 0 or mode == "pin"]
        given = [experiment.dose(target, dose) for target in found for dose in acting]
        requests = [request for dose in given for request in experiment.on_every_prompt(dose)]
        examining = len(found) * len(behavior.prompts)  # about one more dose of each
        with Progress("sweeping", len(requests) + examining) as progress:
            with progress.part(len(requests)):
                baseline, dosed = _run_beside_baseline(experiment, requests)
            swept = assemble(experiment, baseline, dosed, about_targets, with_zero=len(acting) < len(doses))
            with progress.part(examining, "examining windows"):
                result = examined(experiment, swept, found, controls)
        if folder := experiment.store.folder:
            result.save(folder / "sweep.parquet")
    return result


def _run_beside_baseline(
    experiment: Experiment, requests: list[Request]
) -> tuple[list[ScoredReply], list[ScoredReply]]:
    """The undosed replies, and those to the `requests`."""
    undosed = experiment.on_every_prompt()
    if len(requests) <= experiment.subject.engine.batch_rows:
        scored = experiment.run(undosed + requests, "sweeping")
        return scored[: len(undosed)], scored[len(undosed) :]
    # A fault in the detector should show on the first replies, not after the last.
    with Progress("sweeping", len(undosed) + len(requests)) as progress:
        with progress.part(len(undosed)):
            baseline = experiment.baseline()
        with progress.part(len(requests)):
            return baseline, experiment.run(requests, "sweeping")
