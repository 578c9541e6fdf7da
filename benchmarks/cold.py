"""Runs `calls` in a fresh process with empty disk caches, and then in another that finds what the first left."""

from dataclasses import replace
from tempfile import TemporaryDirectory, mkdtemp

from benchmarks import calls
from benchmarks.harness import in_a_process
from cachekit.cli.bench.options import Compiled, Quantized, Setup, Tokens, Workload

# Inductor keeps its precompiled headers in the temporary folder, wherever the rest of its cache is.
FOLDERS = ("CACHEKIT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


def measure(
    setup: Setup, workload: Workload, tokens: Tokens = 64, compile: Compiled = True, quantized: Quantized = False
):
    results = {}
    for name in calls.names(workload.only, compile, quantized):
        arguments = setup, replace(workload, only=name), tokens, compile, quantized
        with TemporaryDirectory() as folder:
            environment = {variable: mkdtemp(dir=folder) for variable in FOLDERS}
            for row in (name, f"{name}-again"):
                report = in_a_process(calls.measure, *arguments, environment=environment)
                results[row] = report["contenders"][name]
    return {**report, "contenders": results}


render = calls.render
