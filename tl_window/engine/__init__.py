"""The only code that knows TransformerLens or transformers. The rest of the package uses these names and no others."""

from tl_window.engine.chat import LocalChat
from tl_window.engine.derivatives import Derivatives
from tl_window.engine.digests import digest_of
from tl_window.engine.face import Engine, ForcedBatch
from tl_window.engine.fingerprints import Fingerprint
from tl_window.engine.loading import load
from tl_window.engine.readout import Readout, Watch
from tl_window.engine.rows import Edit, Row, Site

__all__ = [
    "Derivatives",
    "Edit",
    "Engine",
    "Fingerprint",
    "ForcedBatch",
    "LocalChat",
    "Readout",
    "Row",
    "Site",
    "Watch",
    "digest_of",
    "load",
]
