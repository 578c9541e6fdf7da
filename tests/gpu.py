"""Runs every CUDA test and prints every GPU table, in nine minutes at most: python -m tests.gpu.

The tests run side by side, while one process for each model builds it and waits for the compilers. Then the tables are
timed one at a time. The status is 1 if a part fails. A missed target is reported, and is no failure.
"""

import argparse
import contextlib
import functools
import gc
import importlib.util
import io
import json
import multiprocessing
import operator
import os
import re
import sys
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

from benchmarks.__main__ import PROGRAM, app_for
from cachekit.errors import one_line
from cachekit.formatting import table

ROOT = Path(__file__).parents[1]
LLAMA, QWEN = "llama-3.1-8b", "qwen3-0.6b"
UNTIMED_SECONDS, TOTAL_SECONDS = 290, 540
Report = dict[str, Any]


@dataclass(frozen=True)
class Part:
    model: str
    benchmark: str  # "step" is `cachekit bench`, and the rest are in benchmarks/
    options: str
    seconds: int  # its limit
    warm: bool = True  # whether its compiling is done beforehand


STEPS = "--tokens 192 --block 32 --quantized --only"
REQUESTS = "--batch 96 --prompt-tokens 100-1024 --new-tokens 50-400 --only cachekit"
PARTS = {
    "short": Part(LLAMA, "step", f"--context 512 {STEPS} stock-generate,cachekit,cachekit-compiled,cachekit-4bit", 60),
    "long": Part(LLAMA, "step", f"--context 32768 {STEPS} cachekit,cachekit-compiled,cachekit-4bit", 60),
    "batch": Part(LLAMA, "step", f"--context 1024 --batch 64 {STEPS} cachekit,cachekit-4bit", 45),
    "small": Part(QWEN, "step", f"--context 512 {STEPS} cachekit,cachekit-compiled", 45),
    "prefill": Part(LLAMA, "prefill", "--context 32768 --quantized", 60),
    # No other part has two rows, so the first call has something to capture.
    "calls": Part(LLAMA, "calls", "--context 512 --batch 2 --only cachekit", 30, warm=False),
    "lookup": Part(LLAMA, "lookup", "--lookup 10 --context 512 --tokens 128", 70),
    # These take the median of three rounds, of which the first captures.
    "requests": Part(LLAMA, "requests", REQUESTS, 45, warm=False),
    "small requests": Part(QWEN, "requests", REQUESTS, 45, warm=False),
}
# These follow a part's own options, and the last of an option counts.
WARMING = {"step": "--warmup 2 --tokens 4", "prefill": "", "lookup": "--tokens 4"}
REHEARSING = {
    "step": "--context 4 --warmup 0 --tokens 4",
    "prefill": "--context 4",
    "calls": "--context 4 --tokens 4",
    "lookup": "--context 4 --tokens 4",
    "requests": "--batch 2 --prompt-tokens 4 --new-tokens 3",
}
TINY = {"model_type": "llama", "vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2}


def _slowdown(result: Report) -> float:
    return 1 / result["speedup"]


def _second_captures(result: Report) -> int:
    if not result["second"]["replays"]:
        raise KeyError("replays")
    return result["second"]["captures"]


# What is measured, in which part, for which contender, how it is read, and its target.
FIGURES: list[tuple[str, str, str, str | Callable[[Report], float], str]] = [
    ("Default step at 512, over its graph's time", "short", "cachekit", "over_graph", "<= 1.05"),
    ("Default step at 512, over the floor", "short", "cachekit", "over_floor", ""),
    ("Compiled step at 512, over the floor", "short", "cachekit-compiled", "over_floor", "<= 1.5"),
    ("Compiled step at 32,768, over the floor", "long", "cachekit-compiled", "over_floor", "<= 1.5"),
    ("4-bit step at 32,768, over the exact", "long", "cachekit-4bit", _slowdown, "< 1"),
    ("4-bit step at 64 x 1,024, over the exact", "batch", "cachekit-4bit", _slowdown, "< 1"),
    # A third of the 8.3 ms that 0.1.0 took by default on an H100.
    ("Compiled step of Qwen3-0.6B, ms (target: H100)", "small", "cachekit-compiled", "step_ms", "<= 2.77"),
    ("Compiled step of Qwen3-0.6B, over the floor", "small", "cachekit-compiled", "over_floor", ""),
    ("Prefill of 32,768, over stock's", "prefill", "cachekit", _slowdown, "<= 1.1"),
    ("4-bit prefill of 32,768, over stock's", "prefill", "cachekit-4bit", _slowdown, "<= 1.25"),
    ("Captures in a second call", "calls", "cachekit", _second_captures, "<= 0"),
    ("Prompt lookup, speedup of a call", "lookup", "cachekit", "speedup", ">= 2"),
    ("Prompt lookup, speedup of a forward", "lookup", "cachekit", "forward_speedup", ""),
    ("Prompt lookup, tokens a forward", "lookup", "cachekit", "tokens_per_forward", ""),
    ("Prompt lookup, stock's tokens a forward", "lookup", "stock", "tokens_per_forward", ""),
    # 1.8 and 2.5 times the 1,907 and 3,185 that 0.1.0 made of one padded batch on an H100.
    ("96 requests, tokens/s (target: H100)", "requests", "cachekit", "tokens_per_second", ">= 3433"),
    ("The same on Qwen3-0.6B (target: H100)", "small requests", "cachekit", "tokens_per_second", ">= 7963"),
]
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">=": operator.ge}


