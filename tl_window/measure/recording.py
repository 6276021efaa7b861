"""Keep a call's work: in a folder that later calls build on, and on the subject if it is interrupted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace

from tl_window.core.settings import Json, Settings
from tl_window.measure.experiments import Experiment
from tl_window.measure.format1 import Format1Run
from tl_window.measure.identity import Identity, refuse_if_changed, setting_changes
from tl_window.measure.sweeps import Sweep
from tl_window.measure.unfinished import finished_so_far
from tl_window.storage.files import PathLike
from tl_window.storage.folders import RunFolder, locked_folder
from tl_window.storage.keys import CallKeys
from tl_window.storage.processes import Processes
from tl_window.storage.store import Store


@contextmanager
def recorded(planned: Experiment, out: PathLike | None = None) -> Iterator[Experiment]:
    """The experiment with its store in the folder `out`, if there is one. Under torchrun the processes share it."""
    processes = Processes(together=out is not None)
    with ExitStack() as stack:
        if out is not None and processes.is_first:
            store = _open_store(stack.enter_context(locked_folder(out)), planned, processes)
        else:
            store = Store(processes)
        experiment = replace(planned, store=store, keys=processes.on_first(lambda: planned.keys))
        try:
            yield experiment
        except BaseException as interrupt:
            so_far = finished_so_far(experiment.settings, experiment.keys, store)
            experiment.subject.interrupted = so_far if len(so_far.tables["baseline"]) else None
            if experiment.subject.interrupted is not None:
                interrupt.add_note("The finished replies are in subject.interrupted; .rescore(detect) scores them.")
            raise


def read_unfinished(folder: RunFolder) -> Sweep:
    """The replies that a folder holds for its latest call, with no model."""
    last = _last_call(folder)
    if last is None:
        raise FileNotFoundError(f"{folder.path} holds no run. Give the folder that was passed as out=, or a file.")
    if isinstance(last, Format1Run):
        return last.finished_so_far()
    return finished_so_far(last.settings, last.keys, Store(Processes(together=False), folder.path, read_only=True))


@dataclass(frozen=True)
class _Call:
    """What `run.json` says of a folder's latest call."""

    settings: Settings
    keys: CallKeys
    identity: Identity

    def to_json(self) -> Json:
        return {"settings": self.settings.to_meta(), "keys": asdict(self.keys), "identity": asdict(self.identity)}


def _last_call(folder: RunFolder) -> _Call | Format1Run | None:
    def parse(version: int, run: Json) -> _Call | Format1Run:
        if version == 1:
            return Format1Run(folder, Settings.from_meta(run))
        return _Call(Settings.from_meta(run["settings"]), CallKeys(**run["keys"]), Identity.from_json(run["identity"]))

    return folder.read_run(parse)


def _open_store(folder: RunFolder, experiment: Experiment, processes: Processes) -> Store:
    """Check that the folder's replies are this model's, and make this call its latest."""
    subject, settings = experiment.subject, experiment.settings
    last = _last_call(folder)
    if isinstance(last, _Call):
        refuse_if_changed(folder.path, [*last.identity.changes(subject), *setting_changes(last.settings, settings)])
    elif isinstance(last, Format1Run):
        refuse_if_changed(folder.path, last.changes(settings))

    store = Store(processes, folder.path)
    identity = last.identity if isinstance(last, _Call) else Identity.of(subject, experiment.behavior)
    folder.begin_call(
        _Call(settings, experiment.keys, identity).to_json(),
        repeats_last=isinstance(last, _Call) and _asks_the_same(last.settings, settings),
        outdated=last.migrate(subject, store) if isinstance(last, Format1Run) else [],
    )
    return store


def _asks_the_same(last: Settings, now: Settings) -> bool:
    """Whether two calls on one model differ in nothing but where they ran."""
    here = replace(last, model=now.model, engine=now.engine, calibration=now.calibration, versions=now.versions)
    return here.to_meta() == now.to_meta()
