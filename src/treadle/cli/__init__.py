"""The `treadle` command."""

from treadle.cli.command import main

__all__ = ["main"]
