"""Runs `--calls` in a fresh process with empty disk caches, and then in another that finds what the first left."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from cachekit.cli.bench import calls
from cachekit.cli.bench.workload import Workload
from cachekit.cli.settings import ModelSource
from cachekit.errors import CacheError

# Inductor keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
_FOLDERS = ("CACHEKIT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


def measure(source: ModelSource, workload: Workload, window: int | None) -> dict[str, Any]:
    results, arguments = {}, _arguments(source, workload, window)
    for name in calls.names(workload):
        with TemporaryDirectory() as folder:
            folders = {variable: Path(folder, str(number)) for number, variable in enumerate(_FOLDERS)}
            for path in folders.values():
                path.mkdir()
            environment = os.environ | {variable: str(path) for variable, path in folders.items()}
            for row in (name, f"{name}-again"):
                report = _in_a_process([f"--only={name}", *arguments], environment)
                results[row] = report["contenders"][name]
    return {**report, "contenders": results}


def _arguments(source: ModelSource, workload: Workload, window: int | None) -> list[str]:
    values = {name: getattr(workload, name) for name in ("prompt", "context", "batch", "tokens", "threads")}
    values |= {name: getattr(source, name) for name in ("revision", "dtype", "device", "attention")}
    flags = {
        "--quantized": workload.quantized,
        "--random-weights": source.random_weights,
        "--trust-remote-code": source.trust_remote_code,
    }
    options = [f"--{name}={value}" for name, value in (values | {"window": window}).items() if value is not None]
    return ["--calls", "--json", *options, *filter(flags.get, flags), "--", source.name]


def _in_a_process(arguments: list[str], environment: dict[str, str]) -> dict[str, Any]:
    command = [sys.executable, "-m", "cachekit", "bench", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        lines = done.stderr.splitlines() or [f"The process that makes the calls ended with status {done.returncode}."]
        raise CacheError(lines[-1].removeprefix("cachekit: "))
    sys.stderr.write(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])
