"""The `cachekit` command. Importing this loads neither torch nor transformers, so `--help` answers at once."""

from cachekit.cli.app import main

__all__ = ["main"]