class Worker:
    """A process that keeps its model between jobs. After a job that fails or runs over, the next gets a new one."""

    def __init__(self, log: Path, rehearsal: bool) -> None:
        self.log, self.rehearsal = log, rehearsal
        self.process: Any = None

    def start(self, job: Callable[..., Any], *arguments: Any) -> None:
        if self.process is None:
            # CUDA does not survive a fork. A rehearsal forks to save the imports.
            context: Any = multiprocessing.get_context("fork" if self.rehearsal else "spawn")
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, self.log))
            self.process.start()
            theirs.close()
        with contextlib.suppress(OSError):  # `finish` finds that it has died
            self.pipe.send((job, arguments))

    def finish(self, deadline: float) -> Report:
        try:
            ready = self.pipe.poll(max(0, deadline - time.monotonic()))
            result = self.pipe.recv() if ready else {"failed": "it ran out of time"}
        except (EOFError, OSError):
            result = {"failed": "its process died"}
        if "failed" in result:  # a CUDA error spoils all that follows it in a process
            self.stop()
        return result

    def stop(self) -> None:
        if self.process is None:
            return
        with contextlib.suppress(psutil.NoSuchProcess):
            own = psutil.Process(self.process.pid)
            for process in [own, *own.children(recursive=True)]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        self.process.join()
        self.process = None


def _serve(pipe: Any, log: Path) -> None:
    os.chdir(ROOT)
    sys.stdout = sys.stderr = log.open("a", buffering=1)
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    while True:
        job, arguments = pipe.recv()
        try:
            pipe.send(job(*arguments))
        except Exception as error:
            sys.excepthook(type(error), error, error.__traceback__)
            pipe.send({"failed": one_line(error)[:300]})


def cuda_tests() -> list[str]:
    """The files whose tests use a GPU when there is one."""
    uses = re.compile(r"cuda\.is_available\(|\bDEVICE\b")
    return sorted(
        str(path.relative_to(ROOT)) for path in ROOT.glob("tests/**/test_*.py") if uses.search(path.read_text())
    )


def _test(rehearsal: bool) -> Report:
    import pytest

    options = ["--collect-only"] if rehearsal else ["--durations=5"]
    if not rehearsal and importlib.util.find_spec("xdist"):
        options += ["-n", str(max(1, min(12, (os.cpu_count() or 1) - 4))), "--dist=worksteal"]
        os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each process starts a compiler for each core
    status = pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *options, *cuda_tests()])
    return {"failed": f"pytest ended with status {int(status)}"} if status else {}


@functools.cache
def _set_up(rehearsal: bool) -> None:
    from cachekit.cli.bench import models

    models.random_model = functools.cache(models.random_model)
    if rehearsal:
        import torch

        from cachekit.cli.bench import speed
        from cachekit.graphs.replay import CAPTURERS

        CAPTURERS["cpu"] = lambda action, device: action() or action
        speed._PROBE_BYTES, compile = 1 << 20, torch.compile
        torch.compile = lambda function, **options: compile(function, backend="eager", dynamic=False)
        gc.freeze()  # or collecting takes most of the time


def _bench(benchmark: str, arguments: list[str], rehearsal: bool) -> Report:
    import torch

    from cachekit.cli.app import app
    from cachekit.cli.bench import speed
    from cachekit.cli.bench.report import as_text

    _set_up(rehearsal)
    if benchmark == "step":
        arguments, render = ["bench", *arguments], speed.render
    else:
        app, render = app_for(benchmark), importlib.import_module(f"benchmarks.{benchmark}").render
    with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stdout(io.StringIO()) as printed:
        warnings.filterwarnings("always", "cachekit")
        app([*arguments, "--json"], standalone_mode=False)
    report = json.loads(printed.getvalue().splitlines()[-1])
    print(text := as_text(report, render))
    faults = [f"{name}: {result['failed']}" for name, result in report["contenders"].items() if "failed" in result]
    # After a warning, cachekit goes on by a slower way, whose time would pass for the usual one.
    faults += [said for warning in caught if (said := str(warning.message)).startswith("cachekit")]
    if not rehearsal:
        gc.collect()
        torch.cuda.synchronize()  # raises if a contender has left the device unusable
        torch.cuda.empty_cache()  # the other processes need the room
    return {**report, "text": text, "faults": faults}


