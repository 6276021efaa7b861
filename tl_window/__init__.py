"""Find the single neurons that control a language model's behaviour, and the doses at which they do.

Names load on first use, so that `import tl_window` and `tl-window --help` do not wait for torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
