"""Starts the command."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any, NoReturn

from cachekit.errors import CacheError

VARIABLE = "CACHEKIT_RUN"


class NoCommand(CacheError):
    exit_code = 127  # as in a shell


def run_command(
    command: list[str], options: dict[str, Any], store: dict[str, Any] | bool | None, log: bool
) -> NoReturn:
    """The command takes this process's place, so its signals and its exit status need no passing on.

    Each of its processes gives `options` to `patch`, and `store` to `PrefixCache`. False keeps nothing.
    """
    if (program := shutil.which(command[0])) is None:
        raise NoCommand(f"Cannot run {command[0]}: no such program. Check its name, its mode and PATH.")
    startup = str(Path(__file__).parent / "startup")
    others = [entry for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry != startup]
    path = os.pathsep.join([startup, *(others if others != [""] else ())])
    launch = json.dumps({"options": options, "store": store, "log": log})
    environment = {**os.environ, "PYTHONPATH": path, VARIABLE: launch}
    if sys.platform == "win32":  # its exec returns to the shell at once, and its Ctrl-C reaches the child by itself
        signal.signal(signal.SIGINT, lambda *args: None)
        sys.exit(subprocess.call([program, *command[1:]], env=environment))
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):  # by Python, and the command would inherit that
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execve(program, command, environment)
    except OSError as error:
        raise CacheError(f"Cannot run {command[0]}: {error.strerror}. A script needs a #! line.") from error
