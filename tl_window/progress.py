"""Progress bars that appear only on long work."""

import os
from typing import Any


def bar(description: str, total: int | None, unit: str = "reply") -> Any:
    """A tqdm bar that waits two seconds before it shows. `TQDM_DISABLE=1` turns it off."""
    from tqdm.auto import tqdm

    quiet = {"disable": True} if os.environ.get("RANK", "0") != "0" else {}
    return tqdm(desc=description, total=total, unit=unit, delay=2, leave=False, smoothing=0.05, **quiet)
