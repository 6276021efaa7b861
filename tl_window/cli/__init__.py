"""The `tl-window` command. It imports the heavy libraries only once there is work to do."""

from tl_window.cli.commands import app

__all__ = ["app"]
