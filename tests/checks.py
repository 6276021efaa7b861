"""What tests in several folders share."""

from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import pandas as pd

DATA = Path(__file__).parent / "data"


def assert_same(a, b):
    """Two results are of one kind, with the same settings and tables."""
    assert (type(a), a.meta, list(a.tables)) == (type(b), b.meta, list(b.tables))
    for x, y in zip((a.to_frame(), *a.tables.values()), (b.to_frame(), *b.tables.values()), strict=True):
        pd.testing.assert_frame_equal(x, y, check_dtype=len(x) > 0, atol=1e-6)


@contextmanager
def counting(subject):
    """Gives a counter that, after the block, has the rows that the block ran."""
    before, ran = subject.engine.passes.copy(), Counter()
    yield ran
    ran.update(subject.engine.passes - before)
