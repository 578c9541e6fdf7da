"""The tables of the manual that `cachekit bench` alone does not give. Each module is a command."""

import json
import subprocess
import sys

from cachekit.cli.bench import render


def bench(model, *options):
    """Runs `cachekit bench` in a process of its own, prints its table, and returns its report."""
    print("$ cachekit bench", model, *options, flush=True)
    command = [sys.executable, "-m", "cachekit", "bench", model, *map(str, options), "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.splitlines()[-1])
    print(render(report), end="\n\n", flush=True)
    return report


def markdown(header, *rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows]) + "\n"
