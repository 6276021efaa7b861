"""One bar for a whole job."""

import pytest
from tiny import CONTROLLER, shouting

import tl_window as tw
from tl_window.core import progress
from tl_window.core.progress import Progress, report


@pytest.fixture
def bars(monkeypatch):
    """Every bar that is made, with the shares that it has shown."""
    made = []

    class Bar(progress.tqdm):
        def __init__(self, **options):
            super().__init__(**options)
            self.shown = []
            made.append(self)

        def update(self, step):
            self.n += step
            self.shown.append(self.n)

        def set_description_str(self, description, refresh):
            self.desc = description

    monkeypatch.setattr(progress, "tqdm", Bar)
    return made


def test_nested_work_moves_the_outer_bar_by_its_share_and_only_a_new_estimate_sets_it_back(bars):
    with Progress("outer", 4) as outer:
        with outer.part(2), Progress("inner", 10) as inner, inner.part(5):
            report(0.5)
            report(0.1)
        outer.expect(6)
        with outer.part(6):
            report(0)
    (bar,) = bars
    assert bar.shown == pytest.approx([1 / 8, 1 / 8, 1 / 4, 1 / 2, 1 / 4, 1])


JOBS = {
    "discover": lambda subject, behavior, out: tw.discover(subject, behavior, out=out),
    "scan": lambda subject, behavior, out: tw.scan(subject, behavior, 0, out=out),
    "find_windows": lambda subject, behavior, out: tw.find_windows(subject, CONTROLLER, behavior),
    "sweep": lambda subject, behavior, out: tw.sweep(subject, CONTROLLER, behavior, controls=3),
}


@pytest.mark.thorough
@pytest.mark.parametrize("job", JOBS)
def test_a_job_has_one_bar_which_fills_only_at_its_end(planted, bars, tmp_path, job):
    JOBS[job](planted, shouting(detect=lambda prompt, reply: reply[:1].isupper()), tmp_path)
    (shown,) = [bar.shown for bar in bars if bar.shown]
    assert shown[-1] == pytest.approx(1) and sum(share > 0.99 for share in shown) < len(shown) / 3
