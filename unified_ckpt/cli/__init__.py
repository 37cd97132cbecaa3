"""The `unified-ckpt` command."""

from unified_ckpt.cli.app import main

__all__ = ["main"]
