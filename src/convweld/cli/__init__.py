"""The `convweld` command."""

from convweld.cli.app import main

__all__ = ["main"]
