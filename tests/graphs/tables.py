"""Compiles each named model and processor with inductor, and prints two tables: `python -m tests.graphs.tables`."""

from multiprocessing import get_context

import torch
import transformers
from torch._dynamo.utils import counters
from transformers import CompileConfig

from cachekit.engine.rules import OUTSIDE
from cachekit.graphs.settings import Compiling
from tests.api.test_choice import ARGUMENTS, chosen
from tests.graphs.test_compiled import NAMED, beside_eager
from tests.helpers import MEMORY, tiny


def counted(work):
    torch.set_num_threads(1)
    counters.clear()
    with torch.no_grad():
        result = work()
    return counters["stats"]["unique_graphs"], sum(counters["graph_break"].values()), result


def model_row(name):
    runs = [(5, 20, {}), (250, 12, MEMORY["static"])]
    graphs, breaks, error = counted(
        lambda: max(beside_eager(tiny(name), CompileConfig(), *run[:2], **run[2]) for run in runs)
    )
    return f"| {name} | {graphs} | {breaks} | {error:.0e} |"


def rule_row(name):
    place = f"outside: {OUTSIDE[name]}" if name in OUTSIDE else "in the graph"
    if name == "MaxLengthCriteria":
        place = "counted by the loop"
    if ARGUMENTS[name] is None:
        return f"| {name} | {place} | - | not run: `decode` has no use for it |"
    graphs, _, found = counted(lambda: chosen(name, Compiling(True)))
    return f"| {name} | {place} | {graphs} | {'same' if found == chosen(name, Compiling(False)) else 'DIFFERS'} |"


if __name__ == "__main__":
    with get_context("spawn").Pool(2) as pool:
        models, rules = pool.map(model_row, NAMED, 1), pool.map(rule_row, ARGUMENTS, 1)
    lines = [
        f"With inductor on a CPU, torch {torch.__version__} and transformers {transformers.__version__}.\n",
        "## Models\n",
        "Tiny random models in float32, on a padded batch: 20 steps on a growing cache, through a window of 8, and "
        "then 12 steps on a static cache after a longer prompt.\n",
        "| model | graphs | breaks | largest difference from eager logits |\n|---|---|---|---|",
        *models,
        "\n## Logits processors and stopping criteria\n",
        "Six seeded sampling steps with that one rule. Those outside share the graph that only samples.\n",
        "| class | runs | new graphs | against eager |\n|---|---|---|---|",
        *rules,
    ]
    print(*lines, sep="\n")
