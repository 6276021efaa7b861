"""Ready behaviours. Each is measured on 12 prompts, and screened on 8 other pairs."""

from tl_window.behaviors.arithmetic import framing, operator, sort_direction
from tl_window.behaviors.behavior_files import named
from tl_window.behaviors.formats import json_format as json, matching, numbered_list
from tl_window.behaviors.languages import language

__all__ = ["framing", "json", "language", "matching", "named", "numbered_list", "operator", "sort_direction"]