def _warm(commands: list[tuple[str, list[str]]], rehearsal: bool) -> Report:
    reports = [_bench(name, [*arguments, *WARMING[name].split()], rehearsal) for name, arguments in commands]
    return {"faults": [fault for report in reports for fault in report["faults"]]}


def summary(results: dict[str, Report]) -> tuple[str, bool]:
    """The text, and whether all ran and gave its figures."""
    rows = [["", "measured", "target", ""]]
    for label, part, contender, read, target in FIGURES:
        try:
            result = results[part]["contenders"][contender]
            value = result[read] if isinstance(read, str) else read(result)
        except KeyError:
            rows.append([label, "-", target, "not measured"])
            continue
        sign, _, bound = target.partition(" ")
        verdict = "" if not target else "met" if _COMPARISONS[sign](value, float(bound)) else "missed"
        rows.append([label, f"{value:.3f}".rstrip("0").rstrip("."), target, verdict])
    lines, whole = [], all(row[1] != "-" for row in rows)
    for name, result in results.items():
        faults = [result["failed"]] if "failed" in result else dict.fromkeys(result.get("faults", ()))
        lines += [f"{name}: {'FAILED' if faults else 'done'} in {result['seconds']:.0f} s", *map("  {}".format, faults)]
        whole = whole and not faults
    return "\n".join([table(rows), "", *lines]), whole


def run(out: Path, tiny: Path | None, began: float) -> bool:
    """With `tiny`, a config to use for every model, this is a rehearsal."""
    rehearsal = tiny is not None
    parts = {name: replace(part, model=LLAMA) if rehearsal else part for name, part in PARTS.items()}
    models = list(dict.fromkeys(part.model for part in parts.values()))
    workers = {name: Worker(out / f"{name}.log", rehearsal) for name in ["tests", *models]}
    results: dict[str, Report] = {}

    def command(part: Part) -> list[str]:
        options = f"{part.options} {REHEARSING[part.benchmark] if rehearsal else '--device cuda --dtype bf16'}"
        return ["--random-weights", str(tiny or part.model), *options.split()]

    def say(text: str) -> None:
        print(text, end="\n\n", flush=True)
        with (out / "tables.txt").open("a") as file:
            print(text, end="\n\n", file=file)

    def finish(name: str, worker: Worker, started: float, limit: float) -> None:
        result = worker.finish(min(started + limit, began + TOTAL_SECONDS))
        results[name] = {**result, "seconds": time.monotonic() - started}
        (out / "results.json").write_text(json.dumps(results, indent=1))
        if "text" in result:
            say(result["text"])
        elif worker.log.exists() and ("failed" in result or name == "tests"):
            say("\n".join([f"{name}:", *worker.log.read_text().splitlines()[-30 if "failed" in result else -1 :]]))

    try:
        started = time.monotonic()
        workers["tests"].start(_test, rehearsal)
        for model in models:
            commands = [(part.benchmark, command(part)) for part in parts.values() if part.model == model and part.warm]
            workers[model].start(_warm, commands[-1:] if rehearsal else commands, rehearsal)
        for name, worker in workers.items():
            finish(name if name == "tests" else f"warming {name}", worker, started, UNTIMED_SECONDS)
        workers["tests"].stop()
        for name, part in parts.items():
            program = "cachekit bench" if part.benchmark == "step" else f"{PROGRAM} {part.benchmark}"
            say(f"## {program} {' '.join(command(part))}")
            worker, started = workers[part.model], time.monotonic()
            limit = part.seconds + (60 if worker.process is None else 0)  # a new process builds the model again
            worker.start(_bench, part.benchmark, command(part), rehearsal)
            finish(name, worker, started, UNTIMED_SECONDS if rehearsal else limit)
    finally:
        for worker in workers.values():
            worker.stop()
    text, whole = summary(results)
    say(f"{text}\n{'All ran' if whole else 'Not all ran'}, in {time.monotonic() - began:.0f} s.")
    if rehearsal:
        say("This was a rehearsal on the CPU. No test was run, and its figures mean nothing.")
    return whole


def main(arguments: list[str] | None = None) -> None:
    began, parser = time.monotonic(), argparse.ArgumentParser(prog="python -m tests.gpu", description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="go through every part on the CPU, with a tiny model")
    rehearsal = parser.parse_args(arguments).rehearse
    import torch

    if not (rehearsal or torch.cuda.is_available()):
        sys.exit("There is no CUDA device here, so nothing was run. --rehearse tries the script itself on the CPU.")
    with TemporaryDirectory() as folder:
        (out := Path(os.environ.get("OUT") or folder).absolute()).mkdir(parents=True, exist_ok=True)
        for name in ("tables.txt", "tests.log", f"{LLAMA}.log", f"{QWEN}.log"):
            (out / name).unlink(missing_ok=True)
        (tiny := Path(folder, "tiny.json")).write_text(json.dumps(TINY))
        sys.exit(0 if run(out, tiny if rehearsal else None, began) else 1)


if __name__ == "__main__":
    main()
