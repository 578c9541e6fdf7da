"""What the benchmarks share: contenders take turns, so that a change in the machine's speed meets them all."""

import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import torch

from cachekit.cli.bench.meters import now
from cachekit.cli.bench.report import failure, results_table, same_tokens

ROUNDS = 3
CPU = torch.device("cpu")


class Run(NamedTuple):
    started: float
    seconds: float
    output: Any
    reading: Any = None  # of the meter


def take_turns(ways, inputs, device=CPU, meter=None):
    """Calls each way on each input. Returns the runs of those that finished, and the failures of the rest, by name.

    `meter(name)` is called before the clock starts. It returns a function that gives a reading once it has stopped.
    """
    runs, failures = {name: [] for name in ways}, {}
    for given in inputs:
        for name in list(runs):
            read = meter(name) if meter else lambda: None
            started = now(device)
            try:
                output = ways[name](given)
                runs[name].append(Run(started, now(device) - started, output, read()))
            except Exception as error:
                read()
                failures[name] = failure(error)
                del runs[name]
    return runs, failures


def timing(runs):
    seconds = [run.seconds for run in runs]
    return {"median_seconds": statistics.median(seconds), "seconds": seconds}


def compare(runs, peers):
    """Each contender's times. One that `peers` names is also set against its peer, in speed and in its tokens."""
    results = {name: timing(own) for name, own in runs.items()}
    for name, peer in peers.items():
        if name in runs and peer in runs:
            results[name]["speedup"] = results[peer]["median_seconds"] / results[name]["median_seconds"]
            results[name]["same_tokens"] = [run.output for run in runs[name]] == [run.output for run in runs[peer]]
    return results


def race(ways, peers, prompts):
    """Times ways that take a prompt and return tokens."""
    listing = {name: lambda prompt, way=way: way(prompt).tolist() for name, way in ways.items()}
    runs, failures = take_turns(listing, prompts, prompts[0].device)
    results = compare(runs, peers) | failures
    return {name: results[name] for name in ways}


def seconds_and_range(result):
    return f"{result['median_seconds']:.3f} s ({min(result['seconds']):.3f}-{max(result['seconds']):.3f})"


def race_table(report, title, measured, more_columns=None):
    """`title` is a format for the report's workload."""
    columns = {f"{measured} (range)": seconds_and_range, "speedup": "{speedup:.2f}", "tokens": same_tokens}
    table = results_table(report["contenders"], columns | (more_columns or {}))
    return f"{title.format(**report['workload'])}\n{table}"


def generate(model, ids, new, **options):
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new, **options)[:, -new:]


def in_a_process(function, *arguments, environment=()):
    """Calls `function` in a new Python, which has these variables too."""
    spawn = multiprocessing.get_context("spawn")
    with mock.patch.dict(os.environ, environment), ProcessPoolExecutor(1, spawn) as process:
        return process.submit(function, *arguments).result()
